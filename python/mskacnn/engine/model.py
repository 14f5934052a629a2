"""Loaded models, and the calls that run the compiled kernels on NumPy arrays."""

import threading
from collections.abc import Callable
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mskacnn.engine.stages import Task
from mskacnn.engine.tensorflow_engine import TensorFlowEngine
from mskacnn.errors import ModelError, SignalError, UsageError
from mskacnn.frozen.checks import WindowLimits, get_clipping_threshold, get_reasons_by_measure
from mskacnn.frozen.directory import GRAPHDEF_FILE, ModelDirectory, compute_sha256, serialize_network
from mskacnn.frozen.layers import FoldedNetwork
from mskacnn.frozen.metadata import ModelMetadata
from mskacnn.frozen.trained import TrainedModel

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from mskacnn.engine.machine_code import EngineKernels
    from mskacnn.engine.workspace import Workspace

# NumPy's private object layout: an array's data pointer is the first field after the Python object header. The kernels
# read it at `id(array) + DATA_POINTER_OFFSET`, since `array.ctypes.data` takes as long as a small layer.
DATA_POINTER_OFFSET = object.__basicsize__
_FLOAT32 = np.dtype(np.float32)
_load_lock = threading.Lock()


@cache
def _get_kernels() -> EngineKernels:
    # Imported on first use, so that a process that only reads a model's metadata does not load LLVM.
    from mskacnn.engine.machine_code import load_kernels

    with _load_lock:
        return load_kernels()


def check_raw(samples: np.ndarray) -> int:
    """Return the `Reason` code of the raw-sample checks on a 1-D signal of any length: 1 if it passes them all."""
    samples = np.ascontiguousarray(samples, np.float32)
    if samples.ndim != 1 or not samples.size:
        raise SignalError(f"`samples` must be 1-D with at least one sample, but has shape {list(samples.shape)}.")
    clipped_count = get_clipping_threshold(samples.size)
    return _get_kernels().check_raw(id(samples) + DATA_POINTER_OFFSET, samples.size, clipped_count)


class Engine:
    """The compiled backend of `Model`. It takes C-contiguous float32 `[n, window_samples]`, without validation."""

    def __init__(self, network: FoldedNetwork, limits: WindowLimits) -> None:
        self._network, self._limits = network, limits
        self._idle_workspaces: list[Workspace] = []  # grows to the peak number of concurrent callers
        class_count = len(network.dense_layers[-1].bias)
        self.predict = self._bind_task(Task.PREDICT.value, class_count)
        self.assess = self._bind_task(Task.ASSESS.value, 2 + class_count)
        self.measure = self._bind_task(Task.MEASURE.value, len(get_reasons_by_measure(network.front_end.channels)))

    def _bind_task(self, task: int, column_count: int) -> Callable[[np.ndarray], np.ndarray]:
        """Return a closure that runs `task`. At one window per call, each attribute lookup costs measurable time."""
        kernel, empty, float32 = _get_kernels().run, np.empty, _FLOAT32
        idle, network, limits = self._idle_workspaces, self._network, self._limits

        def run_task(windows: np.ndarray) -> np.ndarray:
            count = len(windows)
            results = empty((count, column_count), float32)
            try:
                workspace = idle.pop()
            except IndexError:
                from mskacnn.engine.workspace import Workspace

                workspace = Workspace(network, limits)
            kernel(workspace.address, task, count, id(windows) + DATA_POINTER_OFFSET, id(results) + DATA_POINTER_OFFSET)
            idle.append(workspace)
            return results

        return run_task


class Model:
    """A thread-safe model, as returned by `load_model`.

    Each method takes raw `windows` of real numbers, `[n, window_samples]` at `sample_rate_hz`, and returns float32.
    It raises `SignalError` for another shape or type.
    """

    def __init__(
        self,
        metadata: ModelMetadata,
        network: FoldedNetwork,
        sha256: str,
        directory: Path | None = None,
        graph_engine: TensorFlowEngine | None = None,
    ) -> None:
        _check_shapes(metadata, network)
        _check_finite_weights(network)
        self.metadata = metadata
        self.network = network
        self.sha256 = sha256  # of model.json, which holds the other files' hashes
        self.directory = directory
        self.name = metadata.architecture if directory is None else directory.resolve().name
        self.classes = metadata.classes
        self.sample_rate_hz = metadata.sample_rate_hz
        self.window_samples = metadata.window_samples
        self.limits = WindowLimits.from_metadata(metadata, network.front_end.channels)
        self._graph_engine = graph_engine

    @staticmethod
    def from_trained(trained: TrainedModel) -> Model:
        """Return an in-memory model, without a directory. Raise `ModelError` if it cannot be folded or is invalid."""
        content = [trained.metadata.to_json(), *(trained.weights[name].tobytes() for name in sorted(trained.weights))]
        return Model(trained.metadata, trained.fold(), compute_sha256(b"".join(content)))

    def __repr__(self) -> str:
        return f"<Model {self.name}: {self.window_samples} samples at {self.sample_rate_hz:g} Hz -> {self.classes}>"

    def __getstate__(self) -> dict:
        # Engines hold addresses of this process, so an unpickled copy builds its own.
        return {name: value for name, value in vars(self).items() if name not in ("_engine", "_compiled_engine")}

    def predict(self, windows: ArrayLike) -> np.ndarray:
        """Return probabilities, `[n, classes]`, without the signal checks: for those use `assess` or `Scorer`."""
        return self._engine.predict(self._to_windows(windows))

    def assess(self, windows: ArrayLike) -> np.ndarray:
        """Return `[n, 2 + classes]`: the `Reason` code, the RMS without DC, and the probabilities."""
        return self._engine.assess(self._to_windows(windows))

    def measure(self, windows: ArrayLike) -> np.ndarray:
        """Return `[n, measures]` in dB, in the order of `frozen.checks.get_reasons_by_measure`."""
        return self._compiled_engine.measure(self._to_windows(windows))

    @cached_property
    def _compiled_engine(self) -> Engine:
        return Engine(self.network, self.limits)

    @cached_property
    def _engine(self) -> Engine | TensorFlowEngine:
        return self._graph_engine or self._compiled_engine

    def _to_windows(self, windows: ArrayLike) -> np.ndarray:
        """Validate `windows`, and return them as C-contiguous float32."""
        try:
            array = np.asarray(windows)
        except ValueError as error:
            raise SignalError(f"Each row of `windows` must hold {self.window_samples} numbers ({error}).") from error
        if array.ndim != 2 or array.shape[1] != self.window_samples:
            raise SignalError(
                f"The model {self.name} takes windows of shape [n, {self.window_samples}], not {list(array.shape)}. "
                "For one window pass [window]; for a signal of any length use mskacnn.Scorer."
            )
        if array.dtype is _FLOAT32:
            return np.ascontiguousarray(array)
        if array.dtype.kind not in "iuf":
            raise SignalError(f"`windows` must hold real numbers, not {array.dtype}.")
        with np.errstate(over="ignore"):  # values beyond float32 become infinite, which the checks report
            return np.ascontiguousarray(array, np.float32)


def _check_shapes(metadata: ModelMetadata, network: FoldedNetwork) -> None:
    """Raise `ModelError` unless each layer's shape fits the previous one, since the kernels check no bounds."""
    front_end = network.front_end
    is_valid = front_end.decimation >= 1 and bool(network.convolutions and network.dense_layers)
    length, width = metadata.window_samples // max(front_end.decimation, 1), front_end.channels
    for layer in network.convolutions:
        is_valid &= {kernel.shape[1] for kernel in layer.kernels} == {width}
        length, width = layer.get_pooled_length(length), sum(kernel.shape[2] for kernel in layer.kernels)
        is_valid &= layer.bias.shape == (width,) and length > 0
    width *= length
    for dense in network.dense_layers:
        is_valid &= dense.weights.shape == (width, len(dense.bias))
        width = len(dense.bias)
    if not is_valid or width != len(metadata.classes):
        raise ModelError(
            f"The model's weights do not fit windows of {metadata.window_samples} samples and "
            f"{len(metadata.classes)} classes. Train it again."
        )


def _check_finite_weights(network: FoldedNetwork) -> None:
    """Raise `ModelError` for the NaNs of a diverged training, which ReLU would turn into a plausible answer."""
    if not all(np.isfinite(values).all() for values in serialize_network(network).values()):
        raise ModelError("The model has weights that are not finite, so its training failed. Train it again.")


def load_model(source: str | Path, engine: str = "numba") -> Model:
    """Load and verify `source`: a model directory, or the name of a shipped model.

    `engine` is "numba", or "tensorflow" to run `model.pb` itself in `predict` and `assess`. Raise `UsageError` for
    another `engine`, and `ModelError` for a missing or corrupt model.
    """
    if engine not in ("numba", "tensorflow"):
        raise UsageError(f"There is no engine {engine!r}. Choose numba or tensorflow.")
    directory = ModelDirectory(source)
    path, metadata, network, graph_engine = directory.path, directory.metadata, directory.load_network(), None
    if engine == "tensorflow":
        if metadata.graph is None or GRAPHDEF_FILE not in directory.files:
            raise ModelError(f"{path}: holds no {GRAPHDEF_FILE}. Run freeze-model on it, or use --engine numba.")
        graph_engine = TensorFlowEngine(directory.files[GRAPHDEF_FILE], metadata.graph, len(metadata.classes))
    return Model(metadata, network, directory.sha256, path, graph_engine)
