"""The checks on one window, defined once for the engine and the exported graphs.

Each failed check yields its `Reason`, and the window gets the highest. A NaN fails every check.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import Literal, cast

import numpy as np

from mskacnn.errors import ModelError
from mskacnn.frozen.metadata import ModelMetadata

VerdictWord = Literal["pass", "fail", "retest", "error"]

MIN_GOOD_PROBABILITY = 0.5
MAX_MAGNITUDE = 1e15  # sums of squares stay finite in float32
DROPOUT_SAMPLES = 16
REPEAT_PROBES = (0, 5, 13, 23, 37, 61)  # spread out, because neighbours in a smooth signal match together
LEVEL_BLOCKS = 16
FRAME_SAMPLES = 64
BAND_EDGE_BINS = (0, 2, 4, 7, 11, 15, 20, 26)  # ends below the band limit, at 0.41 of the sample rate
WHITE_BANDS_DB = tuple(10 * math.log10(high - low) for low, high in pairwise(BAND_EDGE_BINS))
COLOUR_FLOOR = 0.1  # dB^2; about the sampling variance for white noise


class Verdict(IntEnum):
    """The outcome for a window, a point or a part. Zero is unused, so a default or unwired value is never a verdict."""

    PASS = 1
    FAIL = 2
    RETEST = 3
    ERROR = 4

    @property
    def word(self) -> VerdictWord:
        return cast(VerdictWord, self.name.lower())


class Reason(IntEnum):
    """The cause of a window's verdict. From `QUIET` up the signal is unusable, whatever the network's output."""

    GOOD = 1
    NO_REFERENCE = 2  # applies to every window of a model that has no measured healthy reference
    IMPULSIVE = 3
    SPECTRUM = 4
    LOUD = 5
    FAULT = 6  # the good class has a probability below MIN_GOOD_PROBABILITY
    QUIET = 7
    CLIPPED = 8  # at least `get_clipping_threshold` raw samples equal the maximum, or as many the minimum
    REPEATED = 9  # the raw samples at REPEAT_PROBES all recur at one later shift
    DROPOUT = 10  # one of the whole blocks of DROPOUT_SAMPLES raw samples is constant
    FLAT = 11  # all raw samples are equal
    NON_FINITE = 12  # a raw sample is NaN, or beyond +-MAX_MAGNITUDE

    @property
    def verdict(self) -> Verdict:
        return {Reason.GOOD: Verdict.PASS, Reason.FAULT: Verdict.FAIL}.get(self, Verdict.RETEST)


def get_clipping_threshold(raw_samples: int) -> int:
    """Return how many of a window's `raw_samples` samples must equal an extreme for it to count as clipped."""
    return max(5, raw_samples // 1000)


def get_reasons_by_measure(channels: int) -> dict[str, tuple[Reason, Reason]]:
    """Return the measures that are compared with the reference, in order, each with its reasons (too low, too high).

    They are 10 log10(value + TINY_POWER) of the front end's channels before the z-score, the signal s and the
    envelope e. Blocks and frames start at the first sample, and a remainder is left out.

    level               variance of s
    quietest            lowest variance among LEVEL_BLOCKS equal blocks of s
    kurtosis            mean(d^4) / mean(d^2)^2, where d is the first difference of the z-scored s
    colour              variance among the bands of s of their dB less WHITE_BANDS_DB, plus COLOUR_FLOOR. It is lowest
                        for white noise, which limits on single bands would let through on many rigs.
    envelope_kurtosis   mean(p^2), where p = e^2 / mean(e^2)
    broadband           mean over the bands, in dB, of their power: see `build_spectrum_matrices`. One more band holds
                        mean(e^2). A fault only adds to it, whereas hum or a loose sensor leaves bands empty.
    band_N              a band's power in dB, less `broadband`
    """
    reasons = {
        "level": (Reason.QUIET, Reason.LOUD),
        "quietest": (Reason.QUIET, Reason.LOUD),
        "broadband": (Reason.QUIET, Reason.LOUD),
        "kurtosis": (Reason.SPECTRUM, Reason.IMPULSIVE),
        "colour": (Reason.SPECTRUM, Reason.SPECTRUM),
    }
    if channels == 2:
        reasons["envelope_kurtosis"] = (Reason.SPECTRUM, Reason.IMPULSIVE)
    bands = len(BAND_EDGE_BINS) - 1 + (channels == 2)
    return reasons | {f"band_{band}": (Reason.SPECTRUM, Reason.SPECTRUM) for band in range(bands)}


def build_frame_taper() -> np.ndarray:
    """Return a Hann window, scaled so that the powers in a frame's bins sum to the signal's power."""
    taper = np.hanning(FRAME_SAMPLES + 2)[1:-1]
    return taper * np.sqrt(2 / FRAME_SAMPLES / np.sum(taper**2))


def build_band_mask() -> np.ndarray:
    """Return a boolean `[bins, bands]`: whether each bin lies in each band."""
    bins = np.arange(BAND_EDGE_BINS[-1])
    return np.stack([(bins >= low) & (bins < high) for low, high in pairwise(BAND_EDGE_BINS)], axis=1)


def build_spectrum_matrices() -> tuple[np.ndarray, np.ndarray]:
    """Return `(transform, to_bands)`: band powers are `mean((frames @ transform) ** 2, over frames) @ to_bands`."""
    in_band = build_band_mask()
    phase = 2 * np.pi * np.outer(np.arange(FRAME_SAMPLES), np.arange(len(in_band))) / FRAME_SAMPLES
    transform = np.hstack([np.cos(phase), np.sin(phase)]) * build_frame_taper()[:, None]
    return transform.astype(np.float32), np.vstack([in_band, in_band]).astype(np.float32)


@dataclass(frozen=True)
class WindowLimits:
    """A model's window reference as the arrays that the engine and the graphs compare each window with."""

    default_reason: Reason  # of a window that passes every check
    good_index: int | None
    # One float32 entry for each measure, or none at all without a reference.
    low_db: np.ndarray
    high_db: np.ndarray
    low_reasons: np.ndarray
    high_reasons: np.ndarray

    @staticmethod
    def from_metadata(metadata: ModelMetadata, channels: int) -> WindowLimits:
        rows = []
        if metadata.reference is not None:
            reasons = get_reasons_by_measure(channels)
            if set(metadata.reference.limits_db) != set(reasons):
                raise ModelError(f"The model's limits_db must have exactly {', '.join(reasons)}. Rebuild the model.")
            rows = [(*metadata.reference.limits_db[name], *reasons[name]) for name in reasons]
        can_pass = metadata.has_measured_reference and metadata.good_class is not None
        columns = np.array(rows, np.float32).reshape(-1, 4).T
        return WindowLimits(Reason.GOOD if can_pass else Reason.NO_REFERENCE, metadata.good_index, *columns)

    def find_reason(self, measures_db: np.ndarray, probabilities: Sequence[float]) -> int:
        """Return the code that the engine would give a window with valid raw samples, under these limits."""
        is_good = self.good_index is None or probabilities[self.good_index] >= MIN_GOOD_PROBABILITY
        too_low, too_high = ~(measures_db >= self.low_db), ~(measures_db <= self.high_db)
        default = self.default_reason if is_good else Reason.FAULT
        return int(max([default, *self.low_reasons[too_low], *self.high_reasons[too_high]]))
