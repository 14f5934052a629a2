"""The streaming scorer of one point."""

import math
from collections.abc import Sequence
from concurrent.futures import Executor

import numpy as np
from numpy.typing import ArrayLike

from mskacnn.analysis.values import Band
from mskacnn.decision.limits import SetLimits
from mskacnn.engine import Model
from mskacnn.errors import UsageError
from mskacnn.recordings.options import check_trim
from mskacnn.scoring.capture import CaptureAnalysis, CaptureAnalyzer, Tachometer
from mskacnn.scoring.point_values import decide_point
from mskacnn.scoring.results import PointResult, WindowResult, to_sentence
from mskacnn.scoring.setup import UNTRIMMED_STOP_S, Conditions, to_float32
from mskacnn.scoring.windows import WindowScorer, WindowStatistics

_SLICE_SAMPLES = 1 << 20  # bounds the working memory of a large push
_MIN_PARALLEL_SAMPLES = 1 << 16  # fewer take less time than waking a thread


class Scorer:
    """The scorer of one channel of one part. Its results do not depend on the chunk sizes.

    `sample_rate_hz`, `unit` and `rpm` describe the samples; only `simulated` ones can pass a simulated reference.
    `sensitivity_mv_per_g`, `rpm_range` and the trim `start_s`, `stop_s` default to the model's; 0 and `math.inf` trim
    nothing. `limits`, `bands` and `has_model` are a plan's.
    An unusable rate or unit raises `SignalError`.
    """

    capture: CaptureAnalysis  # set by `finish`
    executor: Executor | None = None  # runs the network while this thread measures the values

    def __init__(
        self,
        model: Model,
        *,
        sample_rate_hz: float | None = None,
        unit: str | None = None,
        sensitivity_mv_per_g: float | None = None,
        rpm: float | None = None,
        simulated: bool = False,
        start_s: float | None = None,
        stop_s: float | None = None,
        rpm_range: tuple[float, float] | None = None,
        limits: SetLimits | None = None,
        bands: Sequence[Band] = (),
        tachometers: Sequence[Tachometer] = (),
        has_model: bool = True,
    ) -> None:
        metadata = model.metadata
        self._rate_hz = metadata.sample_rate_hz if sample_rate_hz is None else sample_rate_hz
        self.conditions = Conditions(
            metadata=metadata,
            sample_rate_hz=self._rate_hz,
            unit=unit,
            sensitivity_mv_per_g=sensitivity_mv_per_g,
            rpm=rpm,
            rpm_range=rpm_range,
            simulated=simulated,
            limits=limits or {},
            bands=bands,
            has_model=has_model,
        )
        self.model, self.statistics, self._tachometers = model, WindowStatistics(metadata), tachometers
        start_s = (metadata.start_s or 0.0) if start_s is None else start_s
        stop_s = (metadata.stop_s or math.inf) if stop_s is None else stop_s
        check_trim(start_s, stop_s)
        self._trim_start = round(start_s * self._rate_hz)
        self._trim_stop = round(stop_s * self._rate_hz) if stop_s < UNTRIMMED_STOP_S else math.inf
        self.analyzer = CaptureAnalyzer(self.conditions, tachometers)
        # It exists only during a gapless segment, since a file may have thousands of channels in sequence.
        self._window_scorer: WindowScorer | None = None
        self._doubt: str | None = None
        self._position = self._scored_samples = 0
        self._finished = False

    @property
    def position_s(self) -> float:
        """The duration of the signal so far, including gaps and trimmed samples."""
        return self._position / self._rate_hz

    @property
    def start_s(self) -> float:
        return self._trim_start / self._rate_hz

    @property
    def stop_s(self) -> float:
        return self._trim_stop / self._rate_hz

    def push(self, samples: ArrayLike) -> list[WindowResult]:
        """Score the next `samples` (1-D and real, or `SignalError`), and return the windows that they complete."""
        self._check_open()
        chunk = to_float32(samples)
        start, self._position = self._position, self._position + len(chunk)
        if start < self._trim_start or self._position > self._trim_stop:
            chunk = chunk[max(self._trim_start - start, 0) : int(max(min(self._trim_stop - start, len(chunk)), 0))]
        self._scored_samples += len(chunk)
        results: list[WindowResult] = []
        for offset in range(0, len(chunk), _SLICE_SAMPLES):
            scorer = self._window_scorer = self._window_scorer or self._begin_segment(max(start, self._trim_start))
            block = self.conditions.to_model_unit(chunk[offset : offset + _SLICE_SAMPLES])
            executor = self.executor if len(block) >= _MIN_PARALLEL_SAMPLES else None
            future = executor.submit(scorer.run_model, block) if executor else None
            self.analyzer.push(block)
            results += scorer.build_results(future.result()) if future else scorer.push(block)
        self.statistics.add(results)
        return results

    def skip(self, count: int, why: str) -> None:
        """Record a gap of `count` samples. No window spans it, and the part cannot pass, for the reason `why`."""
        self.distrust(why)
        self._position += count
        self._window_scorer = None

    def distrust(self, why: str) -> None:
        """Keep scoring, but rule out a pass, for the reason `why`. Only the first reason is kept."""
        self._doubt = self._doubt or to_sentence(why)

    def finish(self) -> tuple[list[WindowResult], PointResult]:
        """End the stream, and return the last windows and the point's result. A second call raises `UsageError`."""
        self._check_open()
        last_windows = self._window_scorer.finish() if self._window_scorer else []
        self._finished, self._window_scorer = True, None
        self.statistics.add(last_windows)
        self.capture = self.analyzer.finish()
        result = decide_point(self.conditions, self.statistics, self.capture, self._scored_samples / self._rate_hz)
        if mismatch := self._check_tachometers():
            result = result.with_flag("wrong_rate_or_speed", mismatch)
        return last_windows, result.with_flag("acquisition_doubt", self._doubt) if self._doubt else result

    def _check_open(self) -> None:
        if self._finished:
            raise UsageError("`Scorer.finish()` was already called. Create a new `Scorer` for each part.")

    def _begin_segment(self, origin: int) -> WindowScorer:
        self.analyzer.begin_segment(origin)
        return WindowScorer(self.model, self.conditions, origin)

    def _check_tachometers(self) -> str | None:
        """Return the error if a speed's median, 10th or 90th percentile is out of range. Doubt a dead channel."""
        for tachometer in self._tachometers:
            name, stop_s = tachometer.name, min(self.position_s, self.stop_s)
            profile_rpm = tachometer.read_rpm(self.start_s, stop_s, self.conditions.expected_rpm)
            if profile_rpm is None and not tachometer.counts_pulses and self._scored_samples:
                self.distrust(f"The channel {name} shows no speed during the test. Check it, or leave it out")
            for rpm in () if profile_rpm is None else np.percentile(profile_rpm, [50, 10, 90]):
                if mismatch := self.conditions.get_speed_error(rpm, f"By the channel {name}, the speed"):
                    return mismatch
        return None
