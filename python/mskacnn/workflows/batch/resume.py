"""The resume file, which stores each result beside the output so that an interrupted batch can continue."""

import hashlib
import logging
import zlib
from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import Path

import msgspec

import mskacnn
from mskacnn.errors import OutputError
from mskacnn.files import exists, shorten_name
from mskacnn.workflows.batch.file_state import compute_file_stamp
from mskacnn.workflows.batch.job import FileResult, ScoringJob

_log = logging.getLogger(__name__)

_LIBRARIES = ("h5py", "nptdms", "numba", "numpy", "scipy", "soxr", "tensorflow")


class _ResumeEntry(msgspec.Struct):
    job: str  # the job's digest, which covers the source code and therefore the version of this format
    path: str  # as the user gave it, escaped to ASCII
    result: FileResult


@cache
def compute_source_digest() -> str:
    """Hash the package's source files, since an install from a repository changes without a new version number."""
    digest = hashlib.sha256()
    for source in sorted(Path(mskacnn.__file__).parent.rglob("*.py"), key=Path.as_posix):
        digest.update(source.read_bytes().replace(b"\r", b""))
    return digest.hexdigest()


def _compute_job_digest(job: ScoringJob) -> str:
    """Hash everything besides the file that a result depends on."""
    from importlib import metadata

    versions = []
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(metadata.version(library))
    settings = [job.plan.sha256, job.plan.name, job.options, job.needs_evidence, Path.cwd()]
    return hashlib.sha256(ascii([compute_source_digest(), versions, *settings]).encode()).hexdigest()[:32]


class ResumeFile:
    """A hidden file with one line per result: a CRC-32, then JSON. Truncated lines and other jobs' are ignored."""

    def __init__(self, output: Path, job: ScoringJob) -> None:
        self._output, self._job_digest = output, _compute_job_digest(job)
        self._path = output.with_name(f".{shorten_name(output.name)}.resume")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = self._path.open("a+b")
            self._file.seek(0)
            entries = filter(None, map(self._parse_entry, self._file))
            self.previous_results = {_unescape_path(entry.path): entry.result for entry in entries}
        except OSError as error:
            raise self._build_write_error(error) from error

    def _parse_entry(self, line: bytes) -> _ResumeEntry | None:
        checksum, _, text = line.rstrip().partition(b" ")
        if checksum != b"%08x" % zlib.crc32(text) or self._job_digest.encode() not in text[:64]:
            return None
        return msgspec.json.decode(text, type=_ResumeEntry)

    def get_if_unchanged(self, path: Path) -> FileResult | None:
        """Return the stored result for `path` if the file still has the content that was scored."""
        result = self.previous_results.get(path)
        return result if result and result.stamp and result.stamp == compute_file_stamp(path) else None

    def append(self, path: Path, result: FileResult) -> None:
        if not result.scored:
            return
        text = msgspec.json.encode(_ResumeEntry(self._job_digest, str(path).encode("unicode_escape").decode(), result))
        try:
            self._file.write(b"\n%08x %s" % (zlib.crc32(text), text))
            self._file.flush()
        except OSError as error:
            raise self._build_write_error(error) from error

    def rotate_output(self) -> None:
        """Add a timestamp to the name of another job's output, whose inputs may be gone, and empty this file."""
        output = self._output
        try:
            if exists(output) and output.stat().st_size:
                modified = datetime.fromtimestamp(output.stat().st_mtime)
                renamed = output.rename(output.with_stem(f"{shorten_name(output.stem)}-{modified:%Y%m%d-%H%M%S-%f}"))
                _log.warning(f"The earlier results in {output} are kept as {renamed}.")
            self._file.truncate(0)
        except OSError as error:
            raise self._build_write_error(error) from error

    def _build_write_error(self, error: OSError) -> OutputError:
        return OutputError(f"{self._output}: cannot be written ({error.strerror}). Free space, or choose another path.")

    def close(self) -> None:
        """Close the file, and delete it if it is empty."""
        with suppress(OSError):  # `append` has already reported a full disk
            self._file.close()
            if not self._path.stat().st_size:
                self._path.unlink()

    def discard(self) -> None:
        """Close and delete the file, once the output is complete."""
        self.close()
        with suppress(OSError):
            self._path.unlink()


def _unescape_path(text: str) -> Path:
    return Path(text.encode().decode("unicode_escape"))
