"""Execution of training jobs, and storage of each model and trial result so that an interrupted run can resume."""

import json
import logging
import multiprocessing
import os
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from mskacnn.errors import ModelError, OutputError, TrainingError
from mskacnn.files import exists, is_directory, write_file_atomically
from mskacnn.frozen import TrainedModel
from mskacnn.papers.measurement import Forest, TrialResult, evaluate_trial
from mskacnn.papers.trials import FORMAT_VERSION, TrainingRun, Trial
from mskacnn.training import train_network

type Job = Callable[[], None]  # trains one model and stores the results of its trials

_JOBS_PER_PROCESS = 20
_MARKER_FILE = "reproduce.json"
_log = logging.getLogger(__name__)


def run_compiled(jobs: Sequence[Job]) -> None:
    """Run `jobs` in a worker process, replaced regularly since TensorFlow leaks 40 MB per compiled training."""
    for batch in batched(jobs, _JOBS_PER_PROCESS, strict=False):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _exit_with_parent) as worker:
            for job in batch:
                try:
                    worker.submit(job).result()
                except BrokenExecutor as error:
                    raise TrainingError(
                        "The training process ended early, perhaps for lack of memory. Run the command again to resume."
                    ) from error


def run_uncompiled(jobs: Sequence[Job]) -> None:
    """Run `jobs` eagerly in this process. Compiling takes seconds, which a training of a few steps never recovers."""
    from mskacnn.training.keras_layers import tf

    was_eager = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        for job in jobs:
            job()
    finally:
        tf.config.run_functions_eagerly(was_eager)


def _exit_with_parent() -> None:
    """Initialize a worker process to exit when its parent does."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles it

    def wait_for_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_for_parent, daemon=True).start()


def write_json(path: Path, content: Any, indent: int | None = None) -> None:
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(content, indent=indent), encoding="utf-8")


def _read_json(path: Path) -> Any:
    """Return the parsed file, or None if it is missing or corrupt."""
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    return None


class TrialStore:
    """A directory of trained models and trial results, keyed by the digests of their settings."""

    def __init__(self, directory: Path) -> None:
        """Create or reopen the store. Raise `OutputError` if `directory` holds other files or a newer format."""
        self._directory = directory
        marker = _read_json(directory / _MARKER_FILE)
        version = marker.get("format_version") if isinstance(marker, dict) else None
        if version is None and exists(directory) and (not is_directory(directory) or any(directory.iterdir())):
            raise OutputError(f"{directory}: was not written by `mskacnn reproduce`. Give -o a new directory.")
        if version not in (None, FORMAT_VERSION):
            raise OutputError(f"{directory}: was written by a newer mskacnn. Upgrade, or give -o a new directory.")
        write_json(directory / _MARKER_FILE, {"format_version": FORMAT_VERSION})

    def read_result(self, trial: Trial) -> TrialResult | None:
        return _read_json(self._get_result_path(trial))

    def list_jobs(self, trials: Iterable[Trial]) -> list[Job]:
        """Return one job per model for the `trials` without a result, ordered by repeat."""
        pending: dict[str, dict[str, Trial]] = defaultdict(dict)
        for trial in sorted(trials, key=lambda trial: trial.training.seed):
            if self.read_result(trial) is None:
                pending[trial.training.key][trial.key] = trial
        return [
            partial(self._run_trials, list(trials_by_key.values()), f"Model {number} of {len(pending)}")
            for number, trials_by_key in enumerate(pending.values(), 1)
        ]

    def _run_trials(self, trials: Sequence[Trial], heading: str) -> None:
        training = trials[0].training
        _log.info(f"{heading}: {training}")
        model = self._load_or_train_model(training)
        for trial in trials:
            origin = {"training": str(training), "settings": training.settings, "test": trial.test.name}
            write_json(self._get_result_path(trial), origin | evaluate_trial(model, trial))

    def _get_result_path(self, trial: Trial) -> Path:
        return self._directory / "trials" / f"{trial.key}.json"

    def _load_or_train_model(self, training: TrainingRun) -> TrainedModel | Forest:
        if training.options is None:
            return Forest(training.dataset, trees=training.trees, seed=training.seed)
        path = self._directory / "models" / f"{training.key}.h5"
        with suppress(ModelError):
            return TrainedModel.read(path)
        model = train_network(training.dataset.examples, training.options)
        model.save(path)
        return model
