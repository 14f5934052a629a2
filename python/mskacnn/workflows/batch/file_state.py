"""Detection of files that have changed, or that a process still has open for writing."""

import os
import stat
import sys
import time
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_CHECKSUM_BYTES = 4096
_MAX_WRITE_AGE_S = 3600


class FileState(NamedTuple):
    size: int
    modified_ns: int
    changed_ns: int  # also changes when the modification time is reset; on Windows it is the creation time
    identity: tuple[int, int] | None  # the device and inode, or None if the file system has no inodes


def read_file_state(file: Path | int) -> FileState | None:
    """Return the state of a path or descriptor, or None if it is not an accessible regular file."""
    try:
        status = os.stat(file)  # noqa: PTH116
    except OSError, ValueError:
        return None
    if not stat.S_ISREG(status.st_mode):
        return None
    identity = (status.st_dev, status.st_ino) if status.st_ino else None
    return FileState(status.st_size, status.st_mtime_ns, status.st_ctime_ns, identity)


def has_changed(path: Path, state: FileState | None) -> bool:
    """Return whether `path` now names something other than the file with `state`.

    A file that was moved away has not changed. One that is inaccessible is compared once it is accessible again.
    """
    current_state = read_file_state(path)
    return current_state != state if current_state else os.path.lexists(path)


def compute_file_stamp(path: Path) -> str:
    """Return a string that changes with the file, or "" if the file is unreadable."""
    if (state := read_file_state(path)) is None:
        return ""
    try:
        with path.open("rb", buffering=0) as file:  # checksum both ends: some file systems round times to 1 or 2 s
            head = file.read(_CHECKSUM_BYTES)
            file.seek(max(state.size - _CHECKSUM_BYTES, 0))
            checksum = zlib.crc32(head + file.read(_CHECKSUM_BYTES))
    except OSError:
        return ""
    return f"{state.size} {state.modified_ns} {state.changed_ns} {checksum}"


def find_files_open_for_writing(states: Mapping[Path, FileState | None]) -> set[Path]:
    """Return the recently modified paths in `states` that are open for writing, where the system reports that."""
    since_ns = time.time_ns() - _MAX_WRITE_AGE_S * 10**9
    recent = {path: state.identity for path, state in states.items() if state and state.modified_ns > since_ns}
    if sys.platform == "win32":
        return set(filter(_has_open_writer, recent))
    inodes = _list_inodes_open_for_writing() if recent else set()
    return {path for path, identity in recent.items() if identity in inodes}


def _list_inodes_open_for_writing() -> set[tuple[int, int]]:
    """Scan /proc, where Linux lists each open file as a link whose mode bits are the descriptor's access mode."""
    inodes = set()
    for process_directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError), os.scandir(process_directory / "fd") as links:
            for link in links:
                with suppress(OSError):
                    if link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                        status = link.stat()
                        inodes.add((status.st_dev, status.st_ino))
    return inodes


if sys.platform == "win32":
    import ctypes
    from ctypes.wintypes import DWORD, HANDLE, LPCWSTR, LPVOID

    _GENERIC_READ, _FILE_SHARE_READ, _OPEN_EXISTING, _ERROR_SHARING_VIOLATION = 0x80000000, 1, 3, 32
    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.CreateFileW.argtypes = LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
    _kernel32.CreateFileW.restype = HANDLE

    def _has_open_writer(path: Path) -> bool:
        """Return whether opening `path` without write sharing causes a sharing violation."""
        handle = _kernel32.CreateFileW(str(path), _GENERIC_READ, _FILE_SHARE_READ, None, _OPEN_EXISTING, 0, None)
        if handle == HANDLE(-1).value:
            return ctypes.get_last_error() == _ERROR_SHARING_VIOLATION
        _kernel32.CloseHandle(HANDLE(handle))
        return False
