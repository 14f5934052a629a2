"""Reading, validating and writing a plan's TOML file."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from mskacnn.analysis.values import Band
from mskacnn.decision.faults import get_covered_faults
from mskacnn.decision.values import CHECK_GROUPS, DEFINITIONS, FLAGS, get_definition
from mskacnn.engine import Model, load_model
from mskacnn.errors import ModelError, MskacnnError, PlanError
from mskacnn.files import exists, is_file
from mskacnn.frozen import list_shipped_models
from mskacnn.frozen.directory import PLAN_FILE, compute_sha256
from mskacnn.frozen.references import Limit
from mskacnn.recordings.channel_selection import is_point
from mskacnn.recordings.contents import UnreadableError
from mskacnn.scoring.plan import (
    DEFAULT_RETEST_RULE,
    Grade,
    Master,
    Nominal,
    Plan,
    Point,
    RetestRule,
    build_checks_model,
)
from mskacnn.scoring.setup import Signal
from mskacnn.signals import normalize_unit
from mskacnn.text_format import format_list, normalize_serial

FORMAT_VERSION = 2  # it only adds keys to format 1
MAX_POINTS = 64  # as many as a station may send in one part
_MAX_BYTES = 2**20

PlanSource = Plan | Model | str | Path
_Name = Annotated[str, Meta(pattern=r"\S", max_length=500)]
_Positive = Annotated[float, Meta(gt=0, lt=1e7)]


class PointEntry(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A `[[point]]` table of the file."""

    step: str = ""
    channel: _Name
    model: _Name | None = None
    unit: _Name | None = None
    sensitivity_mv_per_g: _Positive | None = None
    rpm: _Positive | None = None
    start_s: Annotated[float, Meta(ge=0, lt=1e7)] | None = None
    stop_s: _Positive | None = None
    tachometer: str | None = None
    limits: dict[str, Limit | Literal["off"]] = {}
    bands: tuple[Band, ...] = ()


class PlanDocument(Struct, kw_only=True, forbid_unknown_fields=True):
    format_version: Annotated[int, Meta(ge=1)] = FORMAT_VERSION
    part_number: _Name | int
    retest: RetestRule | Literal["off"] = DEFAULT_RETEST_RULE
    point: Annotated[list[PointEntry], Meta(min_length=1, max_length=MAX_POINTS)]
    master: tuple[Master, ...] = ()
    grade: tuple[Grade, ...] = ()


def find_plan_file(source: str | Path) -> Path | None:
    """Return the path of the plan file if `source` is one or a directory with one, or else None."""
    path = Path(source)
    if is_file(path / PLAN_FILE):
        return path / PLAN_FILE
    return path if path.suffix.lower() == ".toml" else None


def load_plan(source: PlanSource, engine: str = "numba") -> Plan:
    """Load a plan file, a directory with `plan.toml`, a model directory or a shipped model, or wrap a `Model`.

    `engine` is passed to `load_model`. Raise `PlanError` or `ModelError`, with the line that is at fault.
    """
    if isinstance(source, Plan | Model):
        return source if isinstance(source, Plan) else Plan.from_model(source)
    if (path := find_plan_file(source)) is None:
        return Plan.from_model(load_model(source, engine))
    text, document = read_plan_document(path)
    models: dict[str, Model] = {}
    points: list[Point] = []
    for index, entry in enumerate(document.point):
        for key, message in _find_point_errors(entry):
            raise PlanError(f"{path}, {_format_location(text, index, key)}: {message}")
        try:
            fields: dict[str, Any] = msgspec.structs.asdict(entry)
            if entry.model is None:
                unit = normalize_unit(entry.unit) or "g"
                fields |= {"model": build_checks_model(unit), "unit": unit}
            else:
                if entry.model not in models:
                    models[entry.model] = load_model(resolve_model_path(path, entry.model), engine)
                fields["model"] = models[entry.model]
            points.append(Point(**fields))
            _check_point(points[-1], points[:-1])
        except MskacnnError as error:
            error_class = ModelError if isinstance(error, ModelError) else PlanError
            raise error_class(f"{path}, {_format_location(text, index)}: {error}") from error
    _check_masters(document.master, points, path, text)
    for index, grade in enumerate(document.grade):
        for key, message in _find_grade_errors(grade, document.grade[:index], points):
            raise PlanError(f"{path}, {_format_location(text, index, key, 'grade')}: {message}")
    part_number = str(document.part_number).strip()
    # Neither comments nor the models' paths count, so a copy of a plan has the same hash.
    settings = [to_point_entry(point, point.model.sha256) for point in points]
    retest = [] if document.retest == DEFAULT_RETEST_RULE else [document.retest]
    content = msgspec.json.encode([part_number, settings, *document.master, *document.grade, *retest], order="sorted")
    return Plan(
        name=path.absolute().parent.name if path.name.lower() == PLAN_FILE else path.stem,
        sha256=compute_sha256(content),
        points=tuple(points),
        part_number=part_number,
        masters=document.master,
        grades=document.grade,
        retest=document.retest,
        path=path,
    )


def read_plan_document(path: Path) -> tuple[str, PlanDocument]:
    """Return the text of the plan file at `path`, and its validated content. Raise `PlanError`."""
    import tomlkit

    try:
        if path.stat().st_size > _MAX_BYTES:
            raise UnreadableError("is over 1 MB, so it is not a plan. Check the path.")
        text, table = _parse_toml(path.read_bytes())
    except OSError as error:
        raise PlanError(f"{path}: cannot be read ({error.strerror}). Check the path.") from error
    except UnreadableError as error:
        raise PlanError(f"{path}: {str(error).replace('CSV', 'text')}") from error
    except tomlkit.exceptions.TOMLKitError as error:
        raise PlanError(
            f'{path}: is not TOML ({error}). Put text in straight quotes ("DE"), write numbers with a decimal point, '
            "and use / in paths."
        ) from error
    if isinstance(version := table.get("format_version"), int) and version > FORMAT_VERSION:
        raise PlanError(
            f"{path}: is in plan format {version}, and this release reads up to {FORMAT_VERSION}. Upgrade mskacnn."
        )
    try:
        return text, msgspec.convert(table, PlanDocument)
    except msgspec.ValidationError as error:
        raise PlanError(f"{path}, {_describe_validation_error(str(error), text, table)}") from error


@lru_cache(maxsize=64)  # a server polls its plans twice a second
def _parse_toml(content: bytes) -> tuple[str, dict[str, Any]]:
    import tomlkit

    from mskacnn.recordings.tables import decode_text

    text = decode_text(content).replace("\r\n", "\n")
    return text, tomlkit.parse(text).unwrap()


def format_plan(
    part_number: str,
    points: Sequence[PointEntry],
    masters: tuple[Master, ...] = (),
    grades: tuple[Grade, ...] = (),
    retest: RetestRule | Literal["off"] = DEFAULT_RETEST_RULE,
) -> str:
    import tomlkit

    table = msgspec.to_builtins(
        PlanDocument(part_number=part_number, point=list(points), master=masters, grade=grades, retest=retest)
    )
    return tomlkit.dumps({key: value for key, value in table.items() if value})


def replace_model_names(text: str, names: Sequence[str]) -> str:
    """Return the plan `text` with `names` as the models of the points that have one, and the same layout."""
    import tomlkit

    document: Any = tomlkit.parse(text)
    for point, name in zip([point for point in document["point"] if "model" in point], names, strict=True):
        point["model"] = name
    return tomlkit.dumps(document)


def to_point_entry(point: Point, model: str) -> PointEntry:
    """Return the table of `point`, which names `model` unless the point has none."""
    settings: dict[str, Any] = {name: getattr(point, name) for name in PointEntry.__struct_fields__}
    return msgspec.structs.replace(PointEntry(**settings), model=model if point.has_model else None)


def resolve_model_path(plan: Path, name: str) -> Path:
    """Return the directory `name` relative to the plan file `plan` if it exists, or else the shipped model so named."""
    path, shipped = plan.parent / name.replace("\\", "/"), list_shipped_models()
    return shipped[name] if name in shipped and not exists(path) else path


def _find_point_errors(entry: PointEntry) -> Iterator[tuple[str, str]]:
    """Yield the key and the message for each invalid band name, limit or unit of `entry`."""
    names = list(DEFINITIONS)
    for band in entry.bands:
        if band.name in names or band.name in FLAGS:
            yield band.name, f"a value is named {band.name} already. Rename it."
        names.append(band.name)
    for name, limit in entry.limits.items():
        if get_definition(name).group in CHECK_GROUPS and (name != "duration_s" or limit == "off"):
            yield name, f"{name} is a check for an invalid test, and cannot be changed in this way. Remove the line."
    yield from _find_unknown_values(entry.limits, names)
    if entry.model is not None:
        if entry.unit is not None:
            yield "unit", "a point with a model has the model's unit. Remove `unit`."
    elif not any(
        limit != "off" and (limit.min or 0) > 0 and _is_signal_level(name) for name, limit in entry.limits.items()
    ):
        yield (
            "",
            (
                "a point without a model needs a min on a level, or a sensor that has fallen off would pass. "
                "Add `model`, or a limit such as: limits.rms = { min = 0.01, max = 0.5 }"
            ),
        )


def _is_signal_level(name: str) -> bool:
    definition = get_definition(name)
    return definition.is_level and definition.is_logarithmic


def _find_unknown_values(names: Iterable[str], valid: Sequence[str]) -> list[tuple[str, str]]:
    return [(name, f"no value is named {name!r}. Use {', '.join(valid)}.") for name in names if name not in valid]


def _find_master_errors(master: Master, earlier: Sequence[Master], points: list[Point]) -> Iterator[tuple[str, str]]:
    """Yield the key and the message for each invalid setting of `master`."""
    earlier_keys = [normalize_serial(other.serial) for other in earlier]
    if master.serial != master.serial.strip() or normalize_serial(master.serial) in earlier_keys:
        yield "serial", "another master has this serial, or it has a space at an end. Correct it."
    faults = {fault for point in points for fault in get_covered_faults(point.model.metadata)}
    if master.fault and (master.verdict != "fail" or master.fault not in faults):
        yield "fault", f"a master that must {master.verdict} cannot have the fault {master.fault!r} here. Correct it."
    yield from _find_unknown_point_values(master.values, points)


def _find_grade_errors(grade: Grade, earlier: Sequence[Grade], points: list[Point]) -> Iterator[tuple[str, str]]:
    """Yield the key and the message for each invalid setting of `grade`."""
    if grade.name in (other.name for other in earlier):
        yield "name", f"another grade is named {grade.name!r}. Rename one."
    yield from _find_unknown_point_values(dict.fromkeys((point.name for point in points), grade.limits), points)
    yield from _find_unknown_point_values(grade.point_limits, points)


def _find_unknown_point_values(names: Mapping[str, Iterable[str]], points: list[Point]) -> Iterator[tuple[str, str]]:
    """Yield the key and the message for each point and each value in `names`, by point, that `points` do not have."""
    band_names = {point.name: [band.name for band in point.bands] for point in points}
    for point_name, value_names in names.items():
        if point_name in band_names:
            yield from _find_unknown_values(value_names, [*DEFINITIONS, *band_names[point_name]])
        else:
            yield point_name, f"the plan has no point {point_name!r}. Use {format_list(list(band_names))}."


def _check_masters(masters: Sequence[Master], points: list[Point], path: Path, text: str) -> None:
    for index, master in enumerate(masters):
        for key, message in _find_master_errors(master, masters[:index], points):
            raise PlanError(f"{path}, {_format_location(text, index, key, 'master')}: {message}")
    for name in (point.name for point in points):
        if masters and not any(master.values.get(name) for master in masters):
            raise PlanError(
                f"{path}: no master has a value at the point {name!r}, so a weak sensor there would go unnoticed. "
                f'Add one, such as: values."{name}".rms = {{ nominal = 0.1, tolerance = 0.02 }}'
            )


def _check_point(point: Point, earlier: Sequence[Point]) -> None:
    """Raise `PlanError` if `point` repeats a channel in `earlier`, or its speed does not fit its model."""
    for other in earlier:
        if is_point(point.name, other.name) or is_point(other.name, point.name):
            raise PlanError(
                f"{point.name!r} and {other.name!r} name the same channel. Remove one, or give each a step."
            )
    model = point.model
    signal = Signal(name=point.name, sample_rate_hz=model.sample_rate_hz, rpm=point.rpm)
    if mismatch := Point(model=model).create_scorer(signal, point.start_s, point.stop_s).conditions.mismatch_reason:
        raise PlanError(mismatch)


def _describe_validation_error(message: str, text: str, table: dict[str, Any]) -> str:
    """Rewrite msgspec's `message`, such as `Cause - at $.point[1].rpm`, with the line number and a remedy."""
    cause, _, json_path = message.partition(" - at ")
    heading = next((name for name in ("master", "grade") if json_path.startswith(f"`$.{name}[")), "point")
    index = int(match[1]) if (match := re.search(rf"{heading}\[(\d+)]", json_path)) else None
    if unknown := re.search(r"unknown field `(.*)`", cause):
        structs = {
            "$.retest": RetestRule,
            "values": Nominal,
            "master[": Master,
            "limits": Limit,
            "grade[": Grade,
            "bands": Band,
            "point[": PointEntry,
        }
        struct = next((struct for marker, struct in structs.items() if marker in json_path), PlanDocument)
        location = _format_location(text, index, unknown[1], heading)
        return f"{location}: the key {unknown[1]!r} is not known. Use {', '.join(struct.__struct_fields__)}."
    if missing := re.search(r"required field `(.*)`", cause):
        key = "[[point]]" if missing[1] == "point" else missing[1]
        return f"{_format_location(text, index, heading=heading)}: {key} is missing. Add it."
    key = re.sub(rf"^`\$\.({heading}\[\d+]\.)?|[.\[`].*", "", json_path)
    if ".limits[" in json_path and index is not None:  # msgspec does not say which
        key = next((name for name, limit in table[heading][index][key].items() if not _is_valid_limit(limit)), key)
    return f"{_format_location(text, index, key, heading)}: {key} cannot have this value ({cause}). Correct it."


def _is_valid_limit(content: Any) -> bool:
    with suppress(msgspec.ValidationError):
        return content == "off" or bool(msgspec.convert(content, Limit))
    return False


def _format_location(text: str, index: int | None, key: str = "", heading: str = "point") -> str:
    """Return `line N (point M)`: the line of `key` in the table `heading` number `index`, or else of its heading."""
    lines = text.split("\n")
    headings = [number for number, line in enumerate(lines) if re.match(rf"\s*\[\[\s*{heading}\s*]]", line)]
    first = headings[index] if index is not None and index < len(headings) else 0
    has_key = re.compile(rf"[^#]*(?<![\w-]){re.escape(key)}(?![\w-])")
    line = next((number for number in range(first, len(lines)) if key and has_key.match(lines[number])), first)
    return f"line {line + 1}" + ("" if index is None else f" ({heading} {index + 1})")
