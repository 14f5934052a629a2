"""A rolling verdict on an endless stream, with hysteresis: it leaves `pass` at once and returns slowly."""

import math
from collections import deque

import numpy as np
from msgspec.structs import replace

from mskacnn.analysis.windowing import SampleBuffer
from mskacnn.decision.faults import get_covered_faults
from mskacnn.decision.values import Value
from mskacnn.frozen import Reason, Verdict
from mskacnn.scoring.capture import CaptureAnalyzer
from mskacnn.scoring.point_values import decide_point
from mskacnn.scoring.results import PointResult, WindowResult, combine_verdicts
from mskacnn.scoring.scorer import Scorer
from mskacnn.scoring.setup import to_float32
from mskacnn.scoring.windows import WindowScorer, WindowStatistics

RECOVERY_WINDOWS = 10  # consecutive good windows before `pass` begins
STALL_MARGIN_S = 1.0
_EVALUATIONS_PER_SPAN = 3
_MIN_WINDOWS_PER_EVALUATION = 3  # during `retest`, however many are abnormal
_STALLED_REASON = "The samples have stalled. Check the acquisition and the link."
_WAITING = Value.from_flag("acquisition_doubt", f"Waiting for {RECOVERY_WINDOWS} good windows.")


class RollingVerdict:
    """The verdict on the latest span of one point, scored like a part. `now_s` comes from any monotonic clock."""

    def __init__(self, scorer: Scorer) -> None:
        """Take the model and the conditions of `scorer`, which is not used otherwise."""
        metadata, conditions = scorer.model.metadata, scorer.conditions
        self._model, self._conditions = scorer.model, conditions
        self._window_s = metadata.window_samples / metadata.sample_rate_hz
        self._span_samples = conditions.span_samples
        self._span_windows = max(int(self._span_samples / conditions.sample_rate_hz / self._window_s), 1)
        self._deadline_s = math.inf
        self._result = PointResult.from_values((_WAITING,), faults_covered=get_covered_faults(metadata))
        self._reported = self._result  # the worst result during the last chunk
        self.begin_segment()

    def begin_segment(self) -> None:
        """Discard the buffered samples after a gap. Positions count from 0 again."""
        self._window_scorer = WindowScorer(self._model, self._conditions)
        self._buffer = SampleBuffer()
        self._recent_windows: deque[WindowResult] = deque(maxlen=self._span_windows)
        self._good_run = self._new_windows = 0

    def push(self, samples: np.ndarray, now_s: float) -> list[WindowResult]:
        """Score a chunk, and return its windows. The worst result in it is reported until the next window completes."""
        self._check_stall(now_s)
        samples = self._conditions.to_model_unit(to_float32(samples))
        self._buffer.append(samples.copy())
        if not (windows := self._window_scorer.push(samples)):
            return []
        self._deadline_s = now_s + len(samples) / self._conditions.sample_rate_hz + self._window_s + STALL_MARGIN_S
        results = [self._add_window(window) for window in windows]
        worst = combine_verdicts(result.verdict for result in results)
        self._reported = next(result for result in results if result.verdict == worst)
        self._buffer.discard_before(self._recent_windows[0].start_sample, min_discard_samples=self._span_samples)
        return windows

    def revoke_pass(self, reason: str) -> None:
        """Report `retest` until recovery, because samples were lost, late or in doubt. A `fail` is kept."""
        self._good_run = 0
        self._result, self._reported = (_replace_doubt(result, reason) for result in (self._result, self._reported))

    def get_result(self, now_s: float) -> PointResult:
        self._check_stall(now_s)
        mismatch = self._conditions.mismatch_reason
        return self._reported.with_flag("wrong_rate_or_speed", mismatch) if mismatch else self._reported

    def _check_stall(self, now_s: float) -> None:
        """Revoke a pass if no window has completed by the deadline."""
        if now_s > self._deadline_s:
            self._deadline_s = math.inf
            self.revoke_pass(_STALLED_REASON)

    def _add_window(self, window: WindowResult) -> PointResult:
        """Record `window`, evaluate the span again if that is due, and return the current result."""
        self._recent_windows.append(window)
        is_good = window.reason == Reason.GOOD
        self._good_run = self._good_run + 1 if is_good else 0
        self._new_windows += 1
        verdict = self._result.verdict
        if (
            self._new_windows * _EVALUATIONS_PER_SPAN >= self._span_windows
            or (verdict == Verdict.PASS and not is_good)
            or (verdict == Verdict.RETEST and not is_good and self._new_windows >= _MIN_WINDOWS_PER_EVALUATION)
            or (verdict != Verdict.PASS and self._good_run in (RECOVERY_WINDOWS, self._span_windows))
        ):
            self._new_windows, self._result = 0, self._apply_hysteresis(self._evaluate_recent_segment())
        return self._result

    def _evaluate_recent_segment(self) -> PointResult:
        start, stop = self._recent_windows[0].start_sample, self._recent_windows[-1].stop_sample
        analyzer, statistics = CaptureAnalyzer(self._conditions), WindowStatistics(self._model.metadata)
        analyzer.push(self._buffer.read(start, stop))
        statistics.add(self._recent_windows)
        # A model's minimum duration applies to parts. Here RECOVERY_WINDOWS replaces it.
        result = decide_point(self._conditions, statistics, analyzer.finish(), None)
        return replace(result, duration_s=(stop - start) / self._conditions.sample_rate_hz)

    def _apply_hysteresis(self, current: PointResult) -> PointResult:
        """Return the result to report for `current`: a failure at once, and a pass only after recovery."""
        previous = self._result
        has_recovered = previous.verdict == Verdict.PASS or self._good_run >= RECOVERY_WINDOWS
        if current.verdict == Verdict.FAIL or (current.verdict == Verdict.PASS and has_recovered):
            return current
        if previous.verdict == Verdict.FAIL:  # a fault is latched until recovery, even if the sensor fails
            return _replace_doubt(previous, f"That was found earlier. {_WAITING.reason}")
        return _replace_doubt(current, _WAITING.reason) if current.verdict == Verdict.PASS else current


def _replace_doubt(result: PointResult, reason: str) -> PointResult:
    """Rule out a pass for `reason` alone, since the reasons of an endless stream must not accumulate."""
    values = tuple(value for value in result.values if value.name != _WAITING.name)
    return replace(result, values=values).with_flag(_WAITING.name, reason)
