"""Every error that a user can cause. A message names the file or option, the cause and the remedy."""

import errno
from importlib.util import find_spec
from pathlib import Path

_WINDOWS_LINK_LOOP = 1921  # ERROR_CANT_RESOLVE_FILENAME
_MODULES_BY_EXTRA = {"train": ("tensorflow", "keras", "onnx", "sklearn"), "dask": ("distributed",)}


class MskacnnError(Exception):
    """Base of all our errors. Codes never change, and lie in LabVIEW's range for user errors (5000-9999)."""

    code = 5000


class UsageError(MskacnnError):
    """An option or argument is invalid."""

    code = 5001


class MissingExtraError(MskacnnError):
    """An optional part of the package is not installed."""

    code = 5002


class MissingRuntimeError(MskacnnError):
    """A DLL that a dependency needs is not installed."""

    code = 5003


class PathError(OSError, MskacnnError):
    """The operating system cannot access a path. Constructed like `OSError(errno, strerror, filename)`."""

    code = 5004

    def __str__(self) -> str:
        return describe_path_error(self.filename, self)


class RecordingError(MskacnnError):
    """A recording cannot be read, or lacks metadata that scoring needs."""

    code = 5010


class ManifestError(MskacnnError):
    """A manifest cannot be read, or selects nothing."""

    code = 5011


class SignalError(MskacnnError):
    """A signal's rate, unit or shape does not fit the model."""

    code = 5012


class ModelError(MskacnnError):
    """A model is missing, damaged, or does not support the requested operation."""

    code = 5020


class PlanError(MskacnnError):
    """A plan cannot be read, or has an invalid setting."""

    code = 5021


class ConfirmationError(MskacnnError):
    """A confirmation names an attempt that is not in the journal, or an unknown class."""

    code = 5022


class TrainingError(MskacnnError):
    """The data cannot support training, commissioning or adaptation."""

    code = 5030


class OutputError(MskacnnError):
    """An output cannot be written, or would overwrite unrelated data."""

    code = 5040


class JournalError(MskacnnError):
    """The journal cannot be written or read."""

    code = 5107


def require_extra(extra: str, needed_for: str) -> None:
    """Raise `MissingExtraError` for the feature `needed_for` unless `extra` is installed. Nothing is imported."""
    if not all(find_spec(module) for module in _MODULES_BY_EXTRA[extra]):
        bundle_hint = " For a Windows PC, build the bundle with that extra." if extra == "train" else ""
        raise MissingExtraError(
            f"{needed_for} needs the '{extra}' extra, which is not installed. "
            f'In a clone of the project, use `uv run --extra {extra}` or `pip install ".[{extra}]"`.{bundle_hint}'
        )


def describe_path_error(path: Path | str, error: OSError) -> str:
    """Return a message with `path`, the cause of `error` and the remedy."""
    if error.errno == errno.ELOOP or getattr(error, "winerror", None) == _WINDOWS_LINK_LOOP:
        return f"{path}: leads through a link that points back to itself. Remove that link, or give another path."
    if error.errno == errno.ENAMETOOLONG:
        return f"{path}: the name is too long. Give a shorter one."
    return f"{path}: cannot be used ({error.strerror or error}). Check the path, its drive and your rights to it."


def convert_path_error(error: OSError) -> PathError:
    """Return `error` as a `PathError`, which handlers of `OSError` and of `MskacnnError` both catch."""
    return PathError(error.errno, error.strerror, error.filename, getattr(error, "winerror", None))


def convert_error(error: BaseException) -> MskacnnError | None:
    """Return `error` as an error that the user can remedy, or None if it is a bug in this package."""
    if isinstance(error, MskacnnError):
        return error
    if isinstance(error, OSError) and error.filename is not None:
        return convert_path_error(error)
    # Python says "DLL load failed", and TensorFlow "Could not find the DLL(s)".
    if isinstance(error, ImportError) and "DLL" in str(error):
        return MissingRuntimeError(
            f"A library cannot be loaded ({str(error).strip().splitlines()[0]}). Install the Microsoft Visual C++ "
            "Redistributable for x64 (vc_redist.x64.exe), or use the Windows bundle, which includes its DLLs."
        )
    return None
