"""The results of scoring. Every route passes them on unchanged until it writes a row, a reply or a record."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from mskacnn.decision.faults import UNKNOWN_FAULT
from mskacnn.decision.rules import FAULT_GROUPS, Cause, collect_inputs, find_matching_rules
from mskacnn.decision.values import Group, Value, get_definition
from mskacnn.frozen import Reason, Verdict
from mskacnn.version import VERSION

_VERDICT_PRECEDENCE = (Verdict.FAIL, Verdict.ERROR, Verdict.RETEST, Verdict.PASS)
_PASS_REASON = "Like the good parts, with no fault found."
_SET_LIMITS_PASS_REASON = "All set limits are met."
_UNDECIDED_REASON = "The values could not be compared with their limits. Test the part again."
_MAX_CITED_VALUES = 3


def combine_verdicts(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the worst of `verdicts` (fail, error, retest, pass in that order), or `ERROR` if there is none."""
    present = set(verdicts)
    return next((verdict for verdict in _VERDICT_PRECEDENCE if verdict in present), Verdict.ERROR)


def to_sentence(text: str) -> str:
    return text.rstrip(". ") + "."


class WindowResult(NamedTuple):
    """The result of one window. Positions count the pushed samples, at their own rate."""

    start_sample: int
    stop_sample: int
    verdict: Verdict
    reason: Reason
    rms: float
    probabilities: tuple[float, ...]

    @property
    def label_index(self) -> int:
        return self.probabilities.index(max(self.probabilities))


class PointResult(Struct, frozen=True, kw_only=True):
    """The result of one sensor in one step. A field that could not be measured is 0 or empty.

    Only the rule table sets the fields from `verdict` to `limit_ratio`. Results of release 0.2.0 and earlier, as a
    journal holds them, have no `decided_by`, `cause`, `limit_ratio` or `software_version`.
    """

    name: str = ""
    verdict: Verdict
    reason: str
    fault: str = ""  # a class, or "unknown" if the evidence is ambiguous; empty if none was found
    decided_by: str = ""  # the rule's name
    cause: Cause = ""
    limit_ratio: float = 0.0  # the largest of any value
    grade: str = ""  # of the whole part, if it passes
    software_version: str = ""
    doubt: str = ""  # the cause that blocks a pass regardless of the signal; `reason` includes it
    signal_fault: str = ""  # a defect of the samples, such as clipping
    note: str = ""  # a remark that ends the reason, and has no part in the verdict
    label: str = ""  # the most likely class, whatever the verdict
    confidence: float = 0.0
    windows: int = 0
    fault_windows: int = 0
    rms: float = 0.0
    duration_s: float = 0.0
    probabilities: dict[str, float] = {}
    faults_covered: tuple[str, ...] = ()
    values: tuple[Value, ...] = ()

    @staticmethod
    def from_values(values: tuple[Value, ...], suspected_fault: str = "", **fields: Any) -> PointResult:
        """Apply the rule table to `values`. `suspected_fault` is the fault's name if their evidence fails the part."""
        inputs = collect_inputs(values)
        rule, *other_rules = find_matching_rules(inputs)
        fault = ""
        if rule.verdict == Verdict.FAIL:
            has_evidence = any(match.cited == FAULT_GROUPS for match in (rule, *other_rules))
            set_faults = (get_definition(v.name).fault for v in values if not v.met and v.group == Group.SET_LIMIT)
            fault = suspected_fault if has_evidence else next(filter(None, set_faults), "")
        # A part that fails for a set limit is also told its fault.
        cited_rules = [rule, *(other for other in other_rules if fault and other.cited == FAULT_GROUPS)]
        # A line that is within its limit is cited only where it fails the part together with the network.
        citable = values if rule.verdict == Verdict.FAIL else [value for value in values if not value.met]
        reason = _compose_reason(citable, [group for cited in cited_rules for group in cited.cited])
        if rule.verdict == Verdict.PASS:
            reason = _PASS_REASON if any(value.learned for value in values) else _SET_LIMITS_PASS_REASON
        doubt, note = fields.get("doubt", ""), fields.get("note", "")
        note = "" if reason == doubt else note  # the doubt is all that stops the part
        fields["signal_fault"] = next(
            (value.reason for value in values if value.group == Group.SIGNAL and value.reason), ""
        )
        return PointResult(
            verdict=rule.verdict,
            reason=" ".join(filter(None, (reason or _UNDECIDED_REASON, "" if doubt in reason else doubt, note))),
            fault=fault,
            decided_by=rule.name,
            cause=rule.cause,
            limit_ratio=inputs["limit_ratio"] if math.isfinite(inputs["limit_ratio"]) else 0.0,
            software_version=VERSION,
            values=values,
            **fields,
        )

    @staticmethod
    def from_error(message: str, **fields: Any) -> PointResult:
        """Return the result of a point that could not be scored."""
        return PointResult.from_values((Value.from_flag("not_scored", message),), **fields)

    def value(self, name: str) -> float | None:
        """Return the number of the value `name`, or None if it could not be measured."""
        return next((value.value for value in self.values if value.name == name), None)

    def with_flag(self, name: str, reason: str) -> PointResult:
        """Raise the flag `name` of `decision.values.FLAGS`, and apply the rule table again."""
        flag = Value.from_flag(name, to_sentence(reason))
        others = tuple(value for value in self.values if value.name != name)
        if earlier := next((value.reason for value in self.values if value.name == name), ""):
            flag = replace(flag, reason=earlier if flag.reason in earlier else f"{flag.reason} {earlier}")
        fields = {field: getattr(self, field) for field in _MEASURED_FIELDS}
        if flag.group not in (Group.RECORD_FAILED, Group.RECORD_PENDING):  # those say nothing about the measurement
            fields["doubt"] = flag.reason
        return PointResult.from_values((*others, flag), self.fault, **fields)


_MEASURED_FIELDS = ("name", "doubt", *PointResult.__struct_fields__[PointResult.__struct_fields__.index("note") : -1])


def _compose_reason(values: Sequence[Value], groups: Sequence[Group]) -> str:
    """Join the reasons of the `values` in `groups`: in that order, and the highest limit ratio first."""
    cited = [value for value in values if value.reason and value.group in groups]
    cited.sort(key=lambda value: (groups.index(value.group), -value.limit_ratio))
    sentences = list(dict.fromkeys(value.reason for value in cited))
    if len(sentences) > _MAX_CITED_VALUES + 1:
        sentences[_MAX_CITED_VALUES:] = [f"{len(sentences) - _MAX_CITED_VALUES} more limits are not met."]
    return " ".join(sentences)


class PartResult(Struct, frozen=True):
    """The result of one attempt at one part."""

    serial: str
    points: tuple[PointResult, ...]

    @staticmethod
    def from_error(serial: str, message: str) -> PartResult:
        """Return the result of a part that could not be scored at all."""
        return PartResult(serial, (PointResult.from_error(message),))

    def with_flag(self, name: str, reason: str) -> PartResult:
        return replace(self, points=tuple(point.with_flag(name, reason) for point in self.points))

    @property
    def verdict(self) -> Verdict:
        return combine_verdicts(point.verdict for point in self.points)

    @property
    def has_error(self) -> bool:
        return any(point.verdict == Verdict.ERROR for point in self.points)

    @property
    def deciding_point(self) -> PointResult:
        """The first point with the part's verdict. One that names a fault comes first, then one that blames the rig."""
        verdict = self.verdict
        candidates = (point for point in self.points if point.verdict == verdict)
        return min(candidates, key=lambda p: (p.fault in ("", UNKNOWN_FAULT), not p.fault, p.cause != "rig"))

    @property
    def fault(self) -> str:
        return self.deciding_point.fault

    @property
    def decided_by(self) -> str:
        return self.deciding_point.decided_by

    @property
    def cause(self) -> Cause:
        return self.deciding_point.cause

    @property
    def grade(self) -> str:
        return self.deciding_point.grade

    @property
    def software_version(self) -> str:
        return self.deciding_point.software_version

    @property
    def limit_ratio(self) -> float:
        return max(point.limit_ratio for point in self.points)

    @property
    def reason(self) -> str:
        """The deciding point's reason, followed by the first invalid signal of another point."""
        point = self.deciding_point
        if len(self.points) == 1 or point.verdict == Verdict.PASS:
            return point.reason
        invalid = [f" {p.name}: {p.signal_fault}" for p in self.points if p.signal_fault and not point.signal_fault]
        return f"{point.name}: {point.reason}{''.join(invalid[:1])}"


class PlanMetadata(Struct, frozen=True, kw_only=True):
    """The description of a plan or a model that accompanies every result, and that clients receive."""

    name: str
    sha256: str
    part_number: str = ""  # a model by itself has none, and no points
    points: tuple[str, ...] = ()
    bands: tuple[str, ...] = ()  # the names of the plan's own values
    classes: tuple[str, ...] = ()  # of all its models
    good_class: str = ""  # of its first model, like the next three
    sample_rate_hz: float = 0.0
    window_samples: int = 0
    unit: str = ""

    @property
    def faults(self) -> tuple[str, ...]:
        return tuple(name for name in self.classes if name != self.good_class)
