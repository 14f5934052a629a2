"""The plans and models that a server offers by name, reloaded when their files change."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from mskacnn.bridge.protocol.errors import UnknownModelError
from mskacnn.engine import Model
from mskacnn.errors import MskacnnError, PlanError, UsageError
from mskacnn.files import exists
from mskacnn.scoring import Plan, PlanMetadata, PlanSource, Scorer, load_plan
from mskacnn.scoring.plan_file import find_plan_file, read_plan_document, resolve_model_path, to_point_entry
from mskacnn.text_format import join_truncated

_log = logging.getLogger(__name__)

_SETTLE_S = 1.0  # for which changed files must stay as they are
_RELOAD_REMEDY = "If that is intended, post to /reload or restart the server."

type _FileStats = list[tuple[str, int, int, int]]  # path, inode, size and modification time


@dataclass
class _WatchedSource:
    path: Path  # not resolved, since a link may be re-pointed
    ends_in_digit: bool  # of the plan file that is served
    stats: _FileStats | None = None
    due_s: float | None = None  # when to load it, unless it changes again
    waiting_change: str = ""  # why the files' content is not served


class ModelRegistry:
    """Loaded and warmed-up plans by name.

    Each of `sources` is an argument of `load_plan`; a string may have the prefix `NAME=`. `on_load` is called with each
    plan before it is served. Raises `UsageError` for a duplicate name, and the errors of `load_plan`.
    """

    def __init__(
        self, sources: Sequence[PlanSource], engine: str = "numba", on_load: Callable[[Plan], None] | None = None
    ) -> None:
        self._engine, self._on_load = engine, on_load
        self._plans_by_name: dict[str, Plan] = {}
        self._sources_by_name: dict[str, _WatchedSource] = {}
        self._reload_lock = threading.Lock()
        for source in sources:
            self._add_source(source)

    @property
    def plans(self) -> tuple[Plan, ...]:
        return tuple(self._plans_by_name.values())

    @property
    def metadata(self) -> tuple[PlanMetadata, ...]:
        return tuple(plan.metadata for plan in self.plans)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._plans_by_name)

    @property
    def waiting_changes(self) -> tuple[str, ...]:
        """A sentence for each plan whose files differ from what is served."""
        return tuple(source.waiting_change for source in self._sources_by_name.values() if source.waiting_change)

    def load(self, source: str) -> None:
        """Load `source`, and serve it under that same string. It is not reloaded when its files change."""
        self._plans_by_name[source] = self._prepare_plan(load_plan(source, self._engine), "")

    def unload(self, source: str) -> None:
        self._plans_by_name.pop(source, None)

    def get(self, name: str) -> Plan:
        """Return the plan `name`, or the only plan if `name` is empty. Raises `UnknownModelError`."""
        if not name and len(self._plans_by_name) == 1:
            return next(iter(self._plans_by_name.values()))
        if name not in self._plans_by_name:
            cause = f"has no model named {name!r}" if name else "has several models, and the request names none"
            raise UnknownModelError(f"The server {cause}. Set `model` to one of: {', '.join(self._plans_by_name)}.")
        return self._plans_by_name[name]

    def refresh(self) -> None:
        """Serve each plan whose files have changed and settled, if it is complete. Call it periodically.

        A partly copied model fails its hashes. A partly saved plan may be valid, so one that removes anything waits.
        """
        with self._reload_lock:
            for name, source in self._sources_by_name.items():
                if (stats := _read_file_stats(source.path)) != source.stats:
                    source.stats, source.due_s = stats, time.monotonic() + _SETTLE_S
                elif source.due_s is not None and time.monotonic() >= source.due_s:
                    source.due_s = None
                    with suppress(MskacnnError):
                        self._replace_plan(name, source, may_remove=False)

    def reload(self) -> None:
        """Serve the present files of each plan, even if they remove something. Raises the first error, if any."""
        errors = []
        with self._reload_lock:
            for name, source in self._sources_by_name.items():
                try:
                    self._replace_plan(name, source, may_remove=True)
                except MskacnnError as error:
                    errors.append(error)
        if errors:
            raise errors[0]

    def _replace_plan(self, name: str, source: _WatchedSource, *, may_remove: bool) -> None:
        """Load `source` and serve it as `name`. On an error, set its `waiting_change`, log that and raise."""
        current, stats = self._plans_by_name[name], _read_file_stats(source.path)
        try:
            plan = load_plan(source.path, self._engine)
            if plan.sha256 != current.sha256:
                _check_replacement(current, plan)
                if not may_remove and (removed := _find_removed_settings(current, plan)):
                    raise PlanError(f"the change removes {join_truncated(removed, 3)}. {_RELOAD_REMEDY}")
                if not may_remove and _ends_in_digit(source.path) and not source.ends_in_digit:
                    raise PlanError(f"its last number may be cut, since no line break follows. {_RELOAD_REMEDY}")
                if not may_remove and not stats == source.stats == _read_file_stats(source.path):
                    return  # it is being written, and the next refresh sees that
                self._plans_by_name[name] = self._prepare_plan(plan, name)
                version = plan.sha256[:12] + (f", for part number {plan.part_number}" if plan.part_number else "")
                _log.info(f"Model {name} is now {version}. Parts in progress keep the one they began with.")
            source.waiting_change, source.ends_in_digit = "", _ends_in_digit(source.path)
        except MskacnnError as error:
            source.waiting_change = f"A change is waiting. Model {name} stays {current.sha256[:12]}: {error}"
            _log.warning(source.waiting_change)
            raise

    def _prepare_plan(self, plan: Plan, name: str) -> Plan:
        """Call `on_load`, warm up the models of `plan`, and rename it unless `name` is empty."""
        if self._on_load:
            self._on_load(plan)
        for model in plan.models:
            _warm_up_model(model)
        plan.warn_if_unfit()
        return replace(plan, name=name or plan.name)

    def _add_source(self, source: PlanSource) -> None:
        """Load `source` under its name, and watch it for changes if it is a path."""
        name = ""
        if isinstance(source, str) and "=" in source and not exists(source):
            name, source = source.split("=", 1)
        plan = self._prepare_plan(load_plan(source, self._engine), name)
        if plan.name in self._plans_by_name:
            raise UsageError(f"Two models are named {plan.name!r}. Name one of them with --model NAME=DIR.")
        self._plans_by_name[plan.name] = plan
        if isinstance(source, str | Path) and exists(source):
            # Without `stats`, so that a refresh sees a change that was made while loading.
            self._sources_by_name[plan.name] = _WatchedSource(Path(source).absolute(), _ends_in_digit(Path(source)))


def _check_replacement(current: Plan, plan: Plan) -> None:
    """Raise `PlanError` if the part number differs: stations would get another part's limits under the same name."""
    if current.part_number and plan.part_number != current.part_number:
        replacement = f"the plan of {plan.part_number}" if plan.part_number else "a model without a plan"
        raise PlanError(
            f"it is for part number {current.part_number}, and its path now holds {replacement}. "
            "Serve that under another name, or restart the server if the change is intended."
        )


def _ends_in_digit(source: Path) -> bool:
    plan_file = find_plan_file(source)
    return plan_file is not None and read_plan_document(plan_file)[0][-1:].isdigit()


def _find_removed_settings(current: Plan, plan: Plan) -> list[str]:
    """Return the names of the settings of `current` that `plan` lacks, and of those that it newly switches off."""
    old, new = dict(_iter_settings(_describe_plan(current))), dict(_iter_settings(_describe_plan(plan)))
    removed = {key for key, value in old.items() if key not in new and value != "off"}
    removed |= {key for key, value in new.items() if value == "off" != old.get(key)}
    return [" ".join(key) for key in sorted(removed) if key[:-1] not in removed]


def _describe_plan(plan: Plan) -> dict[str, Any]:
    """Return the settings of `plan` as nested dicts, in which each table has its name as the key."""
    points = {point.name: msgspec.to_builtins(to_point_entry(point, "model")) for point in plan.points}
    for table in points.values():
        table["bands"] = {band["name"]: band for band in table.get("bands", ())}
    return {
        "point": points,
        "master": {master.serial: msgspec.to_builtins(master) for master in plan.masters},
        "grade": {grade.name: msgspec.to_builtins(grade) for grade in plan.grades},
        "retest": msgspec.to_builtins(plan.retest),
    }


def _iter_settings(table: dict[str, Any], path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path and the value of each key in the nested `table`. A section such as "master" is no setting."""
    for key, value in table.items():
        if (path or value == "off") and value != {}:
            yield (*path, key), value
        if isinstance(value, dict):
            yield from _iter_settings(value, (*path, key))


def _read_file_stats(source: Path) -> _FileStats:
    """Stat the files of a model, or a plan file and the files of the models that it currently references."""
    directories, paths = [source], []
    if plan_file := find_plan_file(source):
        directories, paths = [], [plan_file]
        with suppress(MskacnnError):
            entries = read_plan_document(plan_file)[1].point
            directories = [resolve_model_path(plan_file, entry.model) for entry in entries if entry.model]
    stats = []
    for path in paths + [path for directory in directories for path in directory.glob("*")]:
        with suppress(OSError):
            stat = path.stat()
            stats.append((str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns))
    return sorted(stats)


def _warm_up_model(model: Model) -> None:
    """Score noise to trigger the compilation and imports that would delay the first part, including the resampler."""
    noise = np.random.default_rng(0).standard_normal(max(5 * model.window_samples, 2**16))
    for rate_factor, dtype in ((1, np.float32), (2, np.float64)):
        scorer = Scorer(model, sample_rate_hz=rate_factor * model.sample_rate_hz, start_s=0.0, stop_s=np.inf)
        scorer.push(noise.astype(dtype))
        scorer.finish()
