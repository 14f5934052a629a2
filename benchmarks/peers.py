"""Other runtimes on the same model: float32, one thread, probabilities only, each with several graphs to choose from.

Importing this module costs no more than NumPy, so a timed script pays only for the runtime that it starts.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from harness import time_calls

if TYPE_CHECKING:
    from mskacnn.engine import Model

type Predict = Callable[[np.ndarray], np.ndarray]

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # TensorFlow's own default, which mskacnn would switch off
# Both runtimes would otherwise send telemetry; OpenVINO does so from its converter.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]


def start_tensorflow(graphdef: bytes, threads: int = 1) -> Predict:
    import tensorflow.compat.v1 as tf

    # -1 runs the ops on the calling thread, which saves a thread switch per call.
    config = tf.ConfigProto(intra_op_parallelism_threads=threads, inter_op_parallelism_threads=-1)
    with tf.Graph().as_default():
        tf.import_graph_def(tf.GraphDef.FromString(graphdef), name="")
        return tf.Session(config=config).make_callable("probabilities:0", ["vibration:0"])


def start_onnx_runtime(onnx: bytes) -> Predict:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx, options, providers=["CPUExecutionProvider"])
    return lambda windows: session.run(["probabilities"], {"vibration": windows})[0]


def start_openvino(onnx: bytes) -> Predict:
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(core.read_model(onnx), "CPU", settings).create_infer_request()
    input_array, output_array = request.get_input_tensor().data, request.get_output_tensor().data

    def predict(windows: np.ndarray) -> np.ndarray:
        input_array[:] = windows
        request.infer(share_outputs=True)
        return output_array.copy()

    return predict


def start_litert(flatbuffer: bytes) -> Predict:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=flatbuffer, num_threads=1)
    interpreter.allocate_tensors()
    input_index, output_index = (
        interpreter.get_input_details()[0]["index"],
        interpreter.get_output_details()[0]["index"],
    )

    def predict(windows: np.ndarray) -> np.ndarray:
        interpreter.set_tensor(input_index, windows)
        interpreter.invoke()
        return interpreter.get_tensor(output_index)

    return predict


class Peer(NamedTuple):
    """A runtime with a graph of one fixed batch size. It can be pickled, and started in another process."""

    name: str
    runtime: Callable[[bytes], Predict]
    graph: bytes

    def start(self) -> Predict:
        return self.runtime(self.graph)


def build_plain_graphdef(model: Model, batch_size: int | None = None) -> bytes:
    """Return the network as Keras would freeze it: each branch and each filter is a separate strided convolution."""
    import peer_graphs

    return peer_graphs.build_graphdef(model, peer_graphs.Plain, batch_size)


def list_peers(model: Model, batch_size: int, quick: bool = False) -> list[Peer]:
    """Return every runtime with every graph form; with `quick`, only the usually fastest, LiteRT and ONNX Runtime."""
    import peer_graphs

    peers = []
    for form_name, form in peer_graphs.list_forms(model).items():
        graphdef, onnx = (
            peer_graphs.build_graphdef(model, form, batch_size),
            peer_graphs.build_onnx(model, form, batch_size),
        )
        peers += [
            Peer(f"LiteRT, {form_name}", start_litert, peer_graphs.convert_to_flatbuffer(graphdef)),
            Peer(f"ONNX Runtime, {form_name}", start_onnx_runtime, onnx),
        ]
        if not quick:
            peers += [
                Peer(f"OpenVINO, {form_name}", start_openvino, onnx),
                Peer(f"TensorFlow, {form_name}", start_tensorflow, graphdef),
            ]
    return peers


def build_checked_calls(model: Model, peers: list[Peer], windows: np.ndarray) -> dict[str, Callable[[], np.ndarray]]:
    """Return a call on `windows` for each peer, after asserting that its probabilities match those of `model`."""
    calls = {peer.name: partial(peer.start(), windows) for peer in peers}
    for name, call in calls.items():
        np.testing.assert_allclose(call(), model.predict(windows), rtol=0, atol=1e-4, err_msg=name)
    return calls  # type: ignore[return-value]


def find_fastest(model: Model, batch_size: int, quick: bool = False) -> Peer:
    peers = list_peers(model, batch_size, quick)
    windows = np.random.default_rng(0).standard_normal((batch_size, model.window_samples), np.float32)
    times = time_calls(build_checked_calls(model, peers, windows), round_count=3)
    return min(peers, key=lambda peer: times[peer.name])
