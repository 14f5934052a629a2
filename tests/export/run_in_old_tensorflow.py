"""Runs under Python 3.6 and TensorFlow 1.4.1: for each `GRAPH.pb WINDOWS.npy OUTPUTS.npz`, saves the outputs."""

import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

assert tf.__version__ == "1.4.1"
OUTPUTS = ("probabilities", "rms", "window_verdict", "window_reason")

for graph_path, windows_path, outputs_path in zip(*[iter(sys.argv[1:])] * 3):
    with tf.Graph().as_default() as graph, tf.Session() as session:
        tf.import_graph_def(tf.GraphDef.FromString(Path(graph_path).read_bytes()), name="")
        windows, input_tensor = np.load(windows_path), graph.get_tensor_by_name("vibration:0")
        batch_size = input_tensor.shape.as_list()[0] or len(windows)
        batches = [windows[start : start + batch_size] for start in range(0, len(windows), batch_size)]
        results = [session.run([name + ":0" for name in OUTPUTS], {input_tensor: batch}) for batch in batches]
        np.savez(
            outputs_path,
            **{name: np.concatenate([row[index] for row in results]) for index, name in enumerate(OUTPUTS)},
        )
