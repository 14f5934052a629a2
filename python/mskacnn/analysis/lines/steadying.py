"""A span's spectra at even angles of the shaft."""

import numpy as np

from mskacnn.analysis.lines.envelopes import WITH_TONES, WITHOUT_TONES, centred, slow_signals, transformed
from mskacnn.analysis.lines.mains import is_buzz, is_hum, without_lines
from mskacnn.analysis.lines.spectra import Peaks, Spectra, find_peaks, ratio_spectra
from mskacnn.analysis.lines.tracking import even_angle_times, follow_speed, resample_to_angle

_SLIGHT_DRIFT = 0.004
_MIN_PEAK_RATIO = 10.0
_MOST_PEAKS = 48


class SteadySpan:
    """Follows the speed's `course` if one is given, and else finds it. `turns` need only be rough."""

    def __init__(
        self, span: np.ndarray, duration_s: float, *, top_cycles: int, turns: float, course: np.ndarray | None
    ) -> None:
        self._span, self._top_cycles = transformed(span), top_cycles
        signals = slow_signals(self._span, top_cycles, WITHOUT_TONES)
        spectra = ratio_spectra(signals, join_bands=True)
        self.envelope_peaks = _envelope_peaks(spectra)
        self._buzz = self.envelope_peaks.cycles[is_buzz(self.envelope_peaks, duration_s)]
        if course is None or np.ptp(course) == 0:
            course = follow_speed(self._guides(signals, spectra), turns, duration_s)
        self._course = course
        self.drift = 0.0 if course is None else float(np.ptp(course) / course.mean())
        if course is not None:
            if self.drift > _SLIGHT_DRIFT:  # smeared tones slip through the whitening, so it is done anew
                self._span = transformed(resample_to_angle(centred(span), course))
                signals = slow_signals(self._span, top_cycles, WITHOUT_TONES)
            spectra = self._spectra(signals)
            self.envelope_peaks = _envelope_peaks(spectra)
        self.buzz_cycles = self._buzz if course is None else self._buzz[:0]  # the mains' lines that remain
        self.envelopes = Spectra(spectra.ratios[1:], spectra.bins_per_cycle)
        self.plain_peaks = find_peaks(spectra.ratios[0], spectra.bins_per_cycle, _MIN_PEAK_RATIO, _MOST_PEAKS // 2)
        is_buzzing = (self.envelope_peaks.cycles[:, None] == self.buzz_cycles).any(axis=1)
        self.is_mains = np.concatenate([is_hum(self.plain_peaks, duration_s), is_buzzing])

    def tonal_envelopes(self) -> Spectra:
        """With the signal's tones left in."""
        ratios, bins_per_cycle = self._spectra(slow_signals(self._span, self._top_cycles, WITH_TONES))
        return Spectra(ratios[1:], bins_per_cycle)

    def _guides(self, signals: np.ndarray, spectra: Spectra) -> np.ndarray:
        """Three signals are enough to follow the speed: the plain one, the liveliest band and all bands."""
        liveliest = 1 + spectra.ratios[1 : len(signals)].clip(5, 25).sum(axis=1).argmax()
        guides = np.stack([signals[0], signals[liveliest], signals[1:].sum(axis=0)])
        if len(self._buzz):
            guides[1:] = without_lines(guides[1:], self._buzz, np.arange(signals.shape[1]) / signals.shape[1])
        return guides

    def _spectra(self, signals: np.ndarray) -> Spectra:
        if self._course is not None:
            if self.drift <= _SLIGHT_DRIFT:
                signals = resample_to_angle(signals, self._course, oversampling=1)
            if len(self._buzz):  # at even angles the mains' lines would smear over their neighbours
                signals[1:] = without_lines(signals[1:], self._buzz, even_angle_times(self._course, signals.shape[1]))
        return ratio_spectra(signals, join_bands=True)


def _envelope_peaks(spectra: Spectra) -> Peaks:
    return find_peaks(spectra.ratios[1:].max(axis=0), spectra.bins_per_cycle, _MIN_PEAK_RATIO, _MOST_PEAKS)
