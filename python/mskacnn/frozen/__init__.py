"""The model directory, its metadata, and the folded layer list."""

from mskacnn.frozen.checks import Reason, Verdict
from mskacnn.frozen.directory import check_replaceable, list_shipped_models, read_trained_model, write_model_directory
from mskacnn.frozen.layers import FoldedNetwork, FrontEnd
from mskacnn.frozen.metadata import CountingRule, GraphSignature, ModelMetadata, WindowReference
from mskacnn.frozen.trained import TrainedModel

__all__ = [
    "CountingRule",
    "FoldedNetwork",
    "FrontEnd",
    "GraphSignature",
    "ModelMetadata",
    "Reason",
    "TrainedModel",
    "Verdict",
    "WindowReference",
    "check_replaceable",
    "list_shipped_models",
    "read_trained_model",
    "write_model_directory",
]
