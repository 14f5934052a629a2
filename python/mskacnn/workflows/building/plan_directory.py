"""Output of `commission` and `relearn`: one model directory, or a plan with a model directory for each point."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np

from mskacnn.engine import Model
from mskacnn.errors import OutputError
from mskacnn.export import freeze
from mskacnn.export.exporter import encode_test_vectors, make_test_windows
from mskacnn.files import WINDOWS_DEVICE, check_writable, is_file, write_directory_atomically
from mskacnn.frozen import TrainedModel, check_replaceable, write_model_directory
from mskacnn.frozen.directory import PLAN_FILE
from mskacnn.scoring import Plan
from mskacnn.scoring.plan_file import PointEntry, format_plan, read_plan_document, replace_model_names

type Location = tuple[str, str]  # the step and the channel of a point


def _write_model(trained: TrainedModel, directory: Path, batch_size: int | None, graphs: bool) -> None:
    """Write a model directory. A limits-only model never gets `graphs`, because they need TensorFlow."""
    if graphs and trained.metadata.faults:
        freeze(trained, directory, batch_size=batch_size)
        return
    windows = make_test_windows(trained.metadata)
    assessments = Model.from_trained(trained).assess(np.array(list(windows.values())))
    write_model_directory(trained, directory, encode_test_vectors(trained.metadata, windows, assessments))


class PlanWriter:
    """A writer whose constructor raises `OutputError` for an unusable `directory`, so before any long training."""

    def __init__(self, directory: Path, points: Mapping[str, Location], part_number: str | None) -> None:
        self._directory = directory
        self._entries: dict[str, PointEntry] = {}
        for name, (step, channel) in points.items():
            self._entries[name] = PointEntry(step=step, channel=channel, model=self._choose_directory_name(name))
        self._part_number = part_number
        self._copied_text: str | None = None
        self._prepare_plan_text()
        check_writable(directory)

    @classmethod
    def from_plan(cls, plan: Plan, directory: Path) -> Self:
        """Create a writer for a copy of `plan` with new models, which keeps the settings in its file."""
        for path in filter(None, [plan.path, *(model.directory for model in plan.models)]):
            if path.resolve().is_relative_to(directory.resolve()) or directory.resolve().is_relative_to(path.resolve()):
                raise OutputError(f"{directory}: holds the model in use, which `compare` needs. Name a new directory.")
        points = {point.name: (point.step, point.channel) for point in plan.points if point.has_model}
        writer = cls(directory, points, plan.part_number or None)
        if plan.path:
            names = [str(entry.model) for entry in writer._entries.values()]
            writer._copied_text = replace_model_names(read_plan_document(plan.path)[0], names)
        return writer

    def write(self, models: Mapping[str, TrainedModel], batch_size: int | None = 1, *, graphs: bool = True) -> None:
        """Check the directory again, and write `models`, by point name. `batch_size` is that of the `graphs`."""
        text = self._prepare_plan_text()
        if (text := self._copied_text or text) is None:
            _write_model(models[""], self._directory, batch_size, graphs)
            return
        with write_directory_atomically(self._directory) as temporary_directory:
            for name, entry in self._entries.items():
                _write_model(models[name], temporary_directory / str(entry.model), batch_size, graphs)
            (temporary_directory / PLAN_FILE).write_text(text, "utf-8")

    def _choose_directory_name(self, point: str) -> str:
        """Return a portable, unique name for the model directory of `point`."""
        name = re.sub(r"[^\w-]+", "-", point).strip("-")[:60] or "point"
        is_taken = name.casefold() in {str(entry.model).casefold() for entry in self._entries.values()}
        return f"{name}-{len(self._entries) + 1}" if is_taken or WINDOWS_DEVICE.fullmatch(name) else name

    def _prepare_plan_text(self) -> str | None:
        """Check that the directory may be replaced. Return its plan with the user's edits, a new plan, or None."""
        directory, entries = self._directory, list(self._entries.values())
        if not is_file(directory / PLAN_FILE):
            check_replaceable(directory)
            return None if "" in self._entries else format_plan(self._part_number or directory.resolve().name, entries)
        text, existing = read_plan_document(directory / PLAN_FILE)
        new_points, old_points = (
            {(entry.step, entry.channel, entry.model) for entry in group if entry.model}
            for group in (entries, existing.point)
        )
        if new_points != old_points or self._part_number not in (None, str(existing.part_number)):
            raise OutputError(
                f"{directory}: holds a plan with other points or for another part number, which would be lost. "
                "Name a new directory."
            )
        if directory.resolve() == Path.cwd():
            check_replaceable(directory)
        for path in directory.iterdir():
            if path.name in {entry.model for entry in entries}:
                check_replaceable(path)
            elif path.name != PLAN_FILE:
                raise OutputError(f"{directory}: holds {path.name!r}, which would be lost. Move it, or change -o.")
        return text
