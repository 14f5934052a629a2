"""Plots of recordings: waveform, spectrum and envelope spectrum."""

import logging
import warnings
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mskacnn.errors import RecordingError
from mskacnn.files import write_file_atomically
from mskacnn.logs import escape_unprintable
from mskacnn.recordings import ReadOptions, Recording, open_recordings
from mskacnn.signals import MinMaxDecimator, compute_envelope_spectrum

_log = logging.getLogger(__name__)

MAX_PLOTTED_CHANNELS = 12
_WAVEFORM_COLUMNS = 1500
_SPECTRUM_SAMPLES = 2**19
_FRAME_SAMPLES = 2048
_ENVELOPE_MAX_HZ = 600


def plot_files(path: Path, files: Sequence[Path], options: ReadOptions) -> None:
    """Write the image `path`, with a row for each channel of `files`. Raise `RecordingError` if there is none."""
    opened = (open_recordings(file, options) for file in files)
    recordings = list(islice((recording for file in opened for recording in file.recordings), MAX_PLOTTED_CHANNELS + 1))
    if not recordings:
        raise RecordingError(f"{path}: there is no channel with a rate to plot. Give --channel or --sample-rate.")
    is_truncated, recordings = len(recordings) > MAX_PLOTTED_CHANNELS, recordings[:MAX_PLOTTED_CHANNELS]
    figure = Figure(figsize=(14, 0.4 + 2.4 * len(recordings)), layout="constrained")
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # a font may lack a glyph of a name, and a dead sensor has no spectrum
        for recording, row in zip(recordings, figure.subplots(len(recordings), 3, squeeze=False), strict=True):
            _plot_row(recording, *row)
        with write_file_atomically(path) as temporary:
            figure.savefig(temporary, format=path.suffix[1:].lower(), dpi=100)
    note = f" It shows the first {MAX_PLOTTED_CHANNELS} channels; choose others with --channel."
    _log.info(f"Wrote {path}.{note if is_truncated else ''}")


def _plot_row(recording: Recording, waveform: Any, spectrum: Any, envelope: Any) -> None:
    """Plot the whole waveform of `recording`, and the spectra of its middle `_SPECTRUM_SAMPLES` samples."""
    rate_hz, unit = recording.sample_rate_hz, escape_unprintable(recording.unit or "as stored")
    decimator, position = MinMaxDecimator(recording.sample_count, _WAVEFORM_COLUMNS), 0
    for chunk in recording.read_chunks():
        decimator.add(position, chunk)
        position += len(chunk)
    times_s = np.arange(len(decimator.minima)) * decimator.column_samples / rate_hz
    waveform.fill_between(times_s, decimator.minima, decimator.maxima, linewidth=0.6, color="C0")
    title = escape_unprintable(f"{recording.path.name}: {recording.channel}")
    waveform.set_title(title if len(title) < 60 else f"...{title[-57:]}", loc="left", parse_math=False, fontsize=10)
    waveform.set_xlabel("time (s)")
    waveform.set_ylabel(unit, parse_math=False)

    start = max(0, (recording.sample_count - _SPECTRUM_SAMPLES) // 2)
    excerpt = np.nan_to_num(recording.read(start, start + _SPECTRUM_SAMPLES).astype(float), posinf=0, neginf=0)
    excerpt -= excerpt.mean()
    if len(excerpt) >= 64:
        length = min(_FRAME_SAMPLES, len(excerpt))
        window = np.hanning(length)
        frames = excerpt[: len(excerpt) // length * length].reshape(-1, length)
        power = np.mean(np.abs(np.fft.rfft(frames * window)) ** 2, axis=0) * 2 / (rate_hz * (window @ window))
        spectrum.plot(np.fft.rfftfreq(length, 1 / rate_hz), 10 * np.log10(power), linewidth=0.6)
        hz, amplitude = compute_envelope_spectrum(excerpt, rate_hz)
        envelope.plot(hz[hz <= _ENVELOPE_MAX_HZ], amplitude[hz <= _ENVELOPE_MAX_HZ], linewidth=0.6)
    for axes, name, scale in ((spectrum, "Spectrum", "dB per Hz"), (envelope, "Envelope spectrum", unit)):
        axes.set_title(name, loc="left", fontsize=10)
        axes.set_xlabel("frequency (Hz)")
        axes.set_ylabel(scale, parse_math=False)
    for axes in (waveform, spectrum, envelope):
        axes.margins(x=0)
        axes.grid(alpha=0.25)
