"""Times graphs in TensorFlow 1.4.1, under Python 3.6: `old_tensorflow.py ROUNDS GRAPH.pb:OUTPUT,OUTPUT...`.

Prints JSON: for each argument, its probabilities, and the seconds per call through `Session.run` and through the
C API beneath it, which is what LabVIEW calls.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python import pywrap_tensorflow


def build_calls(argument):
    path, _, outputs = argument.rpartition(":")
    fetches = [name + ":0" for name in outputs.split(",")]
    with tf.Graph().as_default() as graph:
        tf.import_graph_def(tf.GraphDef.FromString(Path(path).read_bytes()), name="")
        # Both graphs are faster on one thread than on several.
        session = tf.Session(config=tf.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1))
    window = np.random.RandomState(0).randn(*graph.get_tensor_by_name("vibration:0").shape.as_list()).astype(np.float32)
    feed, names = {b"vibration:0": window}, [name.encode() for name in fetches]
    status = pywrap_tensorflow.TF_NewStatus()
    return {
        "Session.run": lambda: session.run(fetches, {"vibration:0": window}),
        "C API": lambda: pywrap_tensorflow.TF_Run(session._session, None, feed, names, [], status, None),
    }


def main(round_count, *arguments):
    calls = {(argument, api): call for argument in arguments for api, call in build_calls(argument).items()}
    times = {key: [] for key in calls}
    results = {argument: {} for argument in arguments}
    for _ in range(int(round_count)):
        for (argument, api), call in calls.items():
            results[argument]["probabilities"] = call()[0].tolist()
            start = time.perf_counter()
            for _ in range(50):
                call()
            times[argument, api].append((time.perf_counter() - start) / 50)
    for (argument, api), seconds in times.items():
        results[argument][api] = np.median(seconds)
    json.dump(results, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
