"""The window reference: limits on each window's level and spectrum, learned from the spread between good parts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mskacnn.engine import Model
from mskacnn.frozen import ModelMetadata, WindowReference
from mskacnn.frozen.checks import LEVEL_BLOCKS, get_reasons_by_measure
from mskacnn.signals import cut_windows

# The minimum margins below and above good parts, in dB. They are wider below, because damage adds vibration.
_MIN_MARGINS_DB = {"level": (10.0, 6.0), "band": (6.0, 5.0), "colour": (8.0, 8.0), "kurtosis": (5.0, 4.5)}
# However good parts scatter, a mix-up of g and m/s^2 (19.8 dB) must stay outside.
_MAX_MARGIN_DB = 12.0
_STANDARD_DEVIATIONS = 4.0
_MARGIN_PAST_EXTREMES_DB = 1.0
_OUTLIER_MARGIN_FACTOR = 1.5
_STEADY_BLOCK_S = 0.02  # a shorter block gets 10 dB more margin for each halving, up to 20 dB
_MIN_DURATION_FRACTION = 0.8
_MAX_MEASURED_WINDOWS = 256
_IMPULSIVE_DB = 6.0  # a kurtosis of 4, where noise has 3


@dataclass(frozen=True)
class WindowMeasures:
    """The measures of the windows of one recording of a good part."""

    measures_db: dict[str, np.ndarray]  # one value per window
    rms: float
    duration_s: float

    @property
    def is_impulsive(self) -> bool:
        kurtosis_db = (np.median(values) for name, values in self.measures_db.items() if name.endswith("kurtosis"))
        return bool(max(kurtosis_db) >= _IMPULSIVE_DB)

    @staticmethod
    def from_samples(model: Model, samples: np.ndarray, *, duration_s: float) -> WindowMeasures:
        """Measure `samples`, which are at the model's rate and may be an excerpt of a recording of `duration_s`."""
        windows = cut_windows(samples, window_samples=model.window_samples)
        windows = np.ascontiguousarray(windows[:: -(-len(windows) // _MAX_MEASURED_WINDOWS)])
        names = get_reasons_by_measure(model.network.front_end.channels)
        measures_db = dict(zip(names, model.measure(windows).T, strict=True))
        return WindowMeasures(measures_db, float(np.median(windows.std(axis=1))), duration_s)


def _get_min_margins_db(measure: str) -> tuple[float, float]:
    return _MIN_MARGINS_DB[next((kind for kind in _MIN_MARGINS_DB if kind in measure.split("_")), "level")]


def _compute_upper_limit_db(values_db: np.ndarray, min_margin_db: float, part_count: int) -> float:
    spread_db = values_db.std(ddof=1) if len(values_db) > 1 else 0.0
    margin_db = min(max(_STANDARD_DEVIATIONS * spread_db, min_margin_db * (1 + 1 / part_count**2)), _MAX_MARGIN_DB)
    return round(float(max(values_db.mean() + margin_db, values_db.max() + _MARGIN_PAST_EXTREMES_DB)), 2)


def fit_window_reference(
    parts: Sequence[WindowMeasures], metadata: ModelMetadata, *, part_count: int, simulated: bool
) -> WindowReference:
    """Fit the limits to the 10th and 90th percentiles of each recording's windows, so that long ones weigh no more.

    `parts` are recordings of `part_count` distinct parts, measured by the model of `metadata`.
    """
    limits_db = {}
    for measure in parts[0].measures_db:
        lows_db, highs_db = np.array([np.percentile(part.measures_db[measure], [10, 90]) for part in parts]).T
        below_db, above_db = _get_min_margins_db(measure)
        low_db = -_compute_upper_limit_db(-lows_db, below_db, part_count)
        if measure == "quietest":  # one such block stops a part, and a short one can be quiet in a normal signal
            block_s = metadata.window_samples / LEVEL_BLOCKS / metadata.sample_rate_hz
            low_db = round(low_db - 10 * float(np.clip(np.log2(_STEADY_BLOCK_S / block_s), 0, 2)), 2)
        limits_db[measure] = (low_db, _compute_upper_limit_db(highs_db, above_db, part_count))
    return WindowReference(
        simulated=simulated,
        part_count=len(parts),
        min_duration_s=round(_MIN_DURATION_FRACTION * min(part.duration_s for part in parts), 3),
        limits_db=limits_db,
        typical_rms=float(np.median([part.rms for part in parts])),
    )


def find_unsteady_parts(parts: Sequence[WindowMeasures]) -> dict[int, str]:
    """Return the cause by index for each recording whose level is unsteady, or that is much shorter than the rest."""
    outliers = {}
    typical_s = np.median([part.duration_s for part in parts])
    for index, part in enumerate(parts):
        low_db, high_db = np.percentile(part.measures_db["level"], [10, 90])
        if high_db - low_db > _MIN_MARGINS_DB["level"][0]:
            outliers[index] = (
                f"its level moves by {high_db - low_db:.0f} dB; trim a run-up or coast-down with --start-s and --stop-s"
            )
        elif part.duration_s < 0.4 * typical_s:
            outliers[index] = f"it lasts {part.duration_s:.3g} s, and the others about {typical_s:.3g} s"
    return outliers


def find_outliers(parts: Sequence[WindowMeasures]) -> dict[int, str]:
    """Return the cause by index for each part that lies so far from the median that it would distort the limits."""
    outliers: dict[int, str] = {}
    for measure in parts[0].measures_db:
        values_db = np.array([np.median(part.measures_db[measure]) for part in parts])
        deviations_db = values_db - np.median(values_db)
        # Fewer than five parts give no estimate of the spread if one of them is an outlier.
        spread_db = 1.4826 * np.median(np.abs(deviations_db)) if len(parts) >= 5 else 0.0
        # Among many parts, one just past the limits shows that they are too narrow. Excluding it causes false rejects.
        factor = _OUTLIER_MARGIN_FACTOR if len(parts) >= 5 else 1.0
        below_db, above_db = (
            min(max(5 * spread_db, factor * margin_db), _MAX_MARGIN_DB) for margin_db in _get_min_margins_db(measure)
        )
        for index in np.flatnonzero((deviations_db < -below_db) | (deviations_db > above_db)).tolist():
            outliers.setdefault(index, f"its {measure} is {deviations_db[index]:+.1f} dB from the typical part's")
    return outliers
