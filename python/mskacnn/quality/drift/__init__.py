"""Control charts of a journal's values, their alarms, and capability against set limits."""

from mskacnn.quality.drift.charts import find_drift
from mskacnn.quality.drift.history import accept_level

__all__ = ["accept_level", "find_drift"]
