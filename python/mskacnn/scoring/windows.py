"""Scoring each window of a point, and the values that summarize its windows."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import replace
from operator import add

import numpy as np

from mskacnn.analysis.lines import WindowEvidence
from mskacnn.analysis.windowing import RepeatDetector, WindowBatch, Windower
from mskacnn.decision.limits import SetLimits, find_replaced_names, get_set_limit
from mskacnn.engine import Model, check_raw
from mskacnn.frozen import ModelMetadata, Reason
from mskacnn.frozen.checks import WindowLimits
from mskacnn.frozen.references import Baseline
from mskacnn.scoring.results import WindowResult
from mskacnn.scoring.setup import Conditions

_OUTCOME_BY_CODE = {int(reason): (reason.verdict, reason) for reason in Reason}
_PASSABLE_OUTCOME_BY_CODE = _OUTCOME_BY_CODE | {int(Reason.NO_REFERENCE): _OUTCOME_BY_CODE[Reason.GOOD]}
_FRACTION_NAME_BY_REASON = {
    Reason.FAULT: "fault_window_fraction",
    Reason.LOUD: "loud_window_fraction",
    Reason.SPECTRUM: "spectrum_window_fraction",
    Reason.IMPULSIVE: "impulsive_window_fraction",
}
_ABNORMAL_FRACTION = "abnormal_window_fraction"  # of the windows with any of these reasons but `FAULT`
_LEARNED_CODES = frozenset((Reason.IMPULSIVE, Reason.SPECTRUM, Reason.LOUD, Reason.QUIET))
_MESSAGES_BY_REASON = {
    Reason.NON_FINITE: ("Samples are NaN or infinite", "Check the acquisition and its scaling."),
    Reason.FLAT: ("The signal is flat", "Check the sensor, its cable and its power."),
    Reason.DROPOUT: ("The signal drops out", "Check the cable, the connectors and the input range."),
    Reason.REPEATED: ("The same samples repeat", "The acquisition buffer is stuck; restart the acquisition."),
    Reason.CLIPPED: ("The signal clips", "Widen the input range."),
    Reason.QUIET: (
        "The vibration of a running bearing is missing or too weak",
        "Check that the spindle turns, the sensor is fixed and the unit is right. Trim a run-up with --start-s.",
    ),
    Reason.LOUD: ("The level is above that of good parts", "Check the unit and the speed."),
    Reason.SPECTRUM: ("The spectrum is unlike that of good parts", "Check the sensor's mounting and the speed."),
    Reason.IMPULSIVE: ("There are more impacts than in good parts", "Look for loose parts."),
    Reason.FAULT: ("There are signs of a fault", "Test the part again."),
}
_CLIPPED = Reason.CLIPPED  # an enum lookup is a measurable cost per window
_MAX_FAULT_FRACTION = 0.5  # a fault hides a window's other reasons, so most windows must be free of it
_MIN_WINDOWS_FOR_OUTLIER = 4

type _AssessedBatch = tuple[WindowBatch, np.ndarray]  # with the engine's output row for each window


def get_fraction_baselines(metadata: ModelMetadata) -> dict[str, Baseline]:
    """Return the limits on the fractions of abnormal windows that the model can find, by the value's name."""
    limit = Baseline(0.0, max(metadata.rule.max_fraction, 1e-9))
    fault_name, *names = _FRACTION_NAME_BY_REASON.values()
    baselines = dict.fromkeys((*names, _ABNORMAL_FRACTION) if metadata.reference else (), limit)
    if metadata.faults:  # the limits on the network's log-odds are sharper, where it has learned them
        baselines[fault_name] = Baseline(0.0, _MAX_FAULT_FRACTION) if metadata.line_reference else limit
    return baselines


def _adjust_window_limits(model: Model, set_limits: SetLimits) -> WindowLimits | None:
    """Return the model's window limits as `set_limits` change them, or None if they do not."""
    limits, reference = model.limits, model.metadata.reference
    if not (set_limits and reference):
        return None
    # A limit that is set on a fraction itself still needs the windows to be marked.
    names = {name for name in find_replaced_names(set_limits) if not get_set_limit(set_limits, name)}
    ignored = [reason for reason, name in _FRACTION_NAME_BY_REASON.items() if name in names]
    rms_limit = get_set_limit(set_limits, "rms")
    quiet_ratio = rms_limit.min / reference.typical_rms if rms_limit and rms_limit.min else 1.0
    if not ignored and not 0 < quiet_ratio < 1:
        return None
    low_db = limits.low_db + (limits.low_reasons == Reason.QUIET) * 20 * math.log10(min(abs(quiet_ratio), 1))
    low_db = np.where(np.isin(limits.low_reasons, ignored), -np.inf, low_db)
    return replace(
        limits, low_db=low_db, high_db=np.where(np.isin(limits.high_reasons, ignored), np.inf, limits.high_db)
    )


class WindowScorer:
    """The network and the checks on one gapless segment of float32 in the model's unit, from sample `origin` on."""

    def __init__(self, model: Model, conditions: Conditions, origin: int = 0) -> None:
        rate_hz, length = model.sample_rate_hz, model.window_samples
        self._model, self._origin = model, origin
        self._windower = Windower(window_samples=length, from_hz=conditions.sample_rate_hz, to_hz=rate_hz)
        self._repeats = RepeatDetector(length / rate_hz)
        self._outcomes = _PASSABLE_OUTCOME_BY_CODE if conditions.can_pass else _OUTCOME_BY_CODE
        self._adjusted_limits = _adjust_window_limits(model, conditions.limits)

    def push(self, samples: np.ndarray) -> list[WindowResult]:
        return self.build_results(self.run_model(samples))

    def run_model(self, samples: np.ndarray) -> _AssessedBatch | None:
        """Run the first half of `push`, which releases the GIL for most of its time. `build_results` is the second."""
        windows = self._windower.push(samples)
        return (windows, self._model.assess(windows.samples)) if windows else None

    def finish(self) -> list[WindowResult]:
        """Return the last windows, including the tail."""
        last = [(windows, self._model.assess(windows.samples)) for windows in self._windower.finish()]
        return [result for assessed in last for result in self.build_results(assessed)]

    def build_results(self, assessed: _AssessedBatch | None) -> list[WindowResult]:
        if assessed is None:
            return []
        windows, rows = assessed[0], assessed[1].tolist()
        is_resampled = windows.raw is not windows.samples
        results, origin = [], self._origin
        for index, (start, stop) in enumerate(windows.spans):
            code, rms, *probabilities = rows[index]
            raw = windows.raw[index]
            if self._adjusted_limits and code in _LEARNED_CODES:  # they are wider, so no other window can change
                measures_db = self._model.measure(windows.samples[index : index + 1])[0]
                code = self._adjusted_limits.find_reason(measures_db, probabilities)
            if is_resampled:  # resampling hides clipping, dropouts and non-finite samples
                code = max(code, check_raw(raw))
            if self._repeats.is_repeat(raw, start):
                code = max(code, Reason.REPEATED)
            verdict, reason = self._outcomes[code]
            results.append(WindowResult(origin + start, origin + stop, verdict, reason, rms, tuple(probabilities)))
        return results


class _WindowSums:
    def __init__(self, class_count: int) -> None:
        self.count, self.power, self.probabilities = 0, 0.0, [0.0] * class_count

    def add(self, window: WindowResult) -> None:
        self.count += 1
        self.power += window.rms * window.rms
        self.probabilities = list(map(add, self.probabilities, window.probabilities, strict=False))


class WindowStatistics:
    """A streaming summary of one point's windows, in constant memory.

    A fraction is the highest in any run of consecutive windows. The run is so long that the model's `max_run_windows`
    abnormal windows in it meet `max_fraction`, and one more does not.
    """

    def __init__(self, metadata: ModelMetadata) -> None:
        self._metadata, rule = metadata, metadata.rule
        self.window_count, self.count_by_reason = 0, Counter[int]()
        self.evidence = WindowEvidence(metadata.classes, metadata.good_class)
        self._valid, self._invalid = _WindowSums(len(metadata.classes)), _WindowSums(len(metadata.classes))
        self._run_length = max(math.ceil(rule.max_run_windows / (rule.max_fraction or math.inf)), 1)
        self._recent_indices: dict[str, deque[int]] = defaultdict(deque)  # by the value's name
        self._max_counts = Counter[str]()

    def add(self, windows: Iterable[WindowResult]) -> None:
        for window in windows:
            reason = window.reason
            self.window_count += 1
            self.count_by_reason[reason] += 1
            if name := _FRACTION_NAME_BY_REASON.get(reason):
                self._count_latest_window(name)
                if reason != Reason.FAULT:
                    self._count_latest_window(_ABNORMAL_FRACTION)
            self.evidence.add(reason, window.probabilities)
            if reason <= _CLIPPED:  # a weak or clipped signal still shows its class
                self._valid.add(window)
            elif reason != Reason.NON_FINITE:
                self._invalid.add(window)

    def _count_latest_window(self, name: str) -> None:
        (indices := self._recent_indices[name]).append(self.window_count)
        while indices[0] <= self.window_count - self._run_length:
            indices.popleft()
        self._max_counts[name] = max(self._max_counts[name], len(indices))

    @property
    def probabilities(self) -> dict[str, float]:
        """The mean by class over the valid windows, or over the finite ones if none is valid. So is `rms`."""
        sums = self._valid if self._valid.count else self._invalid
        totals = zip(self._metadata.classes, sums.probabilities, strict=False)
        return {name: total / sums.count for name, total in totals if sums.count}

    @property
    def rms(self) -> float:
        sums = self._valid if self._valid.count else self._invalid
        return math.sqrt(sums.power / sums.count) if sums.count else 0.0

    def collect_fractions(self, *, allow_outlier: bool) -> tuple[dict[str, float], dict[str, Baseline], dict[str, str]]:
        """Return the fractions of abnormal windows, their limits and their reasons, each by the value's name.

        `allow_outlier` keeps one window from deciding a short test, where a limit on bursts catches a short event.
        """
        length = min(self._run_length, self.window_count)
        baselines = get_fraction_baselines(self._metadata) if length else {}
        numbers = {name: self._max_counts[name] / length for name in baselines}
        reasons = {
            name: self.describe_windows(key) for key, name in _FRACTION_NAME_BY_REASON.items() if numbers.get(name)
        }
        for name in baselines.keys() - {_FRACTION_NAME_BY_REASON[Reason.FAULT]}:
            if allow_outlier and length >= _MIN_WINDOWS_FOR_OUTLIER:
                baselines[name] = Baseline(0.0, max(baselines[name].limit, 1 / length))
            if name != _ABNORMAL_FRACTION and numbers[name] > baselines[name].limit:
                reasons[_ABNORMAL_FRACTION] = ""  # that value's reason says more
        return numbers, baselines, reasons

    def describe_windows(self, reason: Reason) -> str:
        """Tell an operator how many windows have `reason`, and what to do."""
        (finding, remedy), reference, level = _MESSAGES_BY_REASON[reason], self._metadata.reference, ""
        if reason in (Reason.QUIET, Reason.LOUD) and reference and self.rms:
            level = f" (RMS {self.rms:.3g}; good parts have {reference.typical_rms:.3g})"
        return f"{finding} in {self.count_by_reason[reason]} of {self.window_count} windows{level}. {remedy}"
