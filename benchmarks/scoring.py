"""`score` against scripts of npTDMS, SciPy and another runtime: whole processes, on files in the system's cache."""

import json
import os
import pickle
import shutil
import statistics
import sys
from collections.abc import Iterator
from pathlib import Path

import peers
from harness import Row
from mskacnn.engine import Model, load_model
from scoring_data import (
    SHORT_FILE_S,
    WITH_LINES,
    build_score_command,
    build_setup,
    check_result,
    open_scratch_directory,
    time_process,
    write_noise,
    write_paper_model,
    write_short_files,
    write_simulated_files,
)
from scoring_peer import Setup

_GB_SAMPLES = 250_000_000
_BATCH = 32
_SHORT_BATCH = 15  # the windows of a short file
_BATCH_WITH_LINES = 30  # half those of a simulated part


def compare_with_peers(
    description: str, path: Path, model: Model, peer_targets: list[tuple[Setup, float]], round_count: int
) -> Iterator[Row]:
    """Yield a row for each `(setup, target)`. The commands run interleaved, and their results must agree with ours."""
    commands = [build_score_command(path, model, "--format", "json")]
    for number, (setup, _) in enumerate(peer_targets):
        (setup_path := path.with_name(f"setup{number}.pickle")).write_bytes(pickle.dumps(tuple(setup)))
        commands.append([sys.executable, str(Path(__file__).with_name("scoring_peer.py")), str(setup_path), str(path)])
    runs = list(zip(*([time_process(command) for command in commands] for _ in range(round_count)), strict=True))
    ours_s, *peers_s = (statistics.median(seconds for seconds, _ in run) for run in runs)
    ours, *others = (json.loads(run[0][1]) for run in runs)
    for (setup, target), peer_result, peer_s in zip(peer_targets, others, peers_s, strict=True):
        for our_row, peer_row in zip(ours, peer_result, strict=True):
            check_result(our_row, peer_row)
        pool = f", in {setup.processes} processes" if setup.processes > 1 else ""
        yield Row(f"`score`, {description}", f"npTDMS, SciPy and {setup.peer.name}{pool}", ours_s, peer_s, "s", target)


def run_benchmarks(quick: bool) -> Iterator[Row]:
    cores, round_count, scale = os.cpu_count() or 1, 1 if quick else 3, 10 if quick else 1
    with open_scratch_directory() as scratch:
        model = write_paper_model(Path(scratch, "model"))
        rate_hz, path = model.sample_rate_hz, Path(scratch, "recording.tdms")

        def make_setup(peer: peers.Peer, batch_size: int, processes: int) -> Setup:
            return build_setup(model, peer, batch_size, processes)

        def format_size() -> str:
            return f"{path.stat().st_size / 1e9:.1f} GB"

        tensorflow = peers.Peer("TensorFlow, plain", peers.start_tensorflow, peers.build_plain_graphdef(model))
        best = make_setup(peers.find_fastest(model, _BATCH, quick), _BATCH, cores)
        best_for_short = make_setup(peers.find_fastest(model, _SHORT_BATCH, quick=True), _SHORT_BATCH, cores)

        write_noise(path, round(SHORT_FILE_S * rate_hz), rate_hz)
        # Untimed, so that no side pays for compiling its modules.
        list(
            compare_with_peers(
                "", path, model, [(make_setup(tensorflow, _SHORT_BATCH, 1), 0), (best, 0), (best_for_short, 0)], 1
            )
        )
        yield from compare_with_peers(
            "one 5 s file", path, model, [(make_setup(tensorflow, _SHORT_BATCH, 1), 5)], round_count
        )

        write_noise(path, _GB_SAMPLES // scale, rate_hz)
        peer_targets = [(make_setup(tensorflow, _BATCH, cores), 3), (best, 2)]
        yield from compare_with_peers(f"{format_size()} in 0.1 s segments", path, model, peer_targets, round_count)

        write_noise(path, _GB_SAMPLES // scale, 51_200)
        for_fast_files = write_paper_model(Path(scratch, "for fast files"), 51_200)
        peer_targets = [(build_setup(for_fast_files, best.peer, _BATCH, cores), 2)]
        yield from compare_with_peers(
            f"{format_size()} resampled from 51.2 kHz", path, for_fast_files, peer_targets, round_count
        )

        write_noise(path, _GB_SAMPLES // 10 // scale, rate_hz, segment_s=100 / rate_hz)
        yield from compare_with_peers(
            f"{path.stat().st_size / 1e6:.0f} MB in 100-sample segments", path, model, [(best, 1)], round_count
        )

        count = 2000 // scale
        directory = write_short_files(Path(scratch, "short"), count, rate_hz)
        yield from compare_with_peers(f"{count:,} files of 5 s", directory, model, [(best_for_short, 2)], round_count)

        subset = Path(scratch, "subset")
        subset.mkdir()
        for file in sorted(directory.iterdir())[: count // 10]:
            shutil.copy(file, subset)
        for file_count, source in ((count // 10, subset), (count, directory)):
            seconds, _ = time_process(
                build_score_command(source, model, "--rpm", 1800, "-o", Path(scratch, "report.html"))
            )
            yield Row(f"`score -o report.html`, {file_count:,} files of 5 s", "", seconds, None, "s", None)

        shutil.rmtree(directory)
        model, count = load_model(WITH_LINES), count // 4
        directory = write_simulated_files(Path(scratch, "simulated"), count, model)
        peer_targets = [
            (make_setup(peers.find_fastest(model, _BATCH_WITH_LINES, quick=True), _BATCH_WITH_LINES, cores), 2)
        ]
        yield from compare_with_peers(
            f"{count:,} simulated parts of 5 s, with speed and fault lines", directory, model, peer_targets, round_count
        )
