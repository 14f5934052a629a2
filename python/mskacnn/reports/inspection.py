"""The output of `inspect`: a file's channels and their signal health, or a model's metadata and graph interface."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mskacnn import frozen
from mskacnn.bearings import Bearing
from mskacnn.engine import Model, check_raw, load_model
from mskacnn.errors import MskacnnError, PathError, RecordingError
from mskacnn.files import exists, is_file
from mskacnn.frozen.checks import Reason, Verdict
from mskacnn.frozen.directory import GRAPHDEF_FILE, ONNX_FILE
from mskacnn.logs import escape_unprintable
from mskacnn.progress import track_progress
from mskacnn.recordings import ReadOptions, Recording, RecordingFile, find_recordings, is_model_file, open_recordings
from mskacnn.recordings.channel_metadata import get_start_time, get_unit, is_simulated
from mskacnn.recordings.contents import StoredChannel, UnreadableError
from mskacnn.recordings.recording import DISPUTE_PREFIX, DISPUTE_REMEDY
from mskacnn.recordings.speed_channels import get_stated_speed
from mskacnn.reports.rule_tables import describe_rules, list_limits
from mskacnn.scoring import Point
from mskacnn.scoring.plan_file import find_plan_file, load_plan

type Description = dict[str, Any]

_BLOCK_SAMPLES = 4096  # a typical window, so that the checks fire as they would in scoring
_MIN_BLOCK_SAMPLES = 256


def is_model(path: Path) -> bool:
    try:
        shipped = not exists(path, follow_symlinks=False) and str(path) in frozen.list_shipped_models()
        return shipped or find_plan_file(path) is not None or is_file(path / "model.json") or is_model_file(path)
    except PathError:
        return False  # reading it as a recording reports the error beside the other paths


def describe_models(path: Path) -> list[Description]:
    """Describe the model at `path`, or the model of each point if it is a plan."""
    if find_plan_file(path) is None:
        return [_describe_model(path)]
    try:
        plan = load_plan(path)
    except MskacnnError as error:
        return [{"file": str(path), "kind": "model", "error": str(error)}]
    fields = {"part_number": plan.part_number, "plan_sha256": plan.sha256, "masters": msgspec.to_builtins(plan.masters)}
    fields["grades"] = msgspec.to_builtins(plan.grades)
    return [
        _describe_point(point, point.model.directory or path)
        | fields
        | {"point": point.name, "set_limits": msgspec.to_builtins(dict(point.limits))}
        for point in plan.points
    ]


def _describe_model(path: Path) -> Description:
    """Return the metadata and the LabVIEW interface of a model directory, a shipped model or a trained `.h5`."""
    try:
        if not is_file(path):
            return _describe_point(Point(model=load_model(path)), path)
        metadata = frozen.read_trained_model(path).metadata
    except MskacnnError as error:
        return {"file": str(path), "kind": "model", "error": str(error)}
    labview = "This is a trained model with no graph for LabVIEW yet. Write one with freeze-model."
    return _describe_metadata(metadata, path) | {"labview": labview, "limits": list_limits(metadata, {}, None)}


def _describe_point(point: Point, path: Path) -> Description:
    model = point.model
    return _describe_metadata(model.metadata, path) | {
        "sha256": model.sha256 if point.has_model else None,
        "labview": describe_for_labview(model) if point.has_model else "This point has set limits and no model.",
        "has_model": point.has_model,
        "limits": list_limits(model.metadata, point.limits, point.rpm),
    }


def _describe_metadata(metadata: frozen.ModelMetadata, path: Path) -> Description:
    description = {"file": str(path), "kind": "model", "error": None, "sha256": None, "rules": describe_rules()}
    return description | msgspec.to_builtins(metadata)


def summarize_model(model: Description) -> list[tuple[str, str]]:
    """Return the heading and the text of the main entries of a description from `describe_models`."""
    reference, rpm_range = model["reference"], model["rpm_range"]
    window_s = model["window_samples"] / model["sample_rate_hz"]
    summary = {
        "Point": "point" in model and f"{model['point']} of {model['part_number']}, plan {model['plan_sha256'][:12]}",
        "Network": model["architecture"],
        "Classes": ", ".join(f"{name} (good)" if name == model["good_class"] else name for name in model["classes"]),
        "Window": f"{model['window_samples']} samples at {model['sample_rate_hz']:g} Hz ({window_s:.3g} s)",
        "Band": f"up to {model['band_hz']:g} Hz",
        "Unit": model["unit"] or "unknown",
        "Bearing": model["bearing"] and msgspec.convert(model["bearing"], Bearing).describe(),
        "Speed": rpm_range and " to ".join(f"{rpm:g}" for rpm in sorted(set(rpm_range))) + " rpm",
        "Set limits": _format_inline(model.get("set_limits")),
        "Grades": ", ".join(grade["name"] for grade in model.get("grades", ())),
        "Masters": ", ".join(master["serial"] for master in model.get("masters", ())),
        "Scores": _format_inline({name: model[name] for name in ("start_s", "stop_s") if model[name] is not None}),
        "Reference": "none, so no part can pass",
        "Unfit": model["validation"].get("unfit"),
        "Trained on": _format_inline(model["trained_on"]),
        "Validation": _format_inline(model["validation"]),
        "SHA-256": model["sha256"],
    }
    if reference:
        summary["Reference"] = (
            f"{reference['parts']} {'simulated' if reference['simulated'] else 'measured'} good parts, rms about "
            f"{reference['typical_rms']:.3g}; a part needs {reference['min_duration_s']:.3g} s to pass"
        )
    if not model.get("has_model", True):
        summary = {name: summary[name] for name in ("Point", "Unit", "Set limits", "Grades", "Masters")}
    return [(name, text) for name, text in summary.items() if text]


def _format_inline(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(
            f"{name} ({_format_inline(item)})" if isinstance(item, dict) else f"{name} {_format_inline(item)}"
            for name, item in value.items()
            if _format_inline(item)
        )
    if isinstance(value, list | tuple):
        return " ".join(map(_format_inline, value)) if len(value) <= 6 else f"({len(value)} of them)"
    return f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)


def describe_for_labview(model: Model) -> str:
    """Return the graph's path, node names and shapes, and the classes, as text for the author of a VI."""
    metadata = model.metadata
    if metadata.graph is None or model.directory is None:
        return "This model has no graph for LabVIEW. Write one with freeze-model."
    batch = metadata.graph.batch_size or "any"
    unit = f" in {metadata.unit}" if metadata.unit else ""
    verdicts = ", ".join(f"{verdict.value} {verdict.word}" for verdict in Verdict if verdict is not Verdict.ERROR)
    meanings = {
        "probabilities": (f"[{batch}, {len(metadata.classes)}]", "in the order of the classes"),
        "rms": (f"[{batch}]", f"of the window{unit}, without DC"),
        "window_verdict": (f"[{batch}]", verdicts),
        "window_reason": (f"[{batch}]", f"why: {min(Reason).value} to {max(Reason).value}, as in frozen-graph.md"),
    }
    samples = f"raw samples{unit} at {metadata.sample_rate_hz:.10g} Hz"
    nodes = [("Input", metadata.graph.input, f"[{batch}, {metadata.window_samples}]", samples)]
    nodes += [("Output", name, *meanings[name]) for name in metadata.graph.outputs]
    lines = [
        f"Graph    {model.directory / GRAPHDEF_FILE} (TensorFlow 1.4.1 or later), or {ONNX_FILE}",
        *(f"{role:<9}{name:<16}float32 (SGL) {shape:<14}{meaning}" for role, name, shape, meaning in nodes),
        "Classes  " + ", ".join(f"{index} {escape_unprintable(name)}" for index, name in enumerate(metadata.classes)),
    ]
    if model.limits.default_reason is not Reason.GOOD:
        lines.append("Note     window_verdict is never 1 (pass): the model has no reference of measured good parts.")
    return "\n".join(lines)


class _SignalHealth:
    """The level statistics and raw signal checks of one channel, accumulated chunk by chunk."""

    def __init__(self) -> None:
        self._reasons: Counter[int] = Counter()
        self._count, self._mean, self._sum_squares = 0, 0.0, 0.0
        self._low, self._high = math.inf, -math.inf
        self._unchecked = np.empty(0, np.float32)
        self._last_block = self._unchecked

    def add(self, chunk: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            samples = np.concatenate([self._unchecked, chunk], dtype=np.float32)
            self._update_moments(chunk)
        complete_count = len(samples) - len(samples) % _BLOCK_SAMPLES
        blocks = samples[:complete_count].reshape(-1, _BLOCK_SAMPLES)
        self._reasons.update(map(check_raw, blocks))
        self._unchecked = samples[complete_count:].copy()
        if complete_count:
            self._last_block = blocks[-1].copy()

    def _update_moments(self, chunk: np.ndarray) -> None:
        values = chunk.astype(np.float64)
        if not math.isfinite(values.sum()):
            values = values[np.isfinite(values)]
        if not len(values):
            return
        self._low, self._high = min(self._low, float(values.min())), max(self._high, float(values.max()))
        mean = float(values.mean())
        values -= mean
        total, shift = self._count + len(values), mean - self._mean
        self._sum_squares += float(values @ values) + shift * shift * self._count * len(values) / total
        self._count, self._mean = total, self._mean + shift * len(values) / total

    def to_description(self) -> Description:
        reasons = self._reasons.copy()
        if len(self._unchecked):
            reasons[check_raw(np.concatenate([self._last_block, self._unchecked])[-_BLOCK_SAMPLES:])] += 1
        faults = [
            f"{Reason(reason).name.lower().replace('_', '-')} in {count:,} of {reasons.total():,} blocks"
            for reason, count in sorted(reasons.items(), reverse=True)
            if reason != Reason.GOOD
        ]
        is_short = not len(self._last_block) and len(self._unchecked) < _MIN_BLOCK_SAMPLES
        levels = {
            "mean": self._mean if self._count else math.nan,
            "rms": math.sqrt(self._sum_squares / self._count) if self._count else math.nan,
            "peak": max(self._high - self._mean, self._mean - self._low),
        }
        health = ", ".join(faults) or ("too short to check" if is_short else "ok")
        return {name: level if math.isfinite(level) else None for name, level in levels.items()} | {"health": health}


def describe_paths(paths: Sequence[Path], options: ReadOptions) -> list[Description]:
    """Describe each model and recording in `paths`. An unreadable one has its message under `error`."""
    models = [path for path in paths if is_model(path)]
    recording_paths = [path for path in paths if path not in models]
    files = find_recordings(recording_paths)
    if recording_paths and not files:
        raise RecordingError(f"{recording_paths[0]}: holds no recordings. Name a recording, its directory, or a model.")
    with track_progress("Inspecting", len(files)) as advance:
        descriptions = [description for path in models for description in describe_models(path)]
        return descriptions + [describe_recordings(path, options, advance) for path in files]


def describe_recordings(path: Path, options: ReadOptions, advance: Callable[[float], None]) -> Description:
    """Describe each channel of `path`, calling `advance` with the fraction of the file in each chunk."""
    description: Description = {"file": str(path), "kind": "recording", "error": None, "defect": None, "channels": []}
    try:
        file = open_recordings(path, options)
        signals = [channel for channel in file.channels if _is_signal(file, channel)]
        health_by_channel = {channel: _SignalHealth() for channel in signals}
        total = sum(channel.count for channel in signals)
        for index, chunk in file.read_channels(signals):
            health_by_channel[signals[index]].add(chunk)
            advance(len(chunk) / total)
        recordings = {recording.channel: recording for recording in file.recordings + file.speeds}
        rows = [
            _describe_channel(file, channel, recordings, health_by_channel.get(channel)) for channel in file.channels
        ]
    except MskacnnError as error:
        return description | {"error": str(error)}
    defect = next((recording.defect for recording in file.recordings if recording.defect), file.defect)
    return description | {"serial": file.serial, "defect": defect, "channels": rows}


def _is_signal(file: RecordingFile, channel: StoredChannel) -> bool:
    is_numeric = channel.count > 0 and channel.dtype.kind in "iuf" and not channel.error
    return is_numeric and file.get_channel_name(channel) not in file.skipped


def _classify_channel(file: RecordingFile, name: str, recording: Recording | None) -> tuple[str, str | None]:
    """Return how scoring uses the channel `name` (scored, disputed, refused, speed or skipped), and the reason."""
    if name in file.refused:
        return "refused", file.refused[name].removeprefix(f"{file.path}: channel {name!r}: ")
    if recording is None:
        return "skipped", file.skipped.get(name)
    if name in file.skipped:
        speeds = recording.read()
        return "speed", f"{speeds.min():.0f} to {speeds.max():.0f} {recording.unit}"
    if recording.is_disputed:
        return "disputed", (recording.defect or "").partition(DISPUTE_PREFIX)[2].removesuffix(DISPUTE_REMEDY)
    return "scored", None


def _describe_channel(
    file: RecordingFile, channel: StoredChannel, recordings: dict[str, Recording], health: _SignalHealth | None
) -> Description:
    name = file.get_channel_name(channel)
    try:
        rate_hz = file.find_sample_rate(channel) or (file.options.sample_rate_hz if health else None)
    except UnreadableError:
        rate_hz = None
    start_time = get_start_time(channel)
    use, reason = _classify_channel(file, name, recording := recordings.get(name))
    return {
        "channel": name,
        "group": channel.group,
        "name": channel.name,
        "use": use,
        "reason": reason,
        "type": {"O": "text", "U": "text", "S": "text", "M": "time"}.get(channel.dtype.kind, channel.dtype.name),
        "samples": channel.count,
        "sample_rate_hz": rate_hz,
        "duration_s": rate_hz and channel.count / rate_hz,
        "unit": get_unit(channel),
        "rpm": recording.rpm if recording else get_stated_speed(channel, (), None).rpm,
        "start_time": start_time and start_time.isoformat().replace("+00:00", "Z"),
        "simulated": is_simulated(channel),
        **(health.to_description() if health else dict.fromkeys(("mean", "rms", "peak", "health"))),
    }
