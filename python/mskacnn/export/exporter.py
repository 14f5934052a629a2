"""Writing of a model directory, after verifying that the engine, both graphs and Keras agree."""

import csv
import io
from functools import partial
from pathlib import Path

import numpy as np

from mskacnn.engine import Model, load_model
from mskacnn.engine.tensorflow_engine import ASSESSMENT_OUTPUTS, TensorFlowEngine, run_in_batches
from mskacnn.errors import ModelError, UsageError, require_extra
from mskacnn.export.graphdef import GraphDefOps
from mskacnn.export.model_graph import serialize_graph
from mskacnn.frozen import GraphSignature, ModelMetadata, Reason, TrainedModel, check_replaceable, write_model_directory
from mskacnn.frozen.directory import GRAPHDEF_FILE, ONNX_FILE, OUTPUTS_FILE, WINDOWS_FILE

TOLERANCE = 1e-4
MAX_BATCH_SIZE = 1024


def make_test_windows(metadata: ModelMetadata) -> dict[str, np.ndarray]:
    """Return named synthetic windows, scaled to the typical RMS of the model's reference if it has one."""
    time = np.arange(metadata.window_samples)
    noise = np.random.default_rng(0).standard_normal(metadata.window_samples)
    since_impact = time % (metadata.window_samples // 30)
    impacts = 8 * np.exp(-since_impact / 15) * np.sin(1.5 * since_impact)
    windows = {
        "noise": noise,
        "noise_with_offset": noise + 1000,
        "impacts": noise + impacts,
        "tone": 0.3 * noise + np.sin(time * 600 / metadata.window_samples),
        "clipped": np.clip(noise, -1, 1),
        "flat": np.ones_like(noise),
    }
    level = 1.0 if metadata.reference is None else metadata.reference.typical_rms
    return {name: (level * window).astype(np.float32) for name, window in windows.items()}


def encode_test_vectors(metadata: ModelMetadata, windows: dict[str, np.ndarray], rows: np.ndarray) -> dict[str, bytes]:
    """Return the files, by name, with which a VI checks its wiring: `windows`, and their `Model.assess` `rows`."""
    # LabVIEW's flattened 2-D SGL array, which does not depend on the regional number format.
    samples = np.array(list(windows.values()), ">f4")
    flattened = np.array(samples.shape, ">i4").tobytes() + samples.tobytes()

    table = io.StringIO()
    writer = csv.writer(table)
    classes = [f"probability_{name}" for name in metadata.classes]
    writer.writerow(["window", "window_verdict", "window_reason", "rms", *classes])
    for name, (reason, rms, *probabilities) in zip(windows, rows.tolist(), strict=True):
        verdict = Reason(int(reason)).verdict
        writer.writerow([name, verdict.value, int(reason), f"{rms:.6g}", *(f"{p:.6f}" for p in probabilities)])
    return {WINDOWS_FILE: flattened, OUTPUTS_FILE: table.getvalue().encode()}


def freeze(trained: TrainedModel, directory: Path, *, batch_size: int | None = 1) -> Model:
    """Write `trained` to the model `directory`, and return the loaded model.

    The graphs take `batch_size` windows per call, or any number for None. Raise `UsageError` for a `batch_size` out of
    range, `OutputError` if `directory` holds other files, and `ModelError` if the model cannot be exported faithfully.
    """
    if batch_size is not None and not 1 <= batch_size <= MAX_BATCH_SIZE:
        raise UsageError(f"The batch size must be from 1 to {MAX_BATCH_SIZE}, or 'any', not {batch_size}.")
    directory = Path(directory)
    check_replaceable(directory)
    model = Model.from_trained(trained)
    require_extra("train", "Freezing a model")
    from mskacnn.export.onnx_graph import OnnxOps
    from mskacnn.training import predict_with_keras

    signature = GraphSignature(batch_size=batch_size)
    graphdef, onnx = (serialize_graph(ops(batch_size), model.network, model.limits) for ops in (GraphDefOps, OnnxOps))
    named_windows = make_test_windows(trained.metadata)
    windows = np.array(list(named_windows.values()))
    assessments = {
        "the engine": model.assess(windows),
        GRAPHDEF_FILE: TensorFlowEngine(graphdef, signature, len(model.classes)).assess(windows),
        ONNX_FILE: _assess_with_onnx(onnx, signature, windows, 2 + len(model.classes)),
    }
    # A limits-only model has one class and no Keras network. Reasons and RMS are compared with the engine's.
    by_keras = predict_with_keras(trained, windows) if trained.metadata.faults else np.ones(len(windows))
    expected = np.column_stack([assessments["the engine"][:, :2], by_keras])
    for name, actual in assessments.items():
        if not _is_within_tolerance(actual, expected):
            raise ModelError(
                f"{directory}: was not written, because {name} does not reproduce the trained network within "
                f"{TOLERANCE:g}. The weights may be damaged, or training may have diverged: train the model again."
            )

    files = {GRAPHDEF_FILE: graphdef, ONNX_FILE: onnx} | encode_test_vectors(trained.metadata, named_windows, expected)
    write_model_directory(trained, directory, files, signature)
    return load_model(directory)


def _assess_with_onnx(onnx: bytes, signature: GraphSignature, windows: np.ndarray, columns: int) -> np.ndarray:
    from onnx.reference import ReferenceEvaluator

    run_batch = partial(ReferenceEvaluator(onnx).run, ASSESSMENT_OUTPUTS)
    with np.errstate(all="ignore"):
        return run_in_batches(lambda batch: run_batch({signature.input: batch}), windows, signature.batch_size, columns)


def _is_within_tolerance(actual: np.ndarray, expected: np.ndarray) -> bool:
    return (
        np.allclose(actual[:, :2], expected[:, :2], rtol=TOLERANCE, atol=0)
        and np.allclose(actual[:, 2:], expected[:, 2:], rtol=0, atol=TOLERANCE)
        # After a saturated softmax, a difference shows only in the ratios of the small probabilities.
        and np.allclose(actual[:, 2:], expected[:, 2:], rtol=0.01, atol=1e-20)
    )
