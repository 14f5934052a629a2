"""The backend that runs `model.pb` itself, in the installed TensorFlow."""

import os
from collections.abc import Callable
from types import ModuleType

import numpy as np

from mskacnn.errors import require_extra
from mskacnn.frozen.metadata import GraphSignature

ASSESSMENT_OUTPUTS = ["window_reason", "rms", "probabilities"]  # the columns of `Model.assess`
_MAX_BATCH_WINDOWS = 64  # bounds memory where the graph takes any batch size


def import_tensorflow(purpose: str) -> ModuleType:
    """Return TensorFlow with its logging silenced. `purpose` goes into the error for a missing `train` extra."""
    require_extra("train", purpose)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # otherwise it prints a notice that no log level hides
    import tensorflow

    return tensorflow


class TensorFlowEngine:
    def __init__(self, graphdef: bytes, signature: GraphSignature, class_count: int) -> None:
        tf = import_tensorflow("Running model.pb").compat.v1
        with tf.Graph().as_default():
            tf.import_graph_def(tf.GraphDef.FromString(graphdef), name="")
            # A GPU would compute with lower precision than the CPU that the graph targets.
            session = tf.Session(config=tf.ConfigProto(device_count={"GPU": 0}))
        feed = [f"{signature.input}:0"]
        self._predict = session.make_callable(["probabilities:0"], feed)
        self._assess = session.make_callable([f"{name}:0" for name in ASSESSMENT_OUTPUTS], feed)
        self._batch_size = signature.batch_size
        self._class_count = class_count

    def predict(self, windows: np.ndarray) -> np.ndarray:
        return run_in_batches(self._predict, windows, self._batch_size, self._class_count)

    def assess(self, windows: np.ndarray) -> np.ndarray:
        return run_in_batches(self._assess, windows, self._batch_size, 2 + self._class_count)


def run_in_batches(run: Callable, windows: np.ndarray, batch_size: int | None, column_count: int) -> np.ndarray:
    """Run `windows` in batches of `batch_size` (None for any), and return the outputs of `run` joined as columns."""
    results = np.empty((len(windows), column_count), np.float32)
    step = batch_size or _MAX_BATCH_WINDOWS
    for start in range(0, len(windows), step):
        batch = windows[start : start + step]
        padded = np.resize(batch, (batch_size or len(batch), batch.shape[1]))  # by repeating its windows
        results[start : start + step] = np.column_stack(run(padded))[: len(batch)]
    return results
