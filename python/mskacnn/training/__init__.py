"""Networks, recipes and AdaBN. TensorFlow is imported only when one of them runs."""

from mskacnn.training.examples import Example, load_examples
from mskacnn.training.inference import adapt_batch_norm, build_predictor, compute_layer_outputs, predict_with_keras
from mskacnn.training.options import RECIPES, Physics, Recipe, TrainingOptions
from mskacnn.training.trainer import train_network

__all__ = [
    "RECIPES",
    "Example",
    "Physics",
    "Recipe",
    "TrainingOptions",
    "adapt_batch_norm",
    "build_predictor",
    "compute_layer_outputs",
    "load_examples",
    "predict_with_keras",
    "train_network",
]
