"""Finding, verifying and writing a model directory."""

import hashlib
import io
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mskacnn.errors import ModelError, OutputError
from mskacnn.files import check_output_name, exists, get_bundled_directory, is_file, write_directory_atomically
from mskacnn.frozen.layers import FILTER_NAMES, Convolution, Dense, FoldedNetwork, FrontEnd
from mskacnn.frozen.metadata import GraphSignature, ModelMetadata, parse_metadata
from mskacnn.frozen.trained import TrainedModel

METADATA_FILE = "model.json"
PLAN_FILE = "plan.toml"
LAYERS_FILE = "layers.npz"
TRAINED_FILE = "trained.h5"
GRAPHDEF_FILE = "model.pb"
ONNX_FILE = "model.onnx"
WINDOWS_FILE = "test_windows.bin"
OUTPUTS_FILE = "test_outputs.csv"


def compute_sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def list_shipped_models() -> dict[str, Path]:
    """Return the directory of each model that ships with the package, by its name."""
    paths = sorted(get_bundled_directory("frozen_models").glob(f"[!.]*/{METADATA_FILE}"))
    return {path.parent.name: path.parent for path in paths}


def find_model_directory(source: str | Path) -> Path:
    """Return the model directory at the path `source`, or else the shipped model so named. Raise `ModelError`."""
    path = Path(source)
    try:
        if is_file(path / METADATA_FILE):
            return path
        if is_file(path):
            raise ModelError(
                f"{path}: is a file, not a model directory. Give the directory that holds {METADATA_FILE}; "
                "`freeze-model MODEL.h5 -o DIR` makes one from a trained model."
            )
        if is_file(path / PLAN_FILE):
            raise ModelError(f"{path}: holds a plan, not a single model. Give the directory of one of its points.")
        path.stat()
        cause = f"holds no {METADATA_FILE}"
    except FileNotFoundError, NotADirectoryError, ValueError:
        cause = "does not exist"
    except OSError as error:
        cause = f"cannot be read ({error.strerror})"
    if str(source) in list_shipped_models():
        return list_shipped_models()[str(source)]
    raise ModelError(
        f"{path}: {cause}. Give a directory written by `freeze-model` or `commission`, "
        f"or the name of a shipped model ({', '.join(list_shipped_models())})."
    )


def _read_model_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        raise ModelError(f"{path}: cannot be read ({cause}). Copy the whole model directory again.") from error


class ModelDirectory:
    """A model directory's files, read once. A file that differs from its hash in the metadata raises `ModelError`."""

    def __init__(self, source: str | Path) -> None:
        self.path = find_model_directory(source)
        text = _read_model_file(self.path / METADATA_FILE)
        self.sha256 = compute_sha256(text)
        self.metadata = parse_metadata(text, self.path / METADATA_FILE)
        names = self.metadata.files.keys()
        if not {LAYERS_FILE, TRAINED_FILE} <= names or any(Path(name).name != name for name in names):
            raise ModelError(f"{self.path / METADATA_FILE}: its list of files is damaged. Copy the model again.")
        self.files = {name: _read_model_file(self.path / name) for name in names}
        for name, content in self.files.items():
            if compute_sha256(content) != self.metadata.files[name]:
                raise ModelError(
                    f"{self.path / name}: is damaged or was changed: its SHA-256 is not the one in {METADATA_FILE}. "
                    "Copy the whole model directory again, or rebuild it."
                )

    def load_network(self) -> FoldedNetwork:
        """Return the folded network. Raise `ModelError` if `model.json` was edited after freezing."""
        with np.load(io.BytesIO(self.files[LAYERS_FILE])) as archive:
            arrays = dict(archive)
        # No hash covers model.json itself, and the graphs embed its limits and its class order.
        if parse_metadata(arrays["card"].tobytes(), self.path / LAYERS_FILE) != _strip_frozen_keys(self.metadata):
            raise ModelError(
                f"{self.path / METADATA_FILE}: was changed after freezing, so it no longer describes the other files. "
                f'Copy the model again or, to apply a change made on purpose, run: freeze-model "{self.path}" -o DIR'
            )
        return _deserialize_network(arrays, self.metadata.window_samples)


def read_trained_model(source: str | Path) -> TrainedModel:
    """Read the unfolded model from an `.h5` file, a model directory or a shipped model. Raise `ModelError`."""
    path = Path(source)
    if is_file(path) or (path.suffix == ".h5" and not exists(path, follow_symlinks=False)):
        return TrainedModel.read(path)
    directory = ModelDirectory(source)
    return replace(TrainedModel.read(directory.path / TRAINED_FILE), metadata=_strip_frozen_keys(directory.metadata))


def check_replaceable(directory: Path) -> None:
    """Raise `OutputError` if `directory` holds anything but the files of a model. Call it before long work."""
    check_output_name(directory)
    try:
        names = {entry.name for entry in directory.iterdir()} if exists(directory) else set()
    except OSError as error:
        raise OutputError(f"{directory}: cannot hold a model ({error.strerror}). Name a new directory.") from error
    if directory.resolve() == Path.cwd():
        raise OutputError(f"{directory}: is the working directory, and a model needs its own. Name a new directory.")
    with suppress(ModelError):  # not a model directory, so none of its files may be replaced
        names -= {METADATA_FILE, *parse_metadata(_read_model_file(directory / METADATA_FILE), directory).files}
    if names:
        raise OutputError(
            f"{directory}: holds {min(names)!r}, which is not part of a model and would be lost. "
            "Move it away, or name a new directory."
        )


def write_model_directory(
    trained: TrainedModel,
    directory: Path,
    extra_files: dict[str, bytes] | None = None,
    graph: GraphSignature | None = None,
) -> None:
    """Write `trained` and `extra_files` atomically. Raise `OutputError` if that would replace anything but a model."""
    check_replaceable(directory)
    metadata = _strip_frozen_keys(trained.metadata)
    layers = io.BytesIO()
    arrays: dict[str, Any] = serialize_network(trained.fold())
    np.savez(layers, card=np.frombuffer(metadata.to_json(), np.uint8), **arrays)
    with write_directory_atomically(directory) as temporary:
        replace(trained, metadata=metadata).save(temporary / TRAINED_FILE)
        for name, content in {LAYERS_FILE: layers.getvalue(), **(extra_files or {})}.items():
            (temporary / name).write_bytes(content)
        hashes = {path.name: compute_sha256(path.read_bytes()) for path in sorted(temporary.iterdir())}
        (temporary / METADATA_FILE).write_bytes(msgspec.structs.replace(metadata, graph=graph, files=hashes).to_json())


def _strip_frozen_keys(metadata: ModelMetadata) -> ModelMetadata:
    """Return `metadata` without the keys that freezing adds."""
    return msgspec.structs.replace(metadata, graph=None, files={})


def serialize_network(network: FoldedNetwork) -> dict[str, np.ndarray]:
    """Return the arrays of `network` by their names in `LAYERS_FILE`."""
    arrays = {
        "decimation": np.array(network.front_end.decimation),
        "strides": np.array([layer.stride for layer in network.convolutions]),
    }
    arrays |= {name: taps for name in FILTER_NAMES if (taps := getattr(network.front_end, name)) is not None}
    for index, convolution in enumerate(network.convolutions):
        arrays |= {f"conv{index}/kernel{branch}": kernel for branch, kernel in enumerate(convolution.kernels)}
        arrays[f"conv{index}/bias"] = convolution.bias
    for index, dense in enumerate(network.dense_layers):
        arrays |= {f"dense/weights{index}": dense.weights, f"dense/bias{index}": dense.bias}
    return arrays


def _deserialize_network(arrays: dict[str, np.ndarray], window_samples: int) -> FoldedNetwork:
    def select_arrays(prefix: str) -> tuple[np.ndarray, ...]:
        return tuple(values for name, values in arrays.items() if name.startswith(prefix))

    return FoldedNetwork(
        window_samples,
        FrontEnd(int(arrays["decimation"]), *map(arrays.get, FILTER_NAMES)),
        tuple(
            Convolution(select_arrays(f"conv{index}/kernel"), arrays[f"conv{index}/bias"], int(stride))
            for index, stride in enumerate(arrays["strides"])
        ),
        tuple(map(Dense, select_arrays("dense/weights"), select_arrays("dense/bias"), strict=True)),
    )
