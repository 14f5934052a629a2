"""Open a file of any supported format, and build a `Recording` for each selected channel."""

import math
import stat
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from mskacnn.errors import RecordingError
from mskacnn.recordings import channel_metadata, channel_selection, speed_channels
from mskacnn.recordings.channel_metadata import MAX_RATE_HZ, get_start_time
from mskacnn.recordings.channel_selection import PREVIEW, is_point, match_channels
from mskacnn.recordings.contents import FileContents, StoredChannel, UnreadableError, wrap_read_errors
from mskacnn.recordings.conventions import normalize_key
from mskacnn.recordings.discovery import READER_BY_SUFFIX, detect_reader, get_stem
from mskacnn.recordings.options import ReadOptions
from mskacnn.recordings.recording import DISPUTE_PREFIX, DISPUTE_REMEDY, LIKELY_SENSORS_PREFIX, RESULT_MARKER, Recording
from mskacnn.recordings.signal_types import MIN_SIGNAL_VALUES
from mskacnn.recordings.speed_channels import SPEED_RATE_HZ, SpeedChannel, detect_speed_channel, read_listed_speeds
from mskacnn.recordings.time_axis import TimeChannels, describe_gap
from mskacnn.signals import describe_unusable_sensitivity, normalize_unit
from mskacnn.text_format import format_list

_MAX_SPEED_PROFILE_S = 86_400
_MAX_MB_BY_READER = {"text": 1024, "lvm": 256, "uff": 256}


class RecordingFile:
    """One part's file and its selected channels. No handle stays open, so recordings outlive the `with` block."""

    def __init__(self, path: Path, contents: FileContents, options: ReadOptions, points: Sequence[str]) -> None:
        self.path, self.options = path, options
        self.stated_serial = contents.serial
        self.serial = contents.serial or get_stem(path)
        self.channels = contents.channels  # all channels, as stored
        self.defect = contents.defect
        self.recordings: list[Recording] = []
        self.refused: dict[str, str] = {}  # the error message of each unreadable vibration channel
        self.skipped: dict[str, str] = {}  # the reason for each channel that is not selected
        self.read_channels = contents.read_channels
        self._selected: list[StoredChannel] = []
        uses = channel_selection.classify_channels(self.channels, bool(self.defect))
        self._times = TimeChannels(uses, bool(self.defect))
        self._uses = channel_selection.compare_with_sensors(uses, self._try_find_sample_rate)
        self._has_several_groups = len({channel.group for channel in self.channels}) > 1

        disputes = self._select_channels(options.channels, points)
        unselected = {channel: use.kind for channel, use in self._uses.items() if channel not in disputes}
        self._listed_speeds = {c: speeds for c, kind in unselected.items() if (speeds := read_listed_speeds(c, kind))}
        self._speed_candidates = [(c, kind) for c, kind in unselected.items() if c not in self._listed_speeds]
        sensor_names = [self.get_channel_name(channel) for channel, dispute in disputes.items() if not dispute]
        self._sensor_options = channel_selection.format_channel_options(sensor_names)
        self._max_count = max((channel.count for channel in self.channels), default=0)
        for channel in self.channels:
            name = self.get_channel_name(channel)
            if channel not in disputes:
                reason = self._uses[channel].skip_reason or channel.skip_reason or "not asked for"
                self.skipped[name] = "not in the plan" if points else reason
                continue
            try:
                self.recordings.append(self._build_recording(channel, disputes[channel]))
                self._selected.append(channel)
            except UnreadableError as error:
                self.refused[name] = f"{path}: channel {name!r}: {error}"

    def __enter__(self) -> RecordingFile:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def chunks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield `(index into recordings, chunk)` for all samples, in one pass over the file."""
        return self.read_channels(self._selected)

    @cached_property
    def speeds(self) -> list[Recording]:
        """The speed profiles of the speed channels and tachometers, at 100 Hz. They are read on first use."""
        with wrap_read_errors(self.path):
            detected = (detect_speed_channel(channel, kind) for channel, kind in self._speed_candidates)
            return [profile for speed in detected if speed and (profile := self._build_speed_recording(speed))]

    def get_channel_name(self, channel: StoredChannel) -> str:
        return channel.full_name if self._has_several_groups else channel.name

    def get_single_recording(self) -> Recording:
        """Return the only vibration channel. Raise `RecordingError` if there are none or several, or it is refused."""
        names = [recording.channel for recording in self.recordings] + list(self.refused)
        if len(names) > 1:
            raise RecordingError(
                f"{self.path}: has several vibration channels: {format_list(names)}. "
                "Name one, with --channel or in a manifest's channel column."
            )
        self.require_recordings()
        return self.recordings[0]

    def require_recordings(self) -> None:
        """Raise `RecordingError` if there is no vibration channel, or if one cannot be read."""
        if self.refused:
            raise RecordingError(next(iter(self.refused.values())))
        if not self.recordings:
            available = format_list([f"{name}: {reason}" for name, reason in self.skipped.items()]) or "no channels"
            raise RecordingError(f"{self.path}: has no vibration channel. It has {available}. Name one with --channel.")

    def _select_channels(self, requested: Sequence[str], points: Sequence[str]) -> dict[StoredChannel, str | None]:
        """Return the channels to read, each with its dispute or None. Only an exact name or a point clears it."""
        uses = self._uses
        originals = [c for c in self.channels if uses[c].kind != PREVIEW]  # previews repeat their names
        if points:
            return {c: None for c in originals if any(is_point(c.full_name, point) for point in points)}
        if not requested:
            return {c: use.dispute for c, use in uses.items() if not use.skip_reason and not c.skip_reason}
        globbed: dict[StoredChannel, str | None] = {}
        exact: dict[StoredChannel, str | None] = {}
        for name in requested:
            channels, by_pattern = match_channels(originals, name)
            if not by_pattern:
                exact |= dict.fromkeys(channels)
                continue
            # `Part 7/*` means that group's vibration, and not its tachometer too.
            vibration = {c: uses[c].dispute for c in channels if not uses[c].skip_reason}
            globbed |= vibration or {c: f"only a pattern chose it ({uses[c].skip_reason})" for c in channels}
        return globbed | exact

    @cached_property
    def _listed_speeds_by_group(self) -> dict[str | None, list[tuple[str, Any]]]:
        """The listed speeds by group. Those of groups without vibration apply to the whole file, and have key None."""
        vibration_groups = {channel.group for channel, use in self._uses.items() if not use.skip_reason}
        by_group: dict[str | None, list[tuple[str, Any]]] = {}
        for channel, speeds in self._listed_speeds.items():
            by_group.setdefault(channel.group if channel.group in vibration_groups else None, []).extend(speeds)
        return by_group

    def _build_speed_recording(self, speed: SpeedChannel) -> Recording | None:
        """Resample `speed` on the time axis of its group's longest recording, or else of the file's."""
        channel = speed.channel
        neighbours = [recording for recording in self.recordings if recording.group == channel.group] or self.recordings
        longest = max(neighbours, key=lambda recording: recording.duration_s, default=None)
        rate_hz, delay_s = self._try_find_sample_rate(channel), 0.0
        if longest:
            # A file-level rate applies to the vibration, and not to a much shorter list of speeds.
            is_inherited = rate_hz == longest.sample_rate_hz and 2 * channel.count < longest.sample_count
            if channel.count == longest.sample_count or (not speed.levels and (is_inherited or not rate_hz)):
                rate_hz = (None if is_inherited else rate_hz) or channel.count / longest.duration_s
            if longest.start_time and (start_time := get_start_time(channel)):
                delay_s = (start_time - longest.start_time).total_seconds()
        if not rate_hz or not 1 / MAX_RATE_HZ <= rate_hz <= MAX_RATE_HZ:
            return None
        max_s = min(longest.duration_s if longest else math.inf, _MAX_SPEED_PROFILE_S)
        if not -channel.count / rate_hz < delay_s < max_s:  # the two clocks are not synchronized
            delay_s = 0.0
        profile = speed.compute_speed_profile(rate_hz, delay_s, max_s)
        fields: dict[str, Any] = {"path": self.path, "group": channel.group, "unit": speed.unit}
        return Recording.from_samples(profile, SPEED_RATE_HZ, channel=self.get_channel_name(channel), **fields)

    def _try_find_sample_rate(self, channel: StoredChannel) -> float | None:
        with suppress(UnreadableError):
            return self.find_sample_rate(channel)
        return None

    def find_sample_rate(self, channel: StoredChannel) -> float | None:
        """Return the rate in Hz from the increment, a named time channel, a property, or a likely time channel.

        Raise `UnreadableError` if samples are missing, or if several rates fit and the options select none of them.
        """
        if rate_hz := channel_metadata.get_increment_rate(channel):
            return rate_hz
        rates_hz = channel_metadata.find_property_rates(channel) or set(channel.known_rates_hz)
        nominal_hz = min(rates_hz) if len(rates_hz) == 1 else self.options.sample_rate_hz
        likely_hz = set()
        for measured in self._times.measure_rates(channel, nominal_hz):  # even if the rate is stated, to detect gaps
            if measured.is_named and measured.has_unit:
                return measured.hz
            if measured.has_unit or not nominal_hz:
                likely_hz.add(measured.hz)
        rates_hz = (rates_hz & likely_hz) or rates_hz or likely_hz
        if len(rates_hz) < 2:
            return rates_hz.pop() if rates_hz else None
        if any(math.isclose(rate_hz, self.options.sample_rate_hz or 0, rel_tol=1e-3) for rate_hz in rates_hz):
            return self.options.sample_rate_hz
        choices = " or ".join(f"{rate_hz:g}" for rate_hz in sorted(rates_hz))
        raise UnreadableError(f"its stated sample rate may be {choices} Hz. Say which with --sample-rate HZ.")

    def _build_recording(self, channel: StoredChannel, dispute: str | None) -> Recording:
        """Build the recording, with all defects joined. Raise `UnreadableError` if it cannot be scored."""
        if channel.dtype.kind not in "iuf":
            if kind := self._uses[channel].kind:
                raise UnreadableError(f"is a {kind} channel, not real numbers. Choose another with --channel.")
            example = next((f" such as {text[:40]!r}" for text in reversed(channel.read_first_texts()) if text), "")
            raise UnreadableError(
                f"holds text{example} instead of samples. Check its sensor and store numbers, "
                "or choose others with --channel."
            )
        if channel.error:
            raise UnreadableError(channel.error)
        if not channel.count:
            cause = f", as {self.defect}" if self.defect else ""
            raise UnreadableError(f"holds no samples{cause}. Record the part again, or choose others with --channel.")
        rate_hz = self.find_sample_rate(channel) or self.options.sample_rate_hz
        if rate_hz is None and channel.count < MIN_SIGNAL_VALUES < self._max_count:
            raise UnreadableError(
                f"holds too few samples ({channel.count}). Record the part again, or choose others with --channel."
            )
        if rate_hz is None:
            is_placeholder = channel.properties.get("wfincrement") == 1.0
            raise UnreadableError(
                f"states no sample rate{' (a wf_increment of 1.0 is only a placeholder)' if is_placeholder else ''}. "
                "Give it with --sample-rate HZ, or in a manifest's sample_rate_hz column."
            )
        if not 1 / MAX_RATE_HZ <= rate_hz <= MAX_RATE_HZ:
            raise UnreadableError(f"a sample rate of {rate_hz:g} Hz cannot be right. Correct the logging program.")
        unit = channel_metadata.get_unit(channel)
        unit = unit if normalize_unit(unit) else self.options.unit or unit
        if not dispute and (error := describe_unusable_sensitivity(unit, self.options.sensitivity_mv_per_g)):
            raise UnreadableError(error)
        listed = self._listed_speeds_by_group.get(channel.group) or self._listed_speeds_by_group.get(None, [])
        speed = speed_channels.get_stated_speed(channel, listed, self.options.rpm)
        stored_defect = self.defect or str(channel.properties.get("mskacnndefect") or "")
        sensors_text = self._sensor_options and f"{LIKELY_SENSORS_PREFIX}{self._sensor_options}"
        dispute_text = dispute and f"{DISPUTE_PREFIX}{dispute}{sensors_text}{DISPUTE_REMEDY}"
        defects = (stored_defect, describe_gap(channel, rate_hz), speed.defect, dispute_text)
        return Recording(
            path=self.path,
            channel=self.get_channel_name(channel),
            group=channel.group,
            sample_rate_hz=float(rate_hz),
            sample_count=channel.count,
            source=channel.source,
            unit=unit,
            rpm=speed.rpm,
            start_time=get_start_time(channel),
            simulated=channel_metadata.is_simulated(channel),
            defect="; and ".join(filter(None, defects)) or None,
            is_disputed=bool(dispute),
        )


def open_recordings(
    path: Path | str, options: ReadOptions | None = None, *, points: Sequence[str] = (), **overrides: Any
) -> RecordingFile:
    """Open `path` and select its vibration channels, or the channels that match a plan's `points`.

    Keyword arguments override fields of `options`. Raise `RecordingError` if the file cannot be read or lacks a
    requested channel. An unreadable channel raises nothing, and is listed in `refused`.
    """
    path, options = path if isinstance(path, Path) else Path(path), options or ReadOptions()
    with wrap_read_errors(path):
        options = replace(options, **overrides) if overrides else options
        return RecordingFile(path, _read_contents(path, options.encoding), options, points)


def _read_contents(path: Path, encoding: str) -> FileContents:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise UnreadableError("is not a file. Name a recording.")
    if not status.st_size:
        raise UnreadableError("is empty. Wait until it has been written, or record the part again.")
    if (reader := detect_reader(path)) is None:
        raise UnreadableError(f"is of no known type. Save it as one of {' '.join(READER_BY_SUFFIX)}.")
    if status.st_size > (max_mb := _MAX_MB_BY_READER.get(reader, math.inf)) * 2**20:
        raise UnreadableError(f"is over the {max_mb:,} MB that its format may have. Log to TDMS, which has no limit.")
    # Imported on first use, so that reading TDMS does not import SciPy or h5py.
    contents: FileContents = import_module(f"mskacnn.recordings.formats.{reader}").read_contents(path, encoding)
    contents.check_size(path)
    if any(normalize_key(RESULT_MARKER) in channel.properties for channel in contents.channels):
        raise UnreadableError("holds results of mskacnn, not vibration. Give the recording that they came from.")
    channel_metadata.assign_units_from_names(contents.channels)
    return contents


def load_recording(path: Path | str, *, channel: str | None = None, sample_rate_hz: float | None = None) -> Recording:
    """Read one channel of `path` into memory: `channel`, or else the only vibration channel.

    `sample_rate_hz` applies if the file states no rate. Raise `RecordingError` unless exactly one channel can be read.
    """
    file = open_recordings(path, channels=[channel] if channel else [], sample_rate_hz=sample_rate_hz)
    return file.get_single_recording().to_memory()
