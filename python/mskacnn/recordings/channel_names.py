"""Infer what a channel measures from its unit and from the words in its name."""

import re
from functools import lru_cache
from typing import NamedTuple

from mskacnn.recordings.recording import PULSES_PER_MINUTE
from mskacnn.signals import VOLTAGE_UNITS, is_signal_unit, normalize_unit

VIBRATION, TIME, TACHOMETER, COUNTER, REMARK = "vibration", "time", "tachometer", "counter", "remark"
SECONDS_BY_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds", "sek", "sekunden"), 1.0),
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "\u03bcs", "usec", "microsecond", "microseconds"), 1e-6),
    "ns": 1e-9,
    "min": 60.0,
    **dict.fromkeys(("day", "days"), 86_400.0),
}
_RPM_BY_UNIT_PATTERN = {
    r"rpm|(1|u|r|revs?|tr)?/min|min\^?-?1|[1u]min|upm|rev(olution)?s?perminute": 1.0,
    r"rps|(1|u|r|revs?)/s(ec)?|hz|hertz": 60.0,
    r"rad/?s(ec)?": 9.549296585513721,
}
_QUALIFIER = re.compile(r"[\s_-]*\(?(rms|peak|pk-pk|0-pk|pk|p-p|pp|eff)\)?$")
_ACCELERATION_OR_VELOCITY = re.compile(
    r"[m\u03bcu]?g|ips|([mc\u03bcu]?m|in|inch|ft)(/s(ec)?(\^?2|/s)?|[·*.]?s\^?-[12])"
)
# Parts of vibration units, and raw sensor outputs: voltage, charge, and a proximity probe's displacement.
_SENSOR_UNIT = re.compile(r"[m\u03bcu]?[gv]|volts?|pc|[\u03bcu]m|mils?|gal")
_LENGTH = re.compile(r"[mc]?m|in|inch(es)?|ft|(milli)?met(er|re)s?")


def _index_kinds_by_word(**words_by_kind: str) -> dict[str, str]:
    return {word: kind.replace("_", " ") for kind, words in words_by_kind.items() for word in words.split()}


def _compile_words(words: str) -> re.Pattern[str]:
    return re.compile("|".join(words.split()))


_KIND_BY_SYMBOL = _index_kinds_by_word(
    temperature="c f k °c °f \ufffdc \ufffdf ºc ºf degc degf degreesc degreesf "
    "degreescelsius celsius fahrenheit kelvin",
    torque="nm n·m n.m n-m n*m newtonmeter lbft lb-ft ft-lb",
    current="a amp ampere",
    pressure="pa bar barg psi psig psia pascal atm torr mmhg",
    force="n lbf kgf newton",
    frequency="hz hertz",
    angle="deg ° degree grad rad radian",
    resistance="ohm \u03c9",
    ratio="% %rh %rf rh percent ppm ppb",
    level="db dba dbm spl ph",
    power="w watt va var hp kv",
    energy="j wh ah cal",
    mass="kg lb oz t",
    volume="l liter litre cc",
    flow="lpm gpm cfm slm sccm",
    light="lx lux lm cd",
    strain="strain \u03b5",
    travel="km mph kph knot",
    time="min minute h hr hour d day",
    amount="mol",
)
_PREFIX = re.compile(r"^(milli|micro|kilo|mega|[mkhcd\u03bcu])")
# Unlike "speed" and "load", these words rarely describe a sensor location or a test condition.
_KIND_BY_DECISIVE_WORD = _index_kinds_by_word(
    tachometer="tach tacho tachometer keyphasor drehzahl",
    temperature="temp temperature temperatur thermocouple",
    torque="torque drehmoment",
    pressure="pressure druck",
    humidity="humidity feuchte",
    sound="mic microphone mikrofon",
    digital="status flag ttl",
    remark="comment comments note notes remark remarks kommentar bemerkung serial seriennummer operator description",
)
_KIND_BY_WORD = _KIND_BY_DECISIVE_WORD | _index_kinds_by_word(
    time="time times timestamp timestamps zeit zeitstempel temps tiempo date datum datetime",
    tachometer="rpm speed encoder",
    temperature="tc rtd",
    digital="digital logic trigger trig sync dio di gate state valve relay switch alarm",
    current="current strom",
    supply="supply battery mains excitation power",
    force="force load kraft",
    flow="flow",
    strain="strain dehnung",
    angle="angle winkel",
    frequency="freq frequency",
    counter="counter ctr cnt index idx cycle seq sequence packet",
    remark="event marker label id sn lot batch step result verdict",
)
_VIBRATION_WORD = _compile_words(r"acc accel.* vib.* beschl.* schwing.* iepe icp")
_END_WORD = _compile_words(
    "n?de fe ba n?ds drive fan front rear left right top bottom inboard outboard radial axial h v"
)
_LOCATION_WORD = _compile_words(
    "side end zone seite bearing brg lager housing mount radial axial horizontal vertical n?de fe"
)
_INPUT_WORD = _compile_words("ai ch chan channel kanal sensor input voltage untitled")
_FILLER_WORD = _compile_words(
    r"\w dev mod daq cdaq signal value data raw pulses? cell probe phase motor spindle shaft rotor engine "
    "rotation(al)? actual measured set setpoint ref reference sample number no nr line test part in out"
)
_CLOCK_WORD = _compile_words(
    "years? yy(yy)? jahr months? monat days? dd tag hours? hrs? hh stunden? minute[sn]? mins? mm sekunde ss "
    "(milli|micro|mikro|nano).*"
)
_CONDITION = re.compile(r"\b(full|half|no|part|high|low|max|min|rated|top) (speed|load)\b")
_SETTING_WORD = _compile_words(
    "limits? thresholds? settings? config.* setup info meta(data)? header param(eter)?s? gains? "
    "sensitivity range offset scale cal calib.* units? names? type model version path user(data)? rate fs rms peak "
    "mean max min results? summary stat(istic)?s features"
)
_COMPUTED = re.compile(
    r"\b(rms|peak|pk|crest|kurtosis|skew(ness)?|overall|level|mean|avg|average|max(imum)?|min(imum)?|std(ev)?|envelope"
    r"|filter(ed)?|(low|high|band) ?pass|integra(l|ted)|sum|magnitude|resultant|formula|math|calc\w*|computed)\b"
    r"(?! (side|end|bearing|shaft|speed|load))"
)
_SENSOR_QUALIFIERS = {"dev", "mod", "daq", "time", "data", "signal", "motor", "load", "encoder", "non"}
_GENERIC_WORDS = {"column", "untitled", "axis", "arr", "values"}
_BRACKETS = re.compile(r"[(\[]\s*([^()\[\]]*?)\s*[)\]]\s*$")
_TRIGGERED = re.compile(r"(?<=\S)\s*\(Trigger\)")  # LabVIEW adds it to the name of any triggered signal
_DIGITAL_LINE = re.compile(r"port\d+.?line\d+|\bpfi\d+", re.IGNORECASE)


class ChannelRole(NamedTuple):
    """What a channel's name indicates about its content."""

    words: tuple[str, ...]
    kind: str | None  # the quantity that the name denotes, if not vibration
    is_unambiguous: bool  # the name denotes only `kind`: `Motor speed`, but not `Full speed`
    is_location: bool  # a sensor location: `Encoder end`
    is_condition: bool  # an operating condition: `Full speed`
    names_vibration: bool
    names_sensor: bool  # only a sensor's name: `FE` or `ai1`, but not `FE gain`
    names_setting: bool
    names_computed: bool  # a quantity that is computed from a signal: `ai0_RMS`
    unit: str | None  # the text in trailing brackets, if it is certainly a unit

    @property
    def suggests_sensor(self) -> bool:
        return self.names_sensor or self.names_vibration or self.is_location


def _fold_unit(unit: str) -> str:
    """Return `unit` in lowercase, without whitespace or superscripts."""
    return "".join(unit.split()).casefold().translate(str.maketrans("²³⁻¹", "23-1")).replace("℃", "°c")


def get_rpm_factor(unit: str) -> float | None:
    """Return the factor that converts `unit` to rpm, or None if it is not a unit of rotational speed."""
    unit = _fold_unit(unit)
    return next((factor for pattern, factor in _RPM_BY_UNIT_PATTERN.items() if re.fullmatch(pattern, unit)), None)


def _classify_symbol(symbol: str) -> str | None:
    forms = [symbol, _PREFIX.sub("", symbol)]
    forms += [form.removesuffix("s") for form in forms if len(form) > 3]
    return next((_KIND_BY_SYMBOL[form] for form in forms if form in _KIND_BY_SYMBOL), None)


@lru_cache(maxsize=1024)
def classify_unit(unit: str | None) -> str | None:
    """Return `VIBRATION`, another kind such as "temperature", or None if `unit` is inconclusive.

    Another kind requires that all symbols are known, and that they cannot form a vibration sensor's unit.
    """
    if not (canonical := normalize_unit(unit)) or canonical in VOLTAGE_UNITS:
        return None
    base_unit = _QUALIFIER.sub("", _fold_unit(canonical).strip("[]()"))
    if _ACCELERATION_OR_VELOCITY.fullmatch(_fold_unit(normalize_unit(base_unit) or "")):
        return VIBRATION
    if base_unit in SECONDS_BY_UNIT:
        return TIME
    if base_unit == PULSES_PER_MINUTE or (get_rpm_factor(base_unit) and base_unit not in ("hz", "hertz")):
        return TACHOMETER
    if _SENSOR_UNIT.fullmatch(base_unit):
        return None
    if _LENGTH.fullmatch(base_unit):
        return "length"
    return _classify_symbol(base_unit) or _classify_compound_unit(_QUALIFIER.sub("", canonical.casefold()))


def _classify_compound_unit(unit: str) -> str | None:
    symbols = re.findall(r"[^\W\d_²³]+|[%°]", unit)
    unrelated = [s for s in symbols if not (_SENSOR_UNIT.fullmatch(s) or _LENGTH.fullmatch(s))]
    unrelated = [symbol for symbol in unrelated if SECONDS_BY_UNIT.get(symbol, 60) > 1]
    is_volume = re.search(r"m\^?[3³]", unit)
    return "non-vibration" if (unrelated or is_volume) and all(map(_classify_symbol, unrelated)) else None


def find_unit_in_name(name: str) -> str | None:
    """Return the text in the trailing brackets of `name`, which may be a unit, or None."""
    match = _BRACKETS.search(_TRIGGERED.sub("", name))
    return (match and match[1]) or None


def strip_unit(name: str) -> str:
    return _BRACKETS.sub("", name)


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _has_match(pattern: re.Pattern[str], words: list[str]) -> bool:
    return any(map(pattern.fullmatch, words))


@lru_cache(maxsize=4096)
def parse_name(name: str) -> ChannelRole:
    """Return what the words and the bracketed unit in a channel's `name` indicate."""
    name = _TRIGGERED.sub("", name)
    unit = find_unit_in_name(name) or ""
    unit_kind = classify_unit(unit)
    # In `Sensor (A)`, `Bearing (in)` and `Pump (DA)`, the brackets may hold a label and not a unit.
    is_label = unit_kind != VIBRATION and bool(re.fullmatch(r"[A-Za-z]|[A-Z]{2}|in|min", unit)) and unit != "s"
    is_unit = unit_kind or is_signal_unit(unit)
    words = _split_words(re.sub(r"(?i)(?<=\d\d)\W?rpm", "", strip_unit(name) if is_unit else name))  # `DE 1500 rpm`
    kinds = [_KIND_BY_WORD[word] for word in words if word in _KIND_BY_WORD]
    if _DIGITAL_LINE.search(name):
        words, kinds = ["digital"], ["digital"]
    others = [w for w in words if not (w in _KIND_BY_WORD or _FILLER_WORD.fullmatch(w) or _INPUT_WORD.fullmatch(w))]
    names_vibration = _has_match(_VIBRATION_WORD, words)
    is_condition = bool(_CONDITION.search(" ".join(words)))
    index = next((i for i, word in enumerate(words) if word in _KIND_BY_DECISIVE_WORD), None)
    is_decisive = index is not None and not {"side", "end", "seite"} & {*words[index + 1 : index + 2]}
    is_location = not is_decisive and (_has_match(_LOCATION_WORD, words) or (is_condition and "shaft" in words))
    is_unambiguous = is_decisive or (bool(kinds) and not others and not is_condition)
    # `X105_DE_time` is a signal over time, and `Test ID` is a remark only if the name has no other words.
    kinds = [kind for kind in kinds if kind not in (TIME, REMARK)] + (kinds if is_unambiguous else [])
    if index is not None:
        kinds.insert(0, _KIND_BY_DECISIVE_WORD[words[index]])
    if is_label and unit_kind and not kinds and not (names_vibration or is_location or "sensor" in words):
        kinds = [unit_kind]
    has_unit = is_unit and (not is_label or unit_kind in (None, _KIND_BY_WORD.get(words[-1] if words else "")))
    return ChannelRole(
        words=tuple(words),
        kind=kinds[0] if kinds else None,
        is_unambiguous=is_unambiguous,
        is_location=is_location,
        is_condition=is_condition,
        names_vibration=names_vibration,
        names_sensor=_is_sensor_name(name, words),
        names_setting=_has_match(_SETTING_WORD, words),
        names_computed=bool(_COMPUTED.search(" ".join(words))),
        unit=unit if has_unit else None,
    )


def _is_sensor_name(name: str, words: list[str]) -> bool:
    """Return whether `name` is only a sensor's name. A bare `bearing` or `channel` is more likely a setting."""
    matches = [word for word in words if any(p.fullmatch(word) for p in (_VIBRATION_WORD, _LOCATION_WORD, _INPUT_WORD))]
    others = [word for word in words if word not in matches and not (_END_WORD.fullmatch(word) or len(word) == 1)]
    if not matches or not set(others) <= _SENSOR_QUALIFIERS:
        return False
    is_bare = len(words) == 1 and (_INPUT_WORD.fullmatch(words[0]) or words[0] in ("bearing", "lager", "end", "side"))
    return not is_bare or any(map(str.isdigit, name))


def can_name_time(name: str) -> bool:
    words = parse_name(name).words
    has_unit = not SECONDS_BY_UNIT.keys().isdisjoint([(find_unit_in_name(name) or "").casefold(), *words[-1:]])
    return has_unit or words[:1] == ("t",) or TIME in map(_KIND_BY_WORD.get, words)


def is_generic_name(name: str) -> bool:
    """Return whether `name` carries no information, like `column 4`, `Untitled` or `Data`."""
    return all(word in _GENERIC_WORDS or _FILLER_WORD.fullmatch(word) for word in parse_name(name).words)


def can_name_clock(name: str) -> bool:
    """Return whether `name` may be that of a column of hours, minutes or another clock field."""
    return is_generic_name(name) or can_name_time(name) or _has_match(_CLOCK_WORD, list(parse_name(name).words))


def can_name_speed(name: str) -> bool:
    words = parse_name(name).words
    return TACHOMETER in map(_KIND_BY_WORD.get, words) or bool({"shaft", "rotation", "rotational"} & {*words})


@lru_cache(maxsize=4096)
def get_name_family(name: str) -> tuple[str, ...]:
    """Return a key that is equal for names that differ only in a number, axis or end: `Pump 1 X` and `Pump 2 Y`."""
    role = parse_name(name)
    has_letter_label = not role.unit and find_unit_in_name(name) in ("A", "C")  # `Motor (A)`
    words = tuple(_split_words(name)) if has_letter_label else role.words
    if words == ("column",):  # the generated name of an unnamed column
        return (name,)
    if len(words) == 1 and len(words[0]) == 1 and any(map(str.isdigit, name)):  # `x0` is not in the family of `x`
        return (words[0], "#")
    patterns = ((re.compile("[xyz]"), "axis"), (re.compile("[a-d]"), "letter"), (_END_WORD, "end"))
    return tuple(next((f"<{tag}>" for pattern, tag in patterns if pattern.fullmatch(word)), word) for word in words)
