"""The HTML report with the evidence for each verdict.

A recording of any length is reduced to about 2 kB, and the page draws its plots only when they are opened.
"""

import base64
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mskacnn.decision.faults import get_covered_faults
from mskacnn.frozen import Verdict
from mskacnn.reports.pages import write_page
from mskacnn.reports.rows import ScoredFile, describe_fault, iter_entries
from mskacnn.scoring import PartResult, Plan, Point, Signal
from mskacnn.signals import MinMaxDecimator, compute_envelope_spectrum

_WAVEFORM_POINTS = 360
_SPECTRUM_POINTS = 400
_MAX_WINDOW_BARS = 180
_EXCERPT_S = 4.0
_EXCERPT_REVOLUTIONS = 60
_MAX_EXCERPT_SAMPLES = 1 << 20
_HARMONICS_SHOWN = 3.3
_SPECTRUM_WITHOUT_BEARING_HZ = 600.0
_MAX_PLOTTED_MAGNITUDE = 1e15


class EvidenceCollector:
    """A second pass over a scored recording's chunks, which keeps only the plot data. `finish` returns it."""

    def __init__(self, signal: Signal, sample_count: int, windows: np.ndarray, point: Point, part: PartResult) -> None:
        self._signal, self._sample_count, self._windows = signal, sample_count, windows
        self._metadata = point.model.metadata
        result = next((result for result in part.points if result.name == signal.name), None)
        measured_rpm = result.value("speed_rpm") if result else None
        rpm = measured_rpm or signal.rpm or point.rpm
        self._rpm_range = (rpm, rpm) if rpm and 0 < rpm < math.inf else self._metadata.rpm_range
        self._is_measured, self._position = bool(measured_rpm), 0
        self._decimator = MinMaxDecimator(sample_count, _WAVEFORM_POINTS)
        self._excerpt_span = self._select_excerpt()
        self._excerpt: list[np.ndarray] = []
        self._spectrum: dict[str, Any] | None = None

    def _select_excerpt(self) -> tuple[int, int]:
        """Return the sample range with the most failed windows, so that a brief fault is in the spectrum."""
        windows, rate_hz = self._windows, self._signal.sample_rate_hz
        length_s = max(_EXCERPT_S, _EXCERPT_REVOLUTIONS * 60 / self._rpm_range[0] if self._rpm_range else 0)
        length = min(round(length_s * rate_hz), _MAX_EXCERPT_SAMPLES)
        if not len(windows):
            return 0, min(length, self._sample_count)
        span = min(max(int(length / rate_hz / (windows["stop_s"][0] - windows["start_s"][0])), 1), len(windows))
        cumulative_faults = np.cumsum(np.r_[0, windows["verdict"] == Verdict.FAIL])
        first = int(np.argmax(cumulative_faults[span:] - cumulative_faults[:-span]))
        start = round(windows["start_s"][first] * rate_hz)
        return start, min(start + length, round(windows["stop_s"][-1] * rate_hz))

    def skip(self, count: int) -> None:
        self._position += count

    def add(self, chunk: np.ndarray) -> None:
        start, self._position = self._position, self._position + len(chunk)
        chunk = chunk[: max(self._sample_count - start, 0)]
        if not len(chunk):
            return
        self._decimator.add(start, chunk)
        excerpt_start, excerpt_stop = self._excerpt_span
        if start < excerpt_stop and self._position > excerpt_start:
            self._excerpt.append(chunk[max(excerpt_start - start, 0) : excerpt_stop - start].copy())
            if self._position >= excerpt_stop:
                self._spectrum, self._excerpt = self._compute_spectrum(np.concatenate(self._excerpt)), []

    def finish(self) -> dict[str, Any]:
        return {
            "duration_s": self._sample_count / self._signal.sample_rate_hz,
            "unit": self._signal.unit or "",
            "waveform": _quantize_values(np.stack([self._decimator.minima, self._decimator.maxima], axis=1)),
            "windows": self._summarize_windows(),
            "spectrum": self._spectrum,
        }

    def _summarize_windows(self) -> dict[str, Any] | None:
        """Reduce the windows to bars. Each shows its worst window, so that no fault is averaged away."""
        windows = self._windows
        if not len(windows):
            return None
        severity = 2 * (windows["verdict"] == Verdict.FAIL) + (windows["verdict"] == Verdict.RETEST)
        windows_per_bar = -(-len(windows) // _MAX_WINDOW_BARS)
        bars = np.pad(severity, (0, -len(windows) % windows_per_bar)).reshape(-1, windows_per_bar)
        worst = windows[np.arange(len(bars)) * windows_per_bar + bars.argmax(axis=1)]
        return {
            "start_s": float(windows["start_s"][0]),
            "stop_s": float(windows["stop_s"][-1]),
            "bar_s": float(windows["stop_s"][0] - windows["start_s"][0]) * windows_per_bar,
            "verdicts": _encode_bytes(worst["verdict"]),
            "probabilities": _encode_bytes(np.nan_to_num(worst["probabilities"]) * 255 + 0.5),
        }

    def _compute_spectrum(self, samples: np.ndarray) -> dict[str, Any] | None:
        rate_hz = self._signal.sample_rate_hz
        if len(samples) < _SPECTRUM_POINTS or not np.all(np.abs(samples) < _MAX_PLOTTED_MAGNITUDE):
            return None
        centered = (samples - samples.mean(dtype=np.float64)).astype(np.float32)
        hz, amplitude = compute_envelope_spectrum(centered, rate_hz)
        marks_hz = self._compute_marks_hz()
        highest_mark_hz = max((high for name, (_, high) in marks_hz.items() if name != "shaft"), default=0)
        bins = max(int(np.searchsorted(hz, _HARMONICS_SHOWN * highest_mark_hz or _SPECTRUM_WITHOUT_BEARING_HZ)), 2)
        edges = np.linspace(0, bins, min(bins, _SPECTRUM_POINTS), endpoint=False).round().astype(int)
        return _quantize_values(np.maximum.reduceat(amplitude[:bins], edges), low=0.0) | {
            "top_hz": float(bins * hz[1]),
            "start_s": self._excerpt_span[0] / rate_hz,
            "stop_s": (self._excerpt_span[0] + len(samples)) / rate_hz,
            "rpm": list(self._rpm_range or ()),
            "is_measured": self._is_measured,
            "marks_hz": marks_hz,
        }

    def _compute_marks_hz(self) -> dict[str, list[float]]:
        """Return the minimum and maximum of each marked frequency, which differ if only a speed range is known."""
        if not self._rpm_range:
            return {}
        orders = {"shaft": 1.0} | (self._metadata.bearing.fault_orders if self._metadata.bearing else {})
        if "ball_mixing" not in self._metadata.classes:
            orders.pop("ball_mixing", None)
        return {name: [round(order * rpm / 60, 2) for rpm in self._rpm_range] for name, order in orders.items()}


def _encode_bytes(values: np.ndarray) -> str:
    return base64.b64encode(values.astype(np.uint8).tobytes()).decode()


def _quantize_values(values: np.ndarray, low: float | None = None) -> dict[str, Any]:
    """Quantize `values` to bytes: 0 to 254 span `low` to `high`, and 255 marks a value that cannot be plotted."""
    is_valid = np.abs(values) < _MAX_PLOTTED_MAGNITUDE
    numbers = values[is_valid] if is_valid.any() else np.zeros(1)
    low, high = float(numbers.min()) if low is None else low, float(numbers.max())
    steps = (np.where(is_valid, values, low) - low) / (high - low or 1) * 254 + 0.5
    return {"low": low, "high": high, "levels": _encode_bytes(np.where(is_valid, steps, 255))}


def write_report(path: Path, files: Sequence[ScoredFile], plan: Plan) -> None:
    entries = list(iter_entries(files, plan.metadata))
    failed = [entry.point for entry in entries if entry.point.verdict == Verdict.FAIL]
    write_page(
        path,
        "score.html",
        plan=plan,
        get_covered_faults=get_covered_faults,
        entries=entries,
        file_counts=Counter(scored.part.verdict.word for scored in files),
        channel_counts=Counter(entry.point.verdict.word for entry in entries),
        faults=Counter(describe_fault(point.fault) for point in failed),
    )
