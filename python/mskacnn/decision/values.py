"""The definition of every value that can stop a part, and a measured value with its limit."""

from enum import StrEnum, auto
from typing import NamedTuple

import msgspec

from mskacnn.analysis.values.bands import PARTIAL_PREFIX
from mskacnn.bearings import CLASSES, NORMAL, RACES
from mskacnn.frozen.references import Limit


class Group(StrEnum):
    """What a value says when it is past its limit. The rule table reads the largest limit ratio of each group."""

    ERROR = auto()
    SIGNAL = auto()
    CONDITION = auto()
    COMPLETENESS = auto()
    RECORD_FAILED = auto()
    RECORD_PENDING = auto()
    SET_LIMIT = auto()  # any value of the following groups, if the limit that it is nearest to was set
    LINE = auto()
    TONAL_LINE = auto()
    NETWORK = auto()
    SUSTAINED = auto()  # describes the whole capture
    TRANSIENT = auto()  # one knock on the rig can raise it, so it never fails a part under a learned limit


CHECK_GROUPS = frozenset(list(Group)[: list(Group).index(Group.SET_LIMIT)])  # their limits cannot be switched off


class ValueDefinition(NamedTuple):
    name: str
    description: str  # a noun phrase, which a reason begins with
    unit: str | None = ""  # None for the signal's unit
    group: Group = Group.SUSTAINED
    is_logarithmic: bool = False  # whether limits are learned and compared on a dB scale
    is_level: bool = False  # whether it grows with the gain of the signal
    is_measurement: bool = False  # a physical quantity, which drift charts and gauge studies cover
    fault: str = ""  # the fault that it points to
    frequency: str = ""  # the value that says at which frequency it was found
    replaces: tuple[str, ...] = ()  # other values whose learned limits a set `max` on this one replaces


def _define_level(name: str, description: str, unit: str | None = None, **fields: object) -> ValueDefinition:
    level = ValueDefinition(name, description, unit, is_logarithmic=True, is_level=True, is_measurement=True)
    return level._replace(**fields)  # type: ignore[arg-type]


def _define_spectral_value(stem: str, suffix: str, description: str, **fields: object) -> list[ValueDefinition]:
    value = ValueDefinition(stem + suffix, description, frequency=f"{stem}_hz", is_measurement=True)
    return [value._replace(**fields), ValueDefinition(value.frequency, f"frequency of the {description}", "Hz")]  # type: ignore[arg-type]


def _define_fault_values(fault: str) -> list[ValueDefinition]:
    words = fault.replace("_", " ")
    scores = [ValueDefinition(f"{fault}_line_score", f"score of the {words} lines", "", Group.LINE, fault=fault)]
    if fault in RACES:
        description = f"score of the {words} lines with the signal's tones left in"
        scores.append(ValueDefinition(f"{fault}_tonal_score", description, "", Group.TONAL_LINE, fault=fault))
    height = ValueDefinition(f"{fault}_line_db", f"height of the strongest {words} line", "dB", fault=fault)
    return [height._replace(is_measurement=True, replaces=tuple(score.name for score in scores)), *scores]


def _define_window_fraction(name: str, condition: str) -> ValueDefinition:
    description = f"fraction of windows {condition}"
    return ValueDefinition(name, description, "", Group.TRANSIENT, replaces=("abnormal_window_fraction",))


_LOUD, _IMPULSIVE, _TRANSIENT = ("loud_window_fraction",), ("impulsive_window_fraction",), Group.TRANSIENT
_DEFINITIONS = (
    ValueDefinition("speed_rpm", "measured speed", "rpm", is_measurement=True),
    _define_level("rms", "RMS level", replaces=_LOUD),
    _define_level("peak", "peak", group=_TRANSIENT),
    _define_level("crest_factor", "crest factor", "", is_level=False),
    _define_level("kurtosis", "kurtosis", "", is_level=False, group=_TRANSIENT, replaces=_IMPULSIVE),
    _define_level("loudest_rms", "RMS level of the loudest 50 ms", group=_TRANSIENT, replaces=_LOUD),
    ValueDefinition("burst_db", "rise of the loudest 50 ms over the rest", "dB", _TRANSIENT, is_measurement=True),
    _define_level("velocity_low_um_s", "velocity in the low band", "um/s"),
    _define_level("velocity_mid_um_s", "velocity in the middle band", "um/s"),
    _define_level("velocity_high_um_s", "velocity in the high band", "um/s"),
    *_define_spectral_value("tone_over_good", "_db", "strongest tone over good parts", unit="dB", is_level=True),
    *_define_spectral_value("band_over_good", "_db", "strongest band over good parts", unit="dB", is_level=True),
    *_define_spectral_value("spectral_distance", "", "spectral distance from good parts", is_logarithmic=True),
    *(definition for fault in CLASSES if fault != NORMAL for definition in _define_fault_values(fault)),
    ValueDefinition("periodic_impact_score", "score of regular impacts at any rate", "", _TRANSIENT),
    ValueDefinition("shaft_impact_score", "score of impacts at each revolution"),
    ValueDefinition("unconfirmed_lines", "1 if the lines may be a drive's or a gear's, and the network finds no fault"),
    ValueDefinition("network_log_odds", "network's mean log-odds of a fault", "", Group.NETWORK),
    ValueDefinition("network_burst_log_odds", "network's log-odds of a fault in its worst windows", "", _TRANSIENT),
    ValueDefinition("fault_window_fraction", "fraction of windows in which the network finds a fault", "", _TRANSIENT),
    _define_window_fraction("loud_window_fraction", "that are too loud"),
    _define_window_fraction("spectrum_window_fraction", "with an abnormal spectrum"),
    _define_window_fraction("impulsive_window_fraction", "that are too impulsive"),
    ValueDefinition("abnormal_window_fraction", "fraction of windows that are unlike good parts", "", _TRANSIENT),
    ValueDefinition("invalid_window_count", "number of NaN, flat, cut, repeated or clipped windows", "", Group.SIGNAL),
    ValueDefinition("quiet_window_count", "number of windows that are far too weak", "", Group.SIGNAL),
    ValueDefinition("duration_s", "scored duration", "s", Group.COMPLETENESS),
)
# A flag is 1, and has a max of 0. It is among a point's values only while it is raised.
_FLAGS = (
    ("not_scored", "the point is missing, unreadable or does not fit the model", Group.ERROR),
    ("weak_signal", "a level is under its set `min`, at a point without a model", Group.SIGNAL),
    ("too_few_samples", "the signal is shorter than one window", Group.CONDITION),
    ("wrong_rate_or_speed", "the sample rate is too low, or the speed is over 8% outside the range", Group.CONDITION),
    ("disputed_samples", "the samples may not be this part's vibration, or a master check failed", Group.CONDITION),
    ("acquisition_doubt", "a gap, a cut file, a copied channel, an early stop or a `doubt`", Group.COMPLETENESS),
    ("unmeasured_value", "a value that has a limit could not be measured", Group.COMPLETENESS),
    ("no_good_parts", "the model has seen no real good part", Group.COMPLETENESS),
    ("station_hold", "the station may not pass parts now", Group.COMPLETENESS),
    ("record_failed", "the part's record is a final `fail`", Group.RECORD_FAILED),
    ("record_pending", "the part's record needs another pass", Group.RECORD_PENDING),
)
DEFINITIONS = {definition.name: definition for definition in _DEFINITIONS}
FLAGS = {name: ValueDefinition(name, description, "", group) for name, description, group in _FLAGS}


def get_definition(name: str) -> ValueDefinition:
    """Return the definition of the value or flag `name`. Any other name is a band of the plan."""
    name = name.removeprefix(PARTIAL_PREFIX)
    return DEFINITIONS.get(name) or FLAGS.get(name) or _define_level(name, f"value {name}")


class Value(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One value of one point, with the limit that applied to it."""

    name: str
    value: float
    unit: str
    limit: Limit | None = None
    learned: bool = False  # whether the limit's max comes from good parts; a min is never learned
    limit_ratio: float = 0.0  # 0 is typical of good parts, and 1 is the limit
    reason: str = ""  # what an operator is told if it stops the part

    @staticmethod
    def from_flag(name: str, reason: str) -> Value:
        return Value(FLAGS[name].name, 1.0, "", Limit(max=0.0), limit_ratio=2.0, reason=reason)

    @property
    def met(self) -> bool:
        return self.limit is None or self.limit.contains(self.value)

    @property
    def group(self) -> Group:
        group = get_definition(self.name).group
        if group in CHECK_GROUPS or self.limit is None:
            return group
        is_under_min = self.limit.min is not None and self.value < self.limit.min
        return group if self.learned and not is_under_min else Group.SET_LIMIT
