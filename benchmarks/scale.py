"""Benchmarks of how `score` scales: its memory on one huge file, and its time on ten times as many files."""

import json
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from harness import Row
from scoring_data import (
    build_score_command,
    open_scratch_directory,
    time_process,
    write_noise,
    write_paper_model,
    write_short_files,
)


def measure_peak_memory_mb(command: list[str]) -> tuple[float, str]:
    """Run `command`, and return the peak resident memory of its process tree (sampled every 10 ms) and its stdout."""
    peak = 0
    with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                peak = max(
                    peak, sum(member.memory_info().rss for member in [process, *process.children(recursive=True)])
                )
            time.sleep(0.01)
        return peak / 1e6, process.stdout.read()


def run_benchmarks(quick: bool) -> Iterator[Row]:
    scale = 10 if quick else 1
    with open_scratch_directory() as scratch:
        model = write_paper_model(Path(scratch, "model"))
        few, many = (write_short_files(Path(scratch, str(n)), n // scale, model.sample_rate_hz) for n in (1000, 10_000))

        def time_scoring(directory: Path) -> float:
            elapsed_s, stdout = time_process(
                build_score_command(directory, model, "--format", "json", "-o", Path(scratch, "out.csv"))
            )
            assert len(json.loads(stdout)) == len(list(directory.iterdir()))
            return elapsed_s

        time_scoring(few)  # untimed, since a first run compiles
        few_s, many_s = statistics.median(time_scoring(few) for _ in range(3)), time_scoring(many)
        description = f"`score -o`, {10_000 // scale:,} files ({many_s:.1f} s) over {1000 // scale:,} ({few_s:.1f} s)"
        yield Row(description, "", many_s / few_s, None, "times", 11)

        samples = 1_000_000_000 // scale
        huge = write_noise(Path(scratch, "huge.tdms"), samples, model.sample_rate_hz)
        megabytes, stdout = measure_peak_memory_mb(build_score_command(huge, model, "--format", "json"))
        assert abs(json.loads(stdout)[0]["windows"] - samples / model.window_samples) < 2
        yield Row(
            f"`score`, peak memory on one {huge.stat().st_size / 1e9:.1f} GB file", "", megabytes, None, "MB", 500
        )
