"""Stands in for LabVIEW: calls each function of the Python Node's file, in a Python with no packages.

Usage: run_node_functions.py KIT_DIRECTORY MODEL SIGNALS_JSON. Prints the clusters by name as one line of JSON, and
exits when its standard input closes.
"""

import importlib
import json
import os
import sys
from pathlib import Path

kit_directory, model, signals_path = sys.argv[1:]
sys.path.insert(0, kit_directory)
os.environ["PYTHONHOME"] = sys.prefix  # as an embedding program may set it
node = importlib.import_module("mskacnn_node")
signals = json.loads(Path(signals_path).read_text())
good, faulty, dt = signals["good"], signals["faulty"], signals["dt"]

clusters = {"open_model": node.open_model(model), "points": node.points(model)}
clusters["score"] = node.score(model, good, dt, "g", 1790.0)
clusters["score_json"] = node.score_json(model, [faulty], dt, "g", 0.0, 0.0, False, "Pr\u00fcfling 1")
for name, samples in (("end_part", faulty), ("end_part_json", good)):
    clusters["start_part"] = node.start_part(model, 1, dt)
    part_id = clusters["start_part"][1]
    clusters["push"] = node.push(part_id, 0, samples, dt)
    clusters[name] = getattr(node, name)(part_id, len(samples))
clusters["score_window"] = node.score_window(model, good[:4096])
clusters["self_test"] = node.self_test("cwru-drive-end")
print(json.dumps(clusters), flush=True)
sys.stdin.read()
