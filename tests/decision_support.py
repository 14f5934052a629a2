"""Learns limits from, and decides on, measurements and fault evidence that a test supplies without a `Scorer`."""

import msgspec
import numpy as np
from msgspec.structs import replace

from mskacnn.analysis.lines import Lines
from mskacnn.analysis.values import Measurement
from mskacnn.decision.learner import GoodPart, GoodRecording, learn_limits
from mskacnn.decision.window_limits import WindowMeasures
from mskacnn.frozen import ModelMetadata, Reason, WindowReference
from mskacnn.frozen.migration import convert_values
from mskacnn.frozen.references import ValueReference
from mskacnn.scoring.capture import CaptureAnalysis
from mskacnn.scoring.point_values import decide_point
from mskacnn.scoring.results import WindowResult
from mskacnn.scoring.setup import Conditions
from mskacnn.scoring.windows import WindowStatistics

LIMITS_ONLY_METADATA = ModelMetadata(
    architecture="limits",
    classes=("normal",),
    good_class="normal",
    sample_rate_hz=12_000.0,
    window_samples=2048,
    band_hz=5000.0,
    reference=WindowReference(simulated=False, part_count=1, min_duration_s=0.0, limits_db={}, typical_rms=1.0),
)
_WINDOW_MEASURES = WindowMeasures({"level": np.zeros(1)}, rms=1.0, duration_s=1.0)


def make_measurement(values, band_units=None):
    """Return a `Measurement` in g that has `values` and no spectrum."""
    return Measurement(
        values=values,
        unit="g",
        band_units=band_units or {},
        rpm=None,
        sample_rate_hz=12_000.0,
        span_s=1e-4,  # too short to resolve any cell
        cell_powers=np.zeros(1),
        cell_hz=np.zeros(1),
        wide_velocities_um_s={},
    )


def make_good_part(serial, measurement=None, lines=None, network=None):
    measurement = measurement or make_measurement({"rms": 1.0})
    return GoodPart(str(serial), {"": GoodRecording(_WINDOW_MEASURES, lines or Lines(), measurement, network)})


def learn_value_reference(measurements, metadata=LIMITS_ONLY_METADATA):
    """Return the `ValueReference` of `measurements`, each of a distinct part."""
    parts = [make_good_part(serial, measurement) for serial, measurement in enumerate(measurements)]
    return learn_limits({"": metadata}, parts, simulated=False)[""].value_reference


def derive_value_reference(typical_rms):
    """Return the `ValueReference` that a model of format 1 gets when it is loaded."""
    return msgspec.convert(convert_values(None, {"typical_rms": typical_rms}), ValueReference)


def make_window(reason, probabilities=(1.0,)):
    return WindowResult(0, 1, reason.verdict, reason, 1.0, tuple(probabilities))


def decide_capture(metadata, *, measurement=None, lines=None, windows=None, limits=None):
    """Return the `PointResult` of a capture. By default it has an RMS of 1 g, no lines and one good window."""
    conditions = Conditions(
        metadata=metadata,
        sample_rate_hz=metadata.sample_rate_hz,
        unit=None,
        sensitivity_mv_per_g=None,
        rpm=None,
        rpm_range=None,
        simulated=False,
        limits=limits or {},
        bands=(),
        has_model=True,
    )
    statistics = WindowStatistics(metadata)
    statistics.add([make_window(Reason.GOOD)] if windows is None else windows)
    capture = CaptureAnalysis(lines or Lines(), measurement or make_measurement({"rms": 1.0}))
    return decide_point(conditions, statistics, capture, None)


def decide_values(measurement, reference, limits=None):
    """Return the `PointResult` of `measurement` under the learned `reference` and the set `limits`."""
    metadata = replace(LIMITS_ONLY_METADATA, value_reference=reference)
    return decide_capture(metadata, measurement=measurement, limits=limits)
