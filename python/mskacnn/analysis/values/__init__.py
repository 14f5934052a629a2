"""The values of a whole capture that come from its samples and its spectrum."""

from mskacnn.analysis.values.bands import Band
from mskacnn.analysis.values.measurement import Measurement
from mskacnn.analysis.values.meter import ValueMeter

__all__ = ["Band", "Measurement", "ValueMeter"]
