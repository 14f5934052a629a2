"""The workflows that make and measure models: `commission`, `train`, `relearn`, `adapt` and `evaluate`."""

from mskacnn.workflows.building.train import build_model

__all__ = ["build_model"]
