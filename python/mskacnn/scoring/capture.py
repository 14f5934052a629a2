"""Analysis of a point's whole capture, one span at a time: its speed, its fault lines and its values."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mskacnn.analysis.lines import LineAccumulator, Lines, find_lines
from mskacnn.analysis.values import Measurement, ValueMeter
from mskacnn.analysis.windowing import SampleBuffer
from mskacnn.frozen.checks import MAX_MAGNITUDE
from mskacnn.recordings.recording import PULSES_PER_MINUTE
from mskacnn.scoring.setup import Conditions, Signal, is_shaft_speed

# A span is analysed this much later, so that a tachometer catches up and a slightly longer capture stays one span.
_LOOKAHEAD_FRACTION = 1 / 5
_TACHOMETER_TOLERANCE_S = 0.2  # by which a speed channel may end before the vibration
_TACHOMETER_RATE_HZ = 100
_MAX_PULSES_PER_REVOLUTION = 6  # with more, some pulse count would fit any speed


class Tachometer:
    """The speed profile from a speed channel, decimated to about 100 values a second."""

    def __init__(self, signal: Signal) -> None:
        self.name = signal.name
        self.counts_pulses = signal.unit == PULSES_PER_MINUTE
        self._stride = max(round(signal.sample_rate_hz / _TACHOMETER_RATE_HZ), 1)
        self._step_s = self._stride / signal.sample_rate_hz
        self._values = array("f")
        self._position = 0

    def push(self, samples: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            decimated = np.abs(np.asarray(samples)[-self._position % self._stride :: self._stride].astype(np.float32))
        self._values.frombytes(decimated.tobytes())
        self._position += len(samples)

    @property
    def position_s(self) -> float:
        return len(self._values) * self._step_s

    def read_rpm(self, start_s: float, stop_s: float, expected_rpm: float | None) -> np.ndarray | None:
        """Return the speed at evenly spaced times, or None if unknown. `expected_rpm` fixes pulses per revolution."""
        values = np.array(self._values[round(start_s / self._step_s) : round(stop_s / self._step_s) + 1])
        if not len(values) or not np.isfinite(values).all():
            return None
        if not self.counts_pulses:
            return values
        pulse_count = max(round(float(np.median(values)) / expected_rpm), 1) if expected_rpm else 0
        return values / pulse_count if 0 < pulse_count <= _MAX_PULSES_PER_REVOLUTION else None


class CaptureAnalysis(NamedTuple):
    lines: Lines
    measurement: Measurement


class CaptureAnalyzer:
    """A streaming analysis of float32 samples in the model's unit. Spans are adjacent; the last ends with the data."""

    def __init__(self, conditions: Conditions, tachometers: Sequence[Tachometer] = ()) -> None:
        self._conditions, self._tachometers = conditions, tachometers
        self._span_samples = conditions.span_samples
        self._due_samples = round(self._span_samples * (1 + _LOOKAHEAD_FRACTION))
        self._expected_rpm = conditions.expected_rpm
        self.has_line_search = bool(conditions.search_range_rpm or tachometers)
        self._lines = LineAccumulator()
        self._values = ValueMeter(
            sample_rate_hz=conditions.sample_rate_hz,
            span_samples=self._span_samples,
            unit=conditions.metadata.unit or conditions.unit,
            sensitivity_mv_per_g=conditions.sensitivity_mv_per_g,
            reference=conditions.metadata.value_reference,
            expected_rpm=self._expected_rpm,
            possible_rpm=conditions.allowed_range_rpm if self.has_line_search else None,
            bands=conditions.bands,
        )
        self._buffer = SampleBuffer()  # only for the line search
        self._origin = self._next_start = self._stop = 0

    def begin_segment(self, origin: int) -> None:
        """End the current gapless segment, and begin one at sample `origin`. No span crosses a gap."""
        if stop := self._stop:
            self._values.end_segment(self._search_lines(min(self._next_start, max(stop - self._span_samples, 0)), stop))
        self._buffer, self._origin, self._next_start, self._stop = SampleBuffer(), origin, 0, 0

    def push(self, samples: np.ndarray) -> None:
        # A span ends at the same sample for any chunk sizes.
        while len(samples) > (free_samples := self._next_start + self._due_samples - self._stop):
            self._append_samples(samples[:free_samples])
            samples, start = samples[free_samples:], self._next_start
            self._next_start += self._span_samples
            self._values.end_span(self._next_start, self._search_lines(start, self._next_start))
            if self.has_line_search:
                self._buffer.discard_before(self._stop - self._span_samples)
        self._append_samples(samples)

    def finish(self) -> CaptureAnalysis:
        self.begin_segment(0)
        return CaptureAnalysis(self._lines.lines, self._values.finish())

    def _append_samples(self, samples: np.ndarray) -> None:
        self._stop += len(samples)
        self._values.push(samples)
        if self.has_line_search:
            self._buffer.append(samples.copy())  # the caller may reuse them

    def _search_lines(self, start: int, stop: int) -> float | None:
        """Accumulate the lines of samples `start` to `stop`, and return the speed in rpm that the bands follow."""
        conditions, metadata = self._conditions, self._conditions.metadata
        if not self.has_line_search:
            return None
        span = self._buffer.read(start, stop)
        if not -MAX_MAGNITUDE < span.min() <= span.max() < MAX_MAGNITUDE:
            return self._expected_rpm  # the checks on its windows report it
        start_s, stop_s = ((self._origin + position) / conditions.sample_rate_hz for position in (start, stop))
        complete = (source for source in self._tachometers if source.position_s >= stop_s - _TACHOMETER_TOLERANCE_S)
        profiles = (tachometer.read_rpm(start_s, stop_s, self._expected_rpm) for tachometer in complete)
        with np.errstate(all="ignore"):  # a dead signal has no spectrum, which the checks report too
            lines = find_lines(
                span,
                conditions.sample_rate_hz,
                bearing=metadata.bearing,
                rpm_range=conditions.search_range_rpm,
                tachometer_rpm=next((rpm for rpm in profiles if rpm is not None), None),
                reference=metadata.line_reference,
            )
        self._lines.add(lines)
        is_usable = is_shaft_speed(lines.speed_rpm or 0) and not conditions.get_speed_error(lines.speed_rpm, "")
        return lines.speed_rpm if is_usable else self._expected_rpm
