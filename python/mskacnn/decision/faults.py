"""The evidence of a bearing fault as values: fault lines and the network's log-odds. It also names the fault."""

import math
from collections.abc import Collection, Mapping
from typing import NamedTuple

from mskacnn.analysis.lines import Line, Lines, WindowEvidence
from mskacnn.bearings import IMPACT_FAULTS, RACES
from mskacnn.decision.rules import JOINT_RATIO, MIN_JOINT_RATIO, SHAFT_IMPACT_SCORE, SURE_NETWORK_RATIO
from mskacnn.decision.values import DEFINITIONS, Value
from mskacnn.frozen import ModelMetadata
from mskacnn.frozen.references import Baseline

UNKNOWN_FAULT = "unknown"

# What is assumed of a rig whose good parts were never seen. Real good bearings do have faint lines.
_ASSUMED_SCORE = Baseline(5.0, 11.5)
_ASSUMED_LOG_ODDS = {"network_log_odds": Baseline(-2.5, 0.625), "network_burst_log_odds": Baseline(-1.0, 2.0)}
_SCORE_PER_LOG_DURATION = 2.5  # faint lines grow plainer in a longer span
_PLAIN_RATIO, _EVIDENT_RATIO = 2.0, 3.0  # of a line that names its fault by itself, and that no drive explains
_NAMING_FRACTION = 0.8  # of the probability that the network gives to faults
_NAMING_SCORE = 8.0  # of a faint line that the network agrees with
_NAMING_LEAD, _NAMING_LEAD_DB = 1.2, 4.0  # of one fault's score over the next, or else of its level
_ORDER_TOLERANCE = 0.02


class _Candidate(NamedTuple):
    fault: str
    line: Line
    ratio: float


def get_covered_faults(metadata: ModelMetadata) -> tuple[str, ...]:
    """Return the faults that the model can name. Without a network it names them by their lines, given its bearing."""
    return metadata.faults or (IMPACT_FAULTS if metadata.bearing and metadata.rpm_range else ())


def collect_fault_numbers(lines: Lines, windows: WindowEvidence | None, classes: Collection[str]) -> dict[str, float]:
    """Return the values of `lines` and of the network's `windows`, by name."""
    numbers: dict[str, float] = {}
    for fault, line in lines.faults.items():
        # Many good bearings have a line at the cage's rate, so it counts only where the model is meant to look for it.
        if fault != "ball_mixing" or fault in classes:
            numbers |= {f"{fault}_line_db": line.level_db, f"{fault}_line_score": line.score}
    numbers |= {f"{fault}_tonal_score": line.score for fault, line in lines.tonal_faults.items()}
    if lines.periodicity:
        numbers["periodic_impact_score"] = lines.periodicity.score
    if lines.faults:  # without a line search, the network alone must be able to fail a part
        numbers["shaft_impact_score"] = lines.shaft_score
    if windows and windows.windows:
        numbers |= {"network_log_odds": windows.mean_odds, "network_burst_log_odds": windows.burst_odds}
    return numbers


class FaultEvidence:
    """The `numbers` of one point's lines and network, and their `baselines` in this capture."""

    def __init__(self, metadata: ModelMetadata, lines: Lines, windows: WindowEvidence | None) -> None:
        self._metadata, self._lines, reference = metadata, lines, metadata.line_reference
        self._faults = get_covered_faults(metadata)
        self.numbers = collect_fault_numbers(lines, windows, self._faults)
        has_network = "network_log_odds" in self.numbers
        self._network_fault, self._network_fraction = (
            windows.most_likely_fault if windows and has_network else ("", 0.0)
        )
        # Without the speed the search is wider than in the good parts, and may meet a line of a drive or a gear.
        is_search_wider = bool(reference and reference.has_measurable_speed and lines.speed_rpm is None)
        learned = reference.limits if reference else {}
        span_ratio = lines.duration_s / reference.span_s if reference and reference.span_s else 1.0
        self.baselines = {}
        for name, baseline in get_fault_baselines(metadata).items():
            if name in learned and name not in _ASSUMED_LOG_ODDS and span_ratio > 1:
                baseline = baseline.shift(_SCORE_PER_LOG_DURATION * math.log(span_ratio))
            if is_search_wider and DEFINITIONS[name].fault and baseline.limit < _ASSUMED_SCORE.limit:
                baseline = _ASSUMED_SCORE
            if name in learned or name in self.numbers:  # an assumed limit does not require its value
                self.baselines[name] = baseline
        if has_network and (reference is None or is_search_wider):
            mean, burst = (self.baselines[name].compute_limit_ratio(self.numbers[name]) for name in _ASSUMED_LOG_ODDS)
            if max(1.25 * mean, self.numbers["network_log_odds"], burst - 1) < 1:
                self.numbers["unconfirmed_lines"] = 1.0

    def attribute(self, values: dict[str, Value]) -> tuple[dict[str, str], set[str], str]:
        """Decide which fault the `values`, by name, point to.

        Return the reasons by value name, the values that are only side effects of that fault, and its name.
        """
        lines, network = self._lines, values.get("network_log_odds")
        network_ratio = network.limit_ratio if network else 0.0
        candidates = self._find_candidates(values, "line", lines.faults)
        tonal_candidates = self._find_candidates(values, "tonal", lines.tonal_faults)
        line_ratio = max((candidate.ratio for candidate in candidates), default=0.0)
        tonal_ratio = max((candidate.ratio for candidate in tonal_candidates), default=0.0)
        is_tonal = line_ratio + network_ratio < _PLAIN_RATIO and line_ratio <= 1 and tonal_ratio > line_ratio
        top = _select_top_candidates(tonal_candidates if is_tonal else candidates, self._network_fault)
        names = [f"{candidate.fault}_{'tonal' if is_tonal else 'line'}_score" for candidate in top]
        reasons = dict(zip(names, map(self._describe_line, top), strict=True)) | self._describe_others(values)
        side_effects = set()
        if any(not values[name].met for name in names):  # a fault's sidebands stray into the other faults' lines
            marked = {candidate.fault for candidate in top}
            side_effects = {name for name in values if name in DEFINITIONS and DEFINITIONS[name].fault not in marked}
            side_effects = {name for name in side_effects if DEFINITIONS[name].fault and values[name].learned}
            side_effects |= {"periodic_impact_score"}
            # The lines state the fault, so the reason neither repeats it nor gives the network's weaker guess.
            reasons = {f"{fault}_tonal_score": "" for fault in marked} | reasons
            if "network_log_odds" in reasons:
                reasons["network_log_odds"] = "The network also finds signs of a fault." * (line_ratio < JOINT_RATIO)
        return reasons, side_effects, self._name_fault(top, network_ratio, is_tonal=is_tonal)

    def _find_candidates(self, values: dict[str, Value], kind: str, lines: Mapping[str, Line]) -> list[_Candidate]:
        scores = {fault: values.get(f"{fault}_{kind}_score") for fault in lines}
        candidates = (_Candidate(fault, lines[fault], score.limit_ratio) for fault, score in scores.items() if score)
        return [candidate for candidate in candidates if candidate.ratio >= MIN_JOINT_RATIO]

    def _name_fault(self, top: list[_Candidate], network_ratio: float, *, is_tonal: bool) -> str:
        """Return the fault to report if the part fails for this evidence. `UNKNOWN_FAULT` beats a wrong name."""
        network_fault, is_confident = self._network_fault, self._network_fraction >= _NAMING_FRACTION
        is_sure = is_confident and network_ratio >= SURE_NETWORK_RATIO
        if not top:  # a window is too short to tell one race from the other, so a race is named by its lines
            return network_fault if is_confident and network_fault not in self._lines.tonal_faults else UNKNOWN_FAULT
        best, agrees = top[0], top[0].fault == network_fault
        if is_tonal:
            return best.fault if agrees and is_confident and len(top) == 1 else UNKNOWN_FAULT
        if is_sure and not agrees and network_fault in self._metadata.trained_on.get("recordings", ()):
            if best.fault not in self._faults:  # the user's own classes may well stand for these lines
                return UNKNOWN_FAULT if network_fault in RACES else network_fault
            if _ASSUMED_SCORE.compute_limit_ratio(best.line.score) < _PLAIN_RATIO:
                return UNKNOWN_FAULT
        # Faint lines give a name only if the network agrees, or if the shaft's harmonics hide how plain they are.
        plain_ratio = _PLAIN_RATIO if network_fault else JOINT_RATIO  # no network can agree in a model without one
        is_plain = best.ratio >= plain_ratio or self._lines.shaft_score >= SHAFT_IMPACT_SCORE
        is_named = (is_plain or (agrees and best.line.score >= _NAMING_SCORE)) and len(top) == 1
        return best.fault if is_named and best.fault in self._faults else UNKNOWN_FAULT

    def _describe_line(self, candidate: _Candidate) -> str:
        fault, line, reference = candidate.fault, candidate.line, self._metadata.line_reference
        rise_db = line.level_db - (reference.levels_db.get(fault, math.inf) if reference else math.inf)
        level = f"{rise_db:.0f} dB over good parts" if rise_db >= 1 else f"{line.level_db:.0f} dB over the noise"
        return f"{fault.replace('_', ' ').capitalize()}: {line.order:.2f} orders, {level}."

    def _describe_others(self, values: dict[str, Value]) -> dict[str, str]:
        """Return the reasons of the network's values and of the periodic impacts, where they are past a limit."""
        reasons = {
            "network_log_odds": f"The network finds signs of a fault, most like {self._network_fault}.",
            "network_burst_log_odds": "The network finds a fault in a short section of the test.",
        }
        if "network_log_odds" in values and not values["network_log_odds"].met:
            reasons["network_burst_log_odds"] = ""
        if self._lines.shaft_score >= SHAFT_IMPACT_SCORE:
            reasons["network_log_odds"] += (
                " There are impacts at each turn of the shaft: look for a rub or a loose fit."
            )
        if periodicity := self._lines.periodicity:
            bearing, text = self._metadata.bearing, f"There are regular impacts at {periodicity.order:.2f} orders"
            # Without a measured speed, the order is no more exact than the stated speed.
            tolerance = _ORDER_TOLERANCE if self._lines.speed_rpm else 4 * _ORDER_TOLERANCE
            errors = (
                {f: abs(periodicity.order / order - 1) for f, order in bearing.fault_orders.items()} if bearing else {}
            )
            nearest = min(errors, key=errors.__getitem__, default="")
            reasons["periodic_impact_score"] = (
                f"{text}, near the rate of the {nearest.replace('_', ' ')}."
                if nearest and errors[nearest] <= tolerance
                else f"{text}, which is not a fault rate of this bearing. Check the bearing's type and the speed; if "
                "they are right, look for a damaged gear or another bearing."
            )
        return {name: text for name, text in reasons.items() if name in values and not values[name].met}


def get_fault_baselines(metadata: ModelMetadata) -> dict[str, Baseline]:
    """Return the limits on the lines and the network that the model has learned, and assumed ones where it has not."""
    faults = {*IMPACT_FAULTS, *({"ball_mixing"} & set(metadata.faults))} if metadata.bearing else ()
    assumed = {f"{fault}_line_score": _ASSUMED_SCORE for fault in faults} | (
        _ASSUMED_LOG_ODDS if metadata.faults else {}
    )
    return assumed | (metadata.line_reference.limits if metadata.line_reference else {})


def describe_evident_fault(lines: Lines, *, is_impulsive: bool) -> str | None:
    """Return the reason that `lines` cannot belong to a good part on any rig, or None.

    Comparing parts cannot find a bad one among few, or many bad ones. A drive's lines may lie at a fault's rate, but
    they do not make the signal impulsive (`is_impulsive`), and are seldom as plain.
    """
    candidates = [
        _Candidate(fault, line, ratio)
        for fault, line in lines.faults.items()
        if fault != "ball_mixing" and (ratio := _ASSUMED_SCORE.compute_limit_ratio(line.score)) >= _PLAIN_RATIO
    ]
    is_plain = lines.speed_rpm is not None and any(candidate.ratio >= _EVIDENT_RATIO for candidate in candidates)
    if not candidates or not (is_impulsive or is_plain):
        return None
    fault, line, _ = _select_top_candidates(candidates, "")[0]
    return f"it has the lines of a fault ({fault}) at {line.order:.2f} orders, {line.level_db:.0f} dB over the noise"


def _select_top_candidates(candidates: list[_Candidate], network_fault: str) -> list[_Candidate]:
    """Return the strongest of `candidates`, followed by any that come too close to it to be ruled out."""
    # Impacts come harder once in each round of the cage too, so ball mixing is what remains without them.
    impacts = [candidate for candidate in candidates if candidate.fault != "ball_mixing"]
    if any(candidate.ratio >= _PLAIN_RATIO for candidate in impacts):
        candidates = impacts
    # At an unknown speed one comb may fit both a ball and a race. A ball's would gain by its sidebands.
    race_score = max((candidate.line.score for candidate in candidates if candidate.fault in RACES), default=0.0)
    if network_fault != "ball":
        candidates = [item for item in candidates if item.fault != "ball" or item.line.score > 1.05 * race_score]
    ranked = sorted(candidates, key=lambda candidate: -candidate.line.score)
    close = [candidate for candidate in ranked if _NAMING_LEAD * candidate.line.score > ranked[0].line.score]
    max_level_db = max((candidate.line.level_db for candidate in close), default=0.0)  # a line tops its own sidebands
    return [candidate for candidate in close if candidate.line.level_db > max_level_db - _NAMING_LEAD_DB]
