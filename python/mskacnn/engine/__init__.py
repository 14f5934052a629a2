"""Inference in machine code: `workspace` lays out a model's folded layers and checks, and `kernels` runs them."""

from mskacnn.engine.model import Engine, Model, check_raw, load_model

__all__ = ["Engine", "Model", "check_raw", "load_model"]
