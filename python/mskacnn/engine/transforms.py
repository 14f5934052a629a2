"""Constant matrices that reduce the multiplications in convolutions and in the DFT.

Winograd's minimal filtering (Lavin and Gray, 2016) computes four outputs of a short filter as
`to_outputs @ ((from_taps @ taps) * (from_inputs @ inputs))`. Three taps take 6 multiplications instead of 12, and four
take 7 instead of 16. The input transform is amortized over all filters, and the output transform over all channels.

The folded DFT gives the band powers of `checks.build_spectrum_matrices` with a quarter of the multiplications. Power
does not depend on the phase origin. With the origin at the frame's centre, each cosine and sine is equal up to sign in
all four quarters, if the second and fourth are reversed. So a tapered frame is folded into four signed sums of its
quarters, and each sum is multiplied by a quarter of the basis functions.
"""

from typing import NamedTuple

import numpy as np

from mskacnn.frozen.checks import FRAME_SAMPLES, build_band_mask

GROUP_OUTPUTS = 4
QUARTER_FRAME = FRAME_SAMPLES // 4
# The signs of the four quarters in: the cosines of even bins and of odd bins, the sines of even bins and of odd bins.
FOLD_SIGNS = np.array([[1, 1, 1, 1], [1, -1, -1, 1], [1, -1, 1, -1], [1, 1, -1, -1]])


class WinogradMatrices(NamedTuple):
    from_inputs: np.ndarray  # [points, points]
    from_taps: np.ndarray  # [points, taps]
    to_outputs: np.ndarray  # [GROUP_OUTPUTS, points]


def _build_winograd(*points: float) -> WinogradMatrices:
    """Return the transposed Toom-Cook matrices, which evaluate at `points` and at infinity, and interpolate."""

    def build_vandermonde(column_count: int) -> np.ndarray:
        return np.vstack([np.vander(points, column_count, increasing=True), np.eye(column_count)[-1]])

    count = len(points) + 1
    interpolation = np.linalg.inv(build_vandermonde(count)).T.round(12)
    # Scaled so that each row ends in 1, which makes its factors exact in float32.
    scales = np.array([[row[row != 0][-1]] for row in interpolation])
    from_taps = build_vandermonde(count + 1 - GROUP_OUTPUTS) * scales
    return WinogradMatrices((interpolation / scales).round(9), from_taps, build_vandermonde(GROUP_OUTPUTS).T)


# By tap count. With these points, rounding errors are 2 and 4 times those of a direct sum.
WINOGRAD = {3: _build_winograd(0, 0.625, -0.625, 1.5, -1.5), 4: _build_winograd(0, 1, -1, 2, -2, 0.5)}


def build_folded_dft() -> tuple[np.ndarray, np.ndarray]:
    """Return, per row of `FOLD_SIGNS`, the DFT basis `[QUARTER_FRAME, bins]` and the band mask `[bins, bands]`."""
    band_mask = build_band_mask()
    time = np.arange(QUARTER_FRAME) - (FRAME_SAMPLES - 1) / 2
    phase = 2 * np.pi * np.outer(time, np.arange(len(band_mask))) / FRAME_SAMPLES
    bases = [sinusoid(phase[:, first_bin::2]) for sinusoid in (np.cos, np.sin) for first_bin in (0, 1)]
    return np.stack(bases), np.stack([band_mask[0::2], band_mask[1::2]] * 2)
