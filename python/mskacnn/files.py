"""Atomic outputs, path checks that do not hide errors, and the directories that ship with the package."""

import errno
import hashlib
import os
import re
import shutil
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mskacnn.errors import OutputError, convert_path_error, describe_path_error

WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d) *(\..*)?", re.IGNORECASE)
_WINDOWS_RESERVED_CHARACTERS = re.compile(r'[<>:"|?*]')  # on NTFS, a colon selects an alternate data stream
MAX_NAME_LENGTH = 255
_MAX_UNSHORTENED_BYTES = 128  # of a name from which a longer one is derived
_SYNC_UNSUPPORTED_ERRNOS = (errno.EACCES, errno.EBADF, errno.EINVAL, errno.ENOTSUP)  # from some network drives
_WINDOWS_INVALID_NAME = 123  # ERROR_INVALID_NAME: no file can have such a name

_pending_cleanups: list[Callable[[], None]] = []  # one for each output that is being written
_commit_lock = threading.RLock()  # held while an output is renamed to its final path


def get_bundled_directory(name: str) -> Path:
    """Return the directory `frozen_models` or `labview_bridge`, in an installed package or at the top of a checkout."""
    package = Path(__file__).resolve().parent
    return package / name if is_directory(package / name) else package.parents[1] / name


def compute_file_fingerprint(path: Path) -> str:
    """Return 16 hex digits of the SHA-256 of the file's content, or "" if it cannot be read."""
    with suppress(OSError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return ""


def _get_file_mode(path: Path | str, *, follow_symlinks: bool = True) -> int:
    """Return the `st_mode` of `path`, or 0 if it does not exist. Raise `PathError` if that cannot be determined."""
    try:
        return Path(path).stat(follow_symlinks=follow_symlinks).st_mode
    except FileNotFoundError, NotADirectoryError, ValueError:
        return 0
    except OSError as error:
        if getattr(error, "winerror", None) == _WINDOWS_INVALID_NAME:
            return 0
        raise convert_path_error(error) from error


# The `Path` methods with these names return False for a path that is inaccessible. These raise `PathError`.
def exists(path: Path | str, *, follow_symlinks: bool = True) -> bool:
    return bool(_get_file_mode(path, follow_symlinks=follow_symlinks))


def is_file(path: Path | str) -> bool:
    return stat.S_ISREG(_get_file_mode(path))


def is_directory(path: Path | str) -> bool:
    return stat.S_ISDIR(_get_file_mode(path))


def check_output_name(path: Path) -> None:
    """Raise `OutputError` if the operating system does not allow `path` as the name of an output."""
    if path.anchor and not path.name:
        raise OutputError(f"{path}: is a whole drive. Name a file or a directory on it.")
    for name in path.parts[bool(path.anchor) :] if sys.platform == "win32" else ():
        if WINDOWS_DEVICE.fullmatch(name) or _WINDOWS_RESERVED_CHARACTERS.search(name):
            raise OutputError(
                f'{path}: Windows allows no name with < > : " | ? *, and none like CON, NUL or COM1. Choose another.'
            )
    try:
        if any(len(name) > MAX_NAME_LENGTH for name in path.parts):  # `stat` says so only if the parent exists
            raise OSError(errno.ENAMETOOLONG, "")
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):  # writing explains these better
            path.stat()
    except OSError as error:
        raise OutputError(describe_path_error(path, error)) from error


def shorten_name(name: str) -> str:
    """Return `name`, or a prefix and a hash of it if it is too long to leave room for a suffix."""
    encoded = os.fsencode(name)
    if len(encoded) <= _MAX_UNSHORTENED_BYTES:
        return name
    return f"{name[:24]}-{hashlib.sha256(encoded).hexdigest()[:8]}"


def resolve_path(path: Path) -> Path:
    """Return the absolute form of `path`, with links resolved where possible."""
    try:
        return path.resolve()
    except OSError:  # Windows may fail to resolve the final name of a path that it can write to
        return path.absolute()


def _make_temporary_path(path: Path, suffix: str) -> Path:
    """Return a unique hidden path in the same directory as `path`."""
    check_output_name(path)
    path = resolve_path(path)
    return path.with_name(f".{shorten_name(path.name)}.{os.urandom(4).hex()}.{suffix}")


@contextmanager
def prepare_output(path: Path) -> Iterator[None]:
    """Create the parent directory of `path`, and convert an `OSError` in the block to `OutputError`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise OutputError(
            f"{path}: cannot be written ({error.strerror or error}). "
            "Close any program that has it open, free some space, or choose another path."
        ) from error


def check_writable(path: Path) -> None:
    """Raise `OutputError` if `path` cannot be written. Call it before long work."""
    probe = _make_temporary_path(path, "partial")
    with prepare_output(path):
        probe.touch()
        probe.unlink()


def sync_directory(path: Path) -> None:
    """Flush the directory's entries to disk where that is supported. Windows cannot open a directory."""
    if sys.platform == "win32":
        return
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _SYNC_UNSUPPORTED_ERRNOS:
            raise


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:  # Windows syncs only a file that is open for writing
        os.fsync(file.fileno())


def _sync_tree(directory: Path) -> None:
    for path in directory.iterdir():
        (_sync_tree if is_directory(path) else _sync_file)(path)
    sync_directory(directory)


@contextmanager
def _register_cleanup(cleanup: Callable[[], None]) -> Iterator[None]:
    _pending_cleanups.append(cleanup)
    try:
        yield
    finally:
        with _commit_lock:
            cleanup()
            _pending_cleanups.remove(cleanup)


def abandon_outputs() -> None:
    """Roll back unfinished outputs and block further commits, before the process exits without unwinding."""
    _commit_lock.acquire()
    for cleanup in _pending_cleanups[::-1]:
        with suppress(OutputError):
            cleanup()


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` if the block succeeds. Raise `OutputError` on failure."""
    temporary = _make_temporary_path(path, "partial")

    def cleanup() -> None:
        with suppress(OSError):
            temporary.unlink()

    with _register_cleanup(cleanup), prepare_output(path):
        yield temporary
        _sync_file(temporary)
        with _commit_lock:
            temporary.replace(path)
        sync_directory(path.parent)


def write_secret(path: Path, text: str) -> None:
    """Write `text` atomically to a file that only its owner can read."""
    with write_file_atomically(path) as temporary:
        os.close(os.open(temporary, os.O_CREAT | os.O_EXCL, 0o600))  # set the mode before writing
        temporary.write_text(text, "ascii")


@contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary directory to fill, which then replaces `path`. The caller checks that `path` may be deleted."""
    temporary, backup = _make_temporary_path(path, "partial"), _make_temporary_path(path, "replaced")
    path, is_committed = resolve_path(path), False

    def cleanup() -> None:
        try:
            if not is_committed and exists(backup):
                if exists(path):
                    path.rename(temporary)
                backup.rename(path)
        except OSError as error:
            raise OutputError(
                f"{path}: cannot be replaced ({error.strerror}). Its content is now in {backup}. Rename that back."
            ) from error
        finally:
            shutil.rmtree(temporary, ignore_errors=True)
        shutil.rmtree(backup, ignore_errors=True)

    with _register_cleanup(cleanup), prepare_output(path):
        temporary.mkdir()
        yield temporary
        _sync_tree(temporary)
        with _commit_lock:
            if exists(path):
                path.rename(backup)
            temporary.rename(path)
            sync_directory(path.parent)
            is_committed = True
