"""The part scorer behind `score`, `evaluate`, `commission`, `serve`, `audit` and the Python Node."""

from concurrent.futures import Executor, ThreadPoolExecutor

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from mskacnn.decision.faults import get_covered_faults
from mskacnn.errors import SignalError
from mskacnn.frozen import Verdict
from mskacnn.recordings.channel_selection import is_point
from mskacnn.scoring.capture import Tachometer
from mskacnn.scoring.plan import Plan, Point
from mskacnn.scoring.results import PartResult, PointResult, WindowResult
from mskacnn.scoring.scorer import Scorer
from mskacnn.scoring.setup import PartSetup, Signal
from mskacnn.text_format import format_list

_FINGERPRINT_SAMPLES = 1024
_DUPLICATE_CORRELATION = 1 - 1e-5  # two real sensors differ by far more, if only in their own noise
_STOP_TOLERANCE_S, _STOP_TOLERANCE_FRACTION = 0.101, 0.05  # two acquisition tasks may stop a chunk apart


class _ChannelFingerprint:
    """The first differences, scaled to unit norm, of a channel's first block that is neither flat nor non-finite."""

    def __init__(self) -> None:
        self.differences: np.ndarray | None = None
        self._block = np.empty(0)

    def add(self, samples: np.ndarray) -> None:
        while self.differences is None and len(samples):
            missing = _FINGERPRINT_SAMPLES - len(self._block)
            self._block, samples = np.concatenate([self._block, samples[:missing]]), samples[missing:]
            if len(self._block) == _FINGERPRINT_SAMPLES:
                with np.errstate(all="ignore"):
                    deltas, self._block = np.diff(self._block), np.empty(0)
                    if 2 * np.count_nonzero(deltas) > len(deltas) and 0 < (norm := np.linalg.norm(deltas)) < np.inf:
                        self.differences = deltas / norm


class PartScorer:
    """The scorer of one part. It takes the samples of each of `setup.signals` by index, interleaved in any order.

    Probabilities are in the order of the plan's classes. `executor` runs the network on long chunks in parallel.
    """

    def __init__(self, plan: Plan, setup: PartSetup, executor: Executor | None = None) -> None:
        self.plan, self.setup = plan, setup
        signals = setup.signals
        self.points = {index: point for index, signal in enumerate(signals) if (point := plan.find_point(signal))}
        self._tachometers = {index: Tachometer(signal) for index, signal in enumerate(signals) if signal.is_speed}
        self._scorers: dict[int, Scorer] = {}
        self._results: dict[int, PointResult] = {}
        self.doubt = ""
        for index, point in self.points.items():
            try:
                self._scorers[index] = self._create_scorer(signals[index], point)
                self._scorers[index].executor = executor
            except SignalError as error:
                self._results[index] = _build_error_result(signals[index].name, str(error), point)
        self._fingerprints = {index: _ChannelFingerprint() for index in self._scorers if len(self._scorers) > 1}

    @property
    def errors(self) -> list[PointResult]:
        """The points that are missing or do not fit their model. They are known before the first sample."""
        mismatched = [result for result in self._results.values() if result.verdict == Verdict.ERROR]
        return mismatched + self._find_missing_points()

    def push(self, index: int, samples: ArrayLike) -> list[WindowResult]:
        """Score the next `samples` of channel `index`, and return the windows that they complete."""
        if (scorer := self._scorers.get(index)) is None:
            if index in self._tachometers:
                self._tachometers[index].push(np.asarray(samples))
            return []
        windows = scorer.push(samples)
        if self._fingerprints:
            self._fingerprints[index].add(np.asarray(samples))
        return self.to_plan_order(index, windows)

    def skip(self, index: int, count: int, reason: str) -> None:
        """Record a gap of `count` samples in channel `index`, which blocks a pass with `reason`."""
        if index in self._scorers:
            self._scorers[index].skip(count, reason)
        elif index in self._tachometers:
            self.block_pass(f"{self.setup.signals[index].name}: {reason}")

    def block_pass(self, reason: str) -> None:
        """Keep scoring, but rule out a pass. Only the first `reason` is kept."""
        self.doubt = self.doubt or reason

    def invalidate_channel(self, index: int, reason: str) -> None:
        """Mark channel `index` as possibly not this part's vibration, so that it can neither pass nor fail the part."""
        signals = list(self.setup.signals)
        signals[index] = replace(signals[index], doubt=reason, is_disputed=True)
        self.setup = replace(self.setup, signals=tuple(signals))

    def close_channel(self, index: int) -> list[WindowResult]:
        """End one channel, which frees its memory, and return its last windows. Its tachometer must be complete."""
        if index in self._results or index not in self._scorers:
            return []
        windows, result = self._scorers[index].finish()
        signal = self.setup.signals[index]
        if signal.doubt:
            result = result.with_flag("disputed_samples" if signal.is_disputed else "acquisition_doubt", signal.doubt)
        self._results[index] = self.to_plan_result(index, result)
        return self.to_plan_order(index, windows)

    def finish(self, threads: int = 1) -> tuple[dict[int, list[WindowResult]], PartResult]:
        """End the part, using up to `threads` threads. Return the last windows by channel index, and the result."""
        # Only the line search is long enough to gain from threads.
        if threads > 1 and sum(scorer.analyzer.has_line_search for scorer in self._scorers.values()) > 1:
            with ThreadPoolExecutor(threads) as pool:
                last_windows = dict(zip(self._scorers, pool.map(self.close_channel, self._scorers), strict=True))
        else:
            last_windows = {index: self.close_channel(index) for index in self._scorers}
        results, serial = dict(sorted(self._results.items())), self.setup.serial
        if self.doubt:
            doubts = dict.fromkeys(self._scorers, self.doubt)
        else:
            doubts = self._find_duplicate_channels() | self._find_early_stops()
        for index, doubt in doubts.items():
            results[index] = results[index].with_flag("acquisition_doubt", doubt)
        result = PartResult(serial, (*results.values(), *self._find_missing_points()))
        if not result.points:
            result = PartResult.from_error(serial, "The part has no vibration channel. Add one.")
        elif master := self.plan.find_master(serial):
            result = master.verify_result(result, [self.points[index].name for index in results])
        return last_windows, self.plan.assign_grade(result, [self.points[index].name for index in results])

    def _create_scorer(self, signal: Signal, point: Point) -> Scorer:
        if signal.error:
            raise SignalError(signal.error)
        if signal.is_speed:
            raise SignalError("It holds a speed, not vibration. Correct the plan, or the channel's unit.")
        tachometers = self._select_tachometers(signal, point)
        return point.create_scorer(signal, self.setup.start_s, self.setup.stop_s, tachometers)

    def _select_tachometers(self, signal: Signal, point: Point) -> list[Tachometer]:
        signals, name = self.setup.signals, point.tachometer
        matches = [index for index in self._tachometers if name is None or is_point(signals[index].full_name, name)]
        if name and not matches:
            raise SignalError(f"Its tachometer {name!r} is missing or shows no speed. Check it, or correct the plan.")
        if not matches or name == "":
            return []
        in_step = [index for index in matches if signals[index].step == signal.step]
        # One in a group without vibration serves all, unless there are steps, each of which has its own time axis.
        has_steps = sum(signals[index].sensor == signal.sensor for index in self.points) > 1
        return [self._tachometers[index] for index in (in_step if in_step or (has_steps and not name) else matches)]

    def _find_missing_points(self) -> list[PointResult]:
        present_names = {point.name for point in self.points.values()}
        return [
            _build_error_result(
                point.name,
                f"The plan {self.plan.name} requires this point, and the part does not have it. Record it as "
                f"{point.name!r}, or correct the plan. The plan has {format_list(self.plan.metadata.points)}.",
                point,
            )
            for point in self.plan.points
            if point.channel and point.name not in present_names
        ]

    def _find_duplicate_channels(self) -> dict[int, str]:
        """Return a doubt by index for both channels of each pair that differ only in gain, offset or sign."""
        doubts = {}
        buckets: dict[int, dict[int, np.ndarray]] = {}  # by the index of the peak, to avoid comparing all pairs
        for index, fingerprint in self._fingerprints.items():
            if (differences := fingerprint.differences) is None:
                continue
            magnitudes = np.abs(differences)
            bucket = buckets.setdefault(int(np.argmax(magnitudes > 0.9937 * magnitudes.max())), {})
            match = next((other for other in bucket if abs(bucket[other] @ differences) > _DUPLICATE_CORRELATION), None)
            if match is None:
                bucket[index] = differences
                continue
            for channel, other in ((index, match), (match, index)):  # either may be the original
                doubts[channel] = (
                    f"It holds the same signal as {self.setup.signals[other].name}, so a sensor may be missing. Check "
                    "the channels of the acquisition; if one sensor is stored twice, name one with --channel or in a "
                    "plan."
                )
        return doubts

    def _find_early_stops(self) -> dict[int, str]:
        """Return a doubt by index for each channel that ends before its trim and before the longest one of its step."""
        signals, doubts = self.setup.signals, {}
        ends_s = {index: scorer.position_s for index, scorer in self._scorers.items()}
        # Steps repeat their sensors. Groups that do not are only a way to store channels that were recorded together.
        has_steps = len({signals[index].sensor for index in ends_s}) < len(ends_s)
        steps = {index: signals[index].step if has_steps else "" for index in ends_s}
        longest_by_step = {steps[index]: index for index in sorted(ends_s, key=ends_s.__getitem__)}
        for index, end_s in ends_s.items():
            other = longest_by_step[steps[index]]
            expected_s = min(ends_s[other], self._scorers[index].stop_s)
            if expected_s - end_s > max(_STOP_TOLERANCE_S, _STOP_TOLERANCE_FRACTION * expected_s):
                doubts[index] = (
                    f"It stops after {end_s:.3g} s, and {signals[other].name} goes on to {ends_s[other]:.3g} s. Check "
                    "the sensor and the acquisition; if that is meant, choose with --channel or give it a stop_s in a "
                    "plan."
                )
        return doubts

    def to_plan_result(self, index: int, result: PointResult) -> PointResult:
        """Return `result` with the name of channel `index`, and a probability for each of the plan's classes."""
        classes = self.plan.metadata.classes if result.probabilities else ()
        probabilities = {name: result.probabilities.get(name, 0.0) for name in classes}
        return replace(result, name=self.setup.signals[index].name, probabilities=probabilities)

    def to_plan_order(self, index: int, windows: list[WindowResult]) -> list[WindowResult]:
        """Return the `windows` of channel `index` with a probability for each of the plan's classes, in its order."""
        model_classes, plan_classes = self.points[index].model.classes, self.plan.metadata.classes
        if model_classes == plan_classes:
            return windows
        columns = [model_classes.index(name) if name in model_classes else None for name in plan_classes]
        return [
            window._replace(probabilities=tuple(0.0 if i is None else window.probabilities[i] for i in columns))
            for window in windows
        ]


def _build_error_result(name: str, message: str, point: Point) -> PointResult:
    return PointResult.from_error(message, name=name, faults_covered=get_covered_faults(point.model.metadata))
