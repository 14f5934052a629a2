"""Export of a trained model to a model directory with a TensorFlow graph and an ONNX graph."""

from mskacnn.export.exporter import freeze

__all__ = ["freeze"]
