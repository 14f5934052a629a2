"""From the samples of a capture to its values, as they come and in constant memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mskacnn.analysis.values.bands import NOMINAL_RPM, PARTIAL_PREFIX, VELOCITY_BANDS_HZ, Band
from mskacnn.analysis.values.frames import LOW_TILES, tiles_around
from mskacnn.analysis.values.levels import LevelSums
from mskacnn.analysis.values.measurement import SAME_SPEED_RATIO, Measurement
from mskacnn.analysis.values.span import Span
from mskacnn.analysis.values.spectrum import Cells, Passband, SpanSpectrum, highest_cells
from mskacnn.analysis.values.stretch import Stretch
from mskacnn.errors import UsageError
from mskacnn.frozen.references import ValueReference
from mskacnn.signals import ACCELERATION_UNITS, VELOCITY_UNITS, VOLTAGE_UNITS, get_unit_factor, normalize_unit

USABLE_BAND_FRACTION = 0.475  # of a sample rate; a band that reaches higher is partial
_SHORT_SPAN_S = 0.1  # a band at one order is wider in a short span


@dataclass
class _BandSum:
    """The RMS level in one band, over the spans so far."""

    unit: str
    factor: float  # from the signal's unit, after the integrations
    integrations: int
    energy: float = 0.0
    duration_s: float = 0.0
    top_hz: float = 0.0
    is_measured: bool = True

    def add(self, spectrum: SpanSpectrum, band: Passband | None) -> None:
        if band is None or (power := spectrum.band_power(band)) is None:
            self.is_measured = False
            return
        self.energy += power * spectrum.duration_s
        self.duration_s += spectrum.duration_s
        self.top_hz = max(self.top_hz, band.high_hz)

    @property
    def rms(self) -> float | None:
        return self.factor * math.sqrt(self.energy / self.duration_s) if self.is_measured and self.duration_s else None


def _band_sum(quantity: str, unit: str | None, sensitivity_mv_per_g: float | None) -> _BandSum:
    if quantity == "acceleration":
        if unit in VELOCITY_UNITS:
            return _BandSum("g", get_unit_factor(unit, "m/s") * get_unit_factor("m/s^2", "g"), -1)
        return _BandSum(unit or "", 1.0, 0)
    if unit in ACCELERATION_UNITS or (unit in VOLTAGE_UNITS and sensitivity_mv_per_g):
        return _BandSum(
            "um/s", get_unit_factor(unit, "m/s^2", sensitivity_mv_per_g) * get_unit_factor("m/s", "um/s"), 1
        )
    if unit in VELOCITY_UNITS:
        return _BandSum("um/s", get_unit_factor(unit, "um/s"), 0)
    return _BandSum("um/s", 1.0, 0, is_measured=False)


class ValueMeter:
    """Measures one capture of float32 samples, which may have any offset. A span with a spoiled sample is left out.

    A span's speed is given at its end, and is `expected_rpm` or lies in `possible_rpm`.
    """

    def __init__(
        self,
        *,
        sample_rate_hz: float,
        span_samples: int,
        unit: str | None,
        reference: ValueReference | None,
        expected_rpm: float | None = None,
        possible_rpm: tuple[float, float] | None = None,
        bands: Sequence[Band] = (),
        sensitivity_mv_per_g: float | None = None,
    ) -> None:
        self._rate_hz, self._unit, self._reference, self._bands = sample_rate_hz, normalize_unit(unit), reference, bands
        self._levels = LevelSums()
        self._sums = {name: _band_sum("velocity", self._unit, sensitivity_mv_per_g) for name in VELOCITY_BANDS_HZ}
        self._sums |= {band.name: _band_sum(band.quantity, self._unit, sensitivity_mv_per_g) for band in bands}
        if len(self._sums) < len(VELOCITY_BANDS_HZ) + len(bands):
            raise UsageError("Two bands have the same name. Give each band its own.")
        self._wide_sums = {name: _band_sum("velocity", self._unit, sensitivity_mv_per_g) for name in VELOCITY_BANDS_HZ}
        self._cells: Cells = np.zeros(0), np.zeros(0)
        self._span_s = self._sum_of_rpm = 0.0
        self._spans_with_rpm = 0
        self._span_samples, self._expected_rpm, self._possible_rpm = span_samples, expected_rpm, possible_rpm
        self._stretch: Stretch | None = None

    def push(self, samples: np.ndarray) -> None:
        self._stretch = self._stretch or Stretch(
            sample_rate_hz=self._rate_hz,
            span_samples=self._span_samples,
            rpm=self._expected_rpm or NOMINAL_RPM,
            kept_tiles=self._tiles_of_any_edge(),
        )
        self._stretch.push(samples)

    def end_span(self, position: int, rpm: float | None) -> None:
        """`position` counts from the start of the stretch, and should lie a little in the past."""
        if self._stretch and (span := self._stretch.span_until(position)):
            self._add(span, rpm)

    def end_segment(self, rpm: float | None) -> None:
        """End a gapless segment, at a gap or at the end. The overlap of its last two spans counts twice in bands."""
        stretch, self._stretch = self._stretch, None
        if stretch and (span := stretch.last_span()):
            self._add(span, rpm)

    def _passbands(self, rpm: float | None, duration_s: float) -> dict[str, Passband]:
        """Of the bands that can be measured."""
        ratio = (rpm or NOMINAL_RPM) / NOMINAL_RPM
        edges_hz = {name: (low_hz * ratio, high_hz * ratio) for name, (low_hz, high_hz) in VELOCITY_BANDS_HZ.items()}
        edges_hz |= {band.name: edges for band in self._bands if (edges := band.edges_hz(rpm, duration_s))}
        sums = self._sums
        return {
            name: Passband(*edges, sums[name].integrations)
            for name, edges in edges_hz.items()
            if sums[name].is_measured
        }

    def _tiles_of_any_edge(self) -> set[int]:
        """Only these parts of the frames' spectra need to be kept until a span ends."""
        cases = [
            self._passbands(rpm, duration_s)
            for rpm in (self._expected_rpm, *(self._possible_rpm or ()))
            for duration_s in (_SHORT_SPAN_S, math.inf)
        ]
        tiles = set(LOW_TILES)
        for name in self._sums:
            for edges_hz in zip(*(case[name][:2] for case in cases if name in case), strict=True):
                tiles.update(tiles_around(min(edges_hz), max(edges_hz), self._rate_hz))
        return tiles

    def _add(self, span: Span, rpm: float | None) -> None:
        self._levels.add(span.levels, span.mean, span.overlap_blocks)
        bands = self._passbands(rpm, span.duration_s)
        spectrum = SpanSpectrum(span, bands.values())
        for name, total in self._sums.items():
            total.add(spectrum, bands.get(name))
        for name, total in self._wide_sums.items():
            band = bands.get(name)
            total.add(
                spectrum,
                band and Passband(band.low_hz / SAME_SPEED_RATIO, band.high_hz * SAME_SPEED_RATIO, band.integrations),
            )
        # The highest and not the mean, or a long capture would thin out a squeal of a few seconds.
        self._cells = highest_cells(self._cells, spectrum.cells()) if self._span_s else spectrum.cells()
        self._span_s = min(self._span_s or math.inf, span.duration_s)
        if rpm:
            self._sum_of_rpm += rpm
            self._spans_with_rpm += 1

    def finish(self) -> Measurement:
        """Of the spans that have ended."""
        values = self._levels.values()
        units = {}
        for name, total in self._sums.items():
            if (rms := total.rms) is not None:
                shown = name if total.top_hz <= USABLE_BAND_FRACTION * self._rate_hz else PARTIAL_PREFIX + name
                values[shown], units[shown] = rms, total.unit
        return Measurement(
            values=values,
            unit=self._unit or "",
            band_units=units,
            rpm=self._sum_of_rpm / self._spans_with_rpm if self._spans_with_rpm else None,
            sample_rate_hz=self._rate_hz,
            span_s=self._span_s,
            cell_powers=self._cells[0],
            cell_hz=self._cells[1],
            wide_velocities_um_s={
                name: rms for name, total in self._wide_sums.items() if name in values and (rms := total.rms)
            },
        ).compare_with_reference(self._reference)
