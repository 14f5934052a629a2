"""The values of one capture, and how its spectrum compares with that of good parts at any speed."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from mskacnn.analysis.lines import SPEED_TOLERANCE
from mskacnn.analysis.values import grid
from mskacnn.frozen.references import ReferenceShape, ReferenceSpectrum, SpeedGroup, ValueReference

FLAT_SHARE = 0.4  # of a sample rate; above it an anti-alias filter may have taken something away
SAME_RATE = 1.01
SAME_SPEED_RATIO = 1 + SPEED_TOLERANCE  # a shaft may be this far from its stated speed
_MIN_CYCLES = 5
_MIN_SHAPE_SPAN_FRACTION = 0.7
_LEAK_BINS = 3  # how far a tone spreads in the spectrum of one span


@dataclass(frozen=True, kw_only=True, eq=False)
class Measurement:
    values: dict[str, float]
    unit: str  # of the signal; empty if it is not known
    band_units: dict[str, str]  # by the band's name
    rpm: float | None
    sample_rate_hz: float
    # The rest is some kB, for learning limits and for `compare_with_reference`.
    span_s: float
    cell_powers: np.ndarray = field(repr=False)  # each from the span in which it is highest
    cell_hz: np.ndarray = field(repr=False)
    wide_velocities_um_s: dict[str, float] = field(repr=False)  # with all that a slightly other speed would take in

    @property
    def first_cell(self) -> int:
        """Lower cells hold too few cycles, and a sensor's drift."""
        return int(grid.cell_at(_MIN_CYCLES / self.span_s)) + grid.TONE_CELLS if self.span_s else 0

    def compare_with_reference(self, reference: ValueReference | None) -> Measurement:
        """Return a copy with the values that compare its spectrum with the good parts of `reference`."""
        if reference is None:
            return self
        values, group = dict(self.values), reference.find_nearest_group(self.rpm)
        if (good := group.spectrum) and self.cell_powers[(first := max(self.first_cell, good.first_cell)) :].any():
            for stem, good_db, cells in (
                ("tone", good.tone_db, grid.TONE_CELLS),
                ("band", good.band_db, grid.BAND_CELLS),
            ):
                expected_db = self._expected_db(good, good_db, speed_ratio(group, self.rpm))
                values[f"{stem}_over_good_db"], values[f"{stem}_over_good_hz"] = self._most_over(
                    expected_db, first, cells
                )
        if (shape := group.shape) and is_same_speed(self.rpm, group.rpm):
            values |= self._measure_distance(shape)
        return replace(self, values=values)

    def _measure_distance(self, shape: ReferenceShape) -> dict[str, float]:
        """Return the Mahalanobis distance from `shape` per band, and the centre of the band that contributes most."""
        band_count = len(shape.mean_db)
        if len(self.cell_powers) < shape.first_cell + band_count * grid.SHAPE_CELLS:
            return {}
        if self.span_s < _MIN_SHAPE_SPAN_FRACTION * shape.span_s:  # in so short a signal, the bands scatter more
            return {}
        deviations_db = grid.compute_shape_db(self.cell_powers, shape.first_cell, band_count) - shape.mean_db
        contributions = deviations_db * (shape.precision_matrix @ deviations_db)
        centre_cell = shape.first_cell + (contributions.argmax() + 0.5) * grid.SHAPE_CELLS
        distance = math.sqrt(max(contributions.mean(), 0.0))
        return {"spectral_distance": distance, "spectral_distance_hz": float(grid.lower_edge_hz(centre_cell))}

    def _expected_db(self, good: ReferenceSpectrum, good_db: tuple[float, ...], ratio: float) -> np.ndarray:
        """What good parts would show in each cell, at this speed and sample rate."""
        end = good.first_cell + len(good_db)
        levels_db = np.array(good_db[:1] * good.first_cell + good_db + good_db[-1:] * (len(self.cell_powers) - end))
        if self.sample_rate_hz > SAME_RATE * good.sample_rate_hz:
            levels_db[end + grid.BAND_CELLS // 2 :] = good.beyond_db
            filtered_db = levels_db[grid.cell_at(FLAT_SHARE * good.sample_rate_hz) :]
            np.maximum(filtered_db, good.beyond_db, out=filtered_db)
        # Some tones follow the shaft and some stay, so allow for both.
        levels_db = grid.highest_nearby(levels_db, min(1 / ratio, 1), max(1 / ratio, 1), _LEAK_BINS / self.span_s)
        return levels_db[: len(self.cell_powers)] + 20 * math.log10(speed_gain(ratio))

    def _most_over(self, expected_db: np.ndarray, first: int, cells: int) -> tuple[float, float]:
        """`(dB, Hz)` of the run of `cells` that stands highest over what is expected."""
        over_db = grid.decibels(grid.summed(self.cell_powers, cells)) - expected_db
        cell = first + int(over_db[first:].argmax())
        run = slice(max(cell - cells // 2, 0), cell + cells // 2)
        return float(over_db[cell]), float(self.cell_hz[run][self.cell_powers[run].argmax()])


def speed_ratio(group: SpeedGroup, rpm: float | None) -> float:
    return rpm / group.rpm if rpm and group.rpm else 1.0


def speed_gain(ratio: float) -> float:
    """Vibration grows with up to the square of the speed, as unbalance does. It need not fall at a lower speed."""
    return max(ratio, 1.0) ** 2


def is_same_speed(rpm: float | None, other_rpm: float | None) -> bool:
    """Return whether two speeds differ by no more than the tolerance. An unknown one equals any."""
    return not (rpm and other_rpm) or 1 / SAME_SPEED_RATIO <= rpm / other_rpm <= SAME_SPEED_RATIO
