"""The power spectrum of one span: coarse, but as fine as the span allows at low frequencies and at the bands' edges."""

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

from mskacnn.analysis.values.bins import Bins
from mskacnn.analysis.values.frames import LOW_TILES, TILE_BINS, tiles_around, zone_gains, zones_of
from mskacnn.analysis.values.span import Span

_LEAK_CYCLES_PER_FADE = 3  # how far in frequency the span's fades let a tone leak
_MIN_CYCLES = 3  # below a band, and within it
_BLUR_BINS = 2  # of the coarse spectrum
# Of a band's power. With less around an edge, the coarse spectrum is right within 1% of the band's RMS level.
_NEGLIGIBLE_SHARE = 0.04

Cells = tuple[np.ndarray, np.ndarray]  # the mean square in each cell of the grid, and the frequency at which it gathers


class Passband(NamedTuple):
    low_hz: float
    high_hz: float
    integrations: int


class SpanSpectrum:
    def __init__(self, span: Span, sharp_bands: Iterable[Passband]) -> None:
        """Other bands can be measured too, but their edges may be blurred by a few coarse bins."""
        self._span, self.duration_s = span, span.duration_s
        self._nyquist_hz = span.sample_rate_hz / 2
        self._bin_hz = self._nyquist_hz / (len(span.powers) - 1)
        self._zones = {zone: span.zone_bins(zone) for zone in self._needed_zones(sharp_bands)}
        rest = span.powers.copy()
        for zone in self._zones:
            rest[zone.start * TILE_BINS : zone.stop * TILE_BINS] *= 1 - np.square(zone_gains(zone))
        self._coarse = Bins(rest, 0, self._nyquist_hz)

    def band_power(self, band: Passband) -> float | None:
        """The mean square up to the Nyquist rate at most, or None where the span cannot resolve the band."""
        low_hz, high_hz, integrations = band
        if min(low_hz, min(high_hz, self._nyquist_hz) - low_hz) * self.duration_s < _MIN_CYCLES:
            return None
        span, coarse = self._span, self._coarse.power(*band)
        fine = {zone: bins.power(*band) for zone, bins in self._zones.items()}
        power = coarse + sum(fine.values())
        if not 0 < 4 * span.fade_samples < span.zone_samples:  # longer fades are nearly a Hann window already
            return power
        leak_hz = _LEAK_CYCLES_PER_FADE * span.sample_rate_hz / span.fade_samples
        below, above = (max(low_hz - leak_hz, 0.5 / self.duration_s), low_hz), (high_hz, high_hz + leak_hz)
        for zone, bins in self._zones.items():
            if bins.power(*below, integrations) + bins.power(*above, integrations) > power:  # it would leak in
                fine[zone] = span.zone_bins(zone, with_hann=True).power(*band)
        return coarse + sum(fine.values())

    def cells(self) -> Cells:
        pieces = [bins.cells(self._nyquist_hz) for bins in (self._coarse, *self._zones.values())]
        return reduce(np.add, (powers for powers, _ in pieces)), reduce(highest_cells, pieces)[1]

    def _needed_zones(self, bands: Iterable[Passband]) -> list[range]:
        span, tiles, blur_hz = self._span, set(LOW_TILES), _BLUR_BINS * self._bin_hz
        coarse = Bins(span.powers, 0, self._nyquist_hz)
        for low_hz, high_hz, integrations in bands:
            negligible = _NEGLIGIBLE_SHARE * coarse.power(low_hz + blur_hz, high_hz - blur_hz, integrations)
            for edge_hz in (low_hz, high_hz):
                if coarse.power(edge_hz - blur_hz, edge_hz + blur_hz, integrations) > negligible:
                    tiles.update(tiles_around(edge_hz, edge_hz, span.sample_rate_hz))
        return zones_of(tiles.intersection(span.kept_tiles.tolist()))


def highest_cells(one: Cells, other: Cells) -> Cells:
    return np.maximum(one[0], other[0]), np.where(other[0] > one[0], other[1], one[1])
