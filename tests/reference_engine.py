"""A reference implementation of the folded layers and the window checks, in float64 NumPy."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mskacnn.frozen import checks
from mskacnn.frozen.checks import Reason
from mskacnn.frozen.layers import TINY_POWER, compute_same_padding


@np.errstate(all="ignore")
def is_clipped(samples, extreme):
    rises, span = np.diff(samples), np.ptp(samples)
    step = rises[rises > 0].min(initial=span)
    threshold = checks.get_clipping_threshold(len(samples)) + np.floor(checks.CLIPPING_STEP_WEIGHT * step / span)
    equal_count, near_count = (np.sum(abs(samples - extreme) <= n * step) for n in (0, checks.CLIPPING_NEAR_STEPS))
    return equal_count >= threshold and checks.CLIPPING_NEAR_RATIO * equal_count > near_count


def check_raw(samples):
    count = len(samples)
    blocks = samples[: count - count % checks.DROPOUT_SAMPLES].reshape(-1, checks.DROPOUT_SAMPLES)
    shifts = max(count - checks.REPEAT_PROBES[-1] - 1, 0)
    is_triggered = {
        Reason.GOOD: True,
        Reason.CLIPPED: is_clipped(samples, samples.max()) or is_clipped(samples, samples.min()),
        Reason.REPEATED: shifts
        and np.all(
            [samples[probe + 1 : probe + 1 + shifts] == samples[probe] for probe in checks.REPEAT_PROBES], axis=0
        ).any(),
        Reason.DROPOUT: np.any(blocks.max(axis=1) == blocks.min(axis=1)),
        Reason.FLAT: samples.max() == samples.min(),
        Reason.NON_FINITE: not np.all(np.abs(samples) <= np.float32(checks.MAX_MAGNITUDE)),
    }
    return int(max(reason for reason in is_triggered if is_triggered[reason]))


def _apply_fir(signal, taps):
    return signal if taps is None else np.convolve(np.pad(signal, len(taps) // 2), taps, "valid")


def _standardize(channel):
    return (channel - channel.mean()) / np.sqrt(channel.var() + TINY_POWER)


def _to_decibels(power):
    return 10 * np.log10(np.asarray(power) + TINY_POWER)


class ReferenceEngine:
    def __init__(self, model):
        self.network, self.limits = model.network, model.limits

    def predict(self, windows):
        return self._map_windows(self._predict_window, windows, len(self.network.dense_layers[-1].bias))

    def measure(self, windows):
        return self._map_windows(
            self._measure_window, windows, len(checks.get_reasons_by_measure(self.network.front_end.channels))
        )

    def assess(self, windows):
        return self._map_windows(self._assess_window, windows, 2 + len(self.network.dense_layers[-1].bias))

    def _map_windows(self, function, windows, columns):
        with np.errstate(all="ignore"):
            return np.array([function(window) for window in windows], np.float32).reshape(-1, columns)

    def _apply_front_end(self, window):
        front_end = self.network.front_end
        signal = window.astype(np.float64) - window.mean(dtype=np.float64)
        used = len(signal) - len(signal) % front_end.decimation
        channels = [_apply_fir(signal, front_end.low_pass)[: used : front_end.decimation]]
        if front_end.envelope_band_pass is not None:
            band_passed = _apply_fir(signal, front_end.envelope_band_pass)[:used]
            channels.append(np.sqrt(np.mean(band_passed.reshape(-1, front_end.decimation) ** 2, axis=1)))
        return channels

    def _predict_window(self, window):
        values = np.column_stack([_standardize(channel) for channel in self._apply_front_end(window)])
        for layer in self.network.convolutions:
            branches = []
            for kernel in layer.kernels:
                padded = np.pad(values, (compute_same_padding(len(values), len(kernel), layer.stride), (0, 0)))
                patches = sliding_window_view(padded, len(kernel), axis=0)[:: layer.stride]
                branches.append(np.tensordot(patches, kernel, ([2, 1], [0, 1])))
            values = np.maximum(np.hstack(branches) + layer.bias, 0)
            values = np.maximum(values[:-1:2], values[1::2])
        for layer in self.network.dense_layers:
            logits = values.ravel() @ layer.weights + layer.bias
            values = np.maximum(logits, 0)
        odds = np.exp(logits - logits.max())
        return odds / odds.sum()

    def _measure_window(self, window):
        signal, *envelope = self._apply_front_end(window)
        blocks = signal[: len(signal) - len(signal) % checks.LEVEL_BLOCKS].reshape(checks.LEVEL_BLOCKS, -1)
        frames = signal[: len(signal) - len(signal) % checks.FRAME_SAMPLES].reshape(-1, checks.FRAME_SAMPLES)
        transform, to_bands = checks.build_spectrum_matrices()
        bands_db = _to_decibels(
            [*np.mean((frames @ transform) ** 2, axis=0) @ to_bands, *(np.mean(e**2) for e in envelope)]
        )
        powers = [np.diff(_standardize(signal)) ** 2, *(e**2 for e in envelope)]
        kurtoses = [np.mean((power / (power.mean() + TINY_POWER)) ** 2) for power in powers]
        levels_db = _to_decibels([signal.var(), blocks.var(axis=1).min()])
        colour = np.var(bands_db[:7] - 10 * np.log10(np.diff(checks.BAND_EDGE_BINS))) + checks.COLOUR_FLOOR
        shapes_db = _to_decibels(np.insert(kurtoses, 1, colour))
        return np.hstack([levels_db, bands_db.mean(), shapes_db, bands_db - bands_db.mean()])

    def _assess_window(self, window):
        limits, probabilities = self.limits, self._predict_window(window)
        reasons = [limits.default_reason, check_raw(window)]
        if limits.good_index is not None and not probabilities[limits.good_index] >= checks.MIN_GOOD_PROBABILITY:
            reasons.append(Reason.FAULT)
        if len(limits.low_db):
            measures = self._measure_window(window)
            reasons += [*limits.low_reasons[~(measures >= limits.low_db)]]
            reasons += [*limits.high_reasons[~(measures <= limits.high_db)]]
        return [max(reasons), window.std(dtype=np.float64), *probabilities]
