"""Read files as `Recording` objects, write them as TDMS, and read the manifests that label them."""

from mskacnn.recordings.discovery import (
    find_recordings,
    identify_non_recording,
    is_manifest,
    is_model_file,
    list_candidates,
    log_skipped_files,
)
from mskacnn.recordings.manifest import ManifestRow, read_manifest, write_manifest
from mskacnn.recordings.options import ReadOptions
from mskacnn.recordings.reader import RecordingFile, load_recording, open_recordings
from mskacnn.recordings.recording import RESULT_MARKER, Recording
from mskacnn.recordings.tdms_writer import build_waveform_properties, write_tdms

__all__ = [
    "RESULT_MARKER",
    "ManifestRow",
    "ReadOptions",
    "Recording",
    "RecordingFile",
    "build_waveform_properties",
    "find_recordings",
    "identify_non_recording",
    "is_manifest",
    "is_model_file",
    "list_candidates",
    "load_recording",
    "log_skipped_files",
    "open_recordings",
    "read_manifest",
    "write_manifest",
    "write_tdms",
]
