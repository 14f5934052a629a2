"""Benchmarks of the other commands as whole processes, at a typical size and at ten times that."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from harness import Row
from journals import measure_journals, time_cli
from scoring_data import open_scratch_directory

RIG = ["--bearing", "6205", "--rpm", 1200, "--sample-rate", 51_200]


def run_benchmarks(quick: bool) -> Iterator[Row]:
    with open_scratch_directory() as scratch:
        yield Row("`mskacnn --help`", "", statistics.median(time_cli("--help") for _ in range(11)), None, "s", 0.15)
        for round_index, scale in enumerate((1, 1) if quick else (1, 1, 10)):
            parts_directory, long_directory = Path(scratch, f"parts{round_index}"), Path(scratch, f"long{round_index}")
            time_cli(
                "simulate", *RIG, "--faults", "none", "--parts", 1, "--duration-s", 60 * scale, "-o", long_directory
            )
            file = long_directory / "normal" / "normal-1.tdms"
            jobs = {
                f"`simulate`, {20 * scale} parts of 5 s": (
                    "simulate",
                    *RIG,
                    "--parts",
                    5 * scale,
                    "-o",
                    parts_directory,
                ),
                f"`evaluate`, {20 * scale} parts of 5 s": ("evaluate", parts_directory, "--model", "6202-simulated"),
                f"`convert`, {scale} min at 51.2 kHz": ("convert", file, "-o", long_directory / "converted.tdms"),
                f"`inspect`, {scale} min at 51.2 kHz": ("inspect", file),
            }
            for description, arguments in jobs.items():
                elapsed_s = time_cli(*arguments)
                if round_index:  # the first round compiles
                    yield Row(description, "", elapsed_s, None, "s", None)
        yield from measure_journals(Path(scratch), (1,) if quick else (1, 10))
