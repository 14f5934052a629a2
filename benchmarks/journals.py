"""Benchmarks of the commands and pages that read a journal, at a typical size and at ten times that.

`python benchmarks/journals.py [ATTEMPT_COUNT]` measures only whether a verdict slows down in a large journal.
"""

import sqlite3
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from itertools import product
from pathlib import Path
from urllib.request import urlopen

import numpy as np

import mskacnn
from bridge import fill_journal
from harness import Row
from mskacnn.journal.audit import read_attempts
from mskacnn.journal.database import DATABASE_NAME
from mskacnn.journal.records import Record
from mskacnn.recordings import write_manifest
from mskacnn.simulation import Part, Rig, simulate
from mskacnn.simulation.dataset import simulate_parts
from scoring_data import open_scratch_directory, time_process, write_paper_model

# isort: split
from bridge_support import HTTP_ENDPOINT, ONE_CHANNEL, spawn_server
from toy import make_faulty_signal, make_good_signal, write_toy_model

RATE_HZ, PART_S = 25_600, 2
STUDY_PARTS, OPERATORS, REPEATS = 10, ("Anna", "Bo", "Cem"), 3
_THREE_POINTS = ", ".join(f"json_set(json_extract(channels, '$[0]'), '$.name', '{name}')" for name in "xyz")
_PLAN_WITH_MASTER = """part_number = 1
point = [{ channel = "de", model = "toy" }]
master = [{ serial = "GOLD", verdict = "pass", every_h = 8, values.de.rms = { nominal = 0.07, tolerance = 0.02 } }]
"""


def time_cli(*arguments: object) -> float:
    """Return the wall-clock seconds of `mskacnn` with `arguments`, as a whole process."""
    return time_process([sys.executable, "-m", "mskacnn", *map(str, arguments)])[0]


def measure_commands(jobs: dict[str, tuple[object, ...]]) -> Iterator[Row]:
    for description, arguments in jobs.items():
        yield Row(description, "", time_cli(*arguments), None, "s", None)


def write_study_journal(journal: Path, rig: Rig, model: Path, parts: int) -> None:
    """Journal a gauge study whose runs are segments of one simulated signal. The first parts are the lot `standard`."""
    signal = simulate(rig, Part(), duration_s=4 * PART_S, seed=1)
    channels = [mskacnn.Client.channel("DE", sample_rate_hz=RATE_HZ, unit="g")]
    with (
        mskacnn.Server([model], ["plain://127.0.0.1:0"], journal=journal) as server,
        mskacnn.Client(server.endpoints[0], timeout_s=60) as client,
    ):
        for run, (part, operator, _) in enumerate(product(range(parts), OPERATORS, range(REPEATS))):
            samples = signal[150 * run :][: PART_S * RATE_HZ] * np.float32(1 + part % 10 / 50)
            options = {"operator": operator, "lot": "standard" if part < STUDY_PARTS else "more", "simulated": True}
            client.score(f"SN{part}", channels, samples, rpm=rig.rpm, **options)


def measure_learning(scratch: Path, scales: tuple[int, ...]) -> Iterator[Row]:
    """Time `gauge`, `relearn` and `compare` with a model that has speed, values and fault lines, but no network."""
    rig = Rig.draw(mskacnn.Bearing.named("6205"), rpm=1800, sample_rate_hz=RATE_HZ)
    model, journal = scratch / "limits", scratch / "study"
    good = simulate_parts(scratch / "good", rig, labels=["normal"], parts_per_class=10, duration_s=PART_S, seed=1)
    mskacnn.commission(model, sample_rate_hz=RATE_HZ, bearing=rig.bearing, rpm=rig.rpm, healthy=good, faults=())
    write_study_journal(journal, rig, model, STUDY_PARTS * scales[-1])
    runs = [
        {"path": journal / a.samples_file, "bearing": a.serial, "operator": a.operator} for a in read_attempts(journal)
    ]
    sizes = {scale: STUDY_PARTS * len(OPERATORS) * REPEATS * scale for scale in scales}
    for scale, count in sizes.items():
        write_manifest(manifest := scratch / "study.csv", runs[:count])
        lot = ["--lot", "standard"] if scale == 1 else []
        yield from measure_commands(
            {
                f"`gauge -o`, {count} runs in a journal": ("gauge", journal, *lot, "-o", scratch / "study.html"),
                f"`gauge`, {count} runs of {PART_S} s in a manifest": ("gauge", manifest, "--model", model),
            }
        )
    with closing(sqlite3.connect(journal / DATABASE_NAME)) as database, database:
        database.execute(
            "UPDATE parts SET serial = 'SN' || number, serial_key = 'sn' || number"
        )  # `relearn` needs that
    for count in (50 * scale for scale in scales):
        new, latest = scratch / f"limits-{count}", ("--latest", count)
        yield from measure_commands(
            {
                f"`relearn`, {count} parts of {PART_S} s": ("relearn", journal, "--model", model, "-o", new, *latest),
                f"`compare`, {count} parts of {PART_S} s": ("compare", model, new, journal, *latest),
            }
        )


def time_page_load_ms(url: str) -> float:
    """Return the milliseconds until the view at `url` is complete."""
    start_s = time.perf_counter()
    while b"is being read" in urlopen(url).read():
        time.sleep(0.02)
    return 1000 * (time.perf_counter() - start_s)


def measure_pages(journal: Path, model: Path, size: str) -> Iterator[Row]:
    part_id = read_attempts(journal, latest=1)[0].part_id
    targets = {
        "`GET /parts`": "/parts?serial=SN0000500",
        "the Operator view": "/operator?station=L0",
        "the Part view": "/part?serial=SN0000500",
        "the Part view's plots": f"/part/plots?id={part_id}",
        "the Drift view of one station": "/drift?station=L0",
        "the Drift view of all stations": "/drift",
        "the Shift view": "/",  # after Drift, which it would otherwise start in the background
        "a search in the Shift view": "/?words=SN00005",
    }
    with spawn_server(model, "--bind", HTTP_ENDPOINT, "--journal", journal) as (_, (*_, url)):
        for description, target in targets.items():
            first_ms = time_page_load_ms(url + target)
            later_ms = statistics.median(time_page_load_ms(url + target) for _ in range(5))
            yield Row(
                f"{description}, {size}: the first load (later ones take {later_ms:.1f} ms)",
                "",
                first_ms,
                None,
                "ms",
                None,
            )


def measure_production_journal(scratch: Path, model: Path, attempt_count: int, station_count: int) -> Iterator[Row]:
    fill_journal(journal := scratch / f"line-{attempt_count}", model, attempt_count)
    size, serials = f"{attempt_count:,} attempts", [f"SN{number:07}" for number in range(attempt_count // 100)]
    yield from measure_commands(
        {
            f"`audit`, one serial, {size}": ("audit", journal, "--serial", "SN0000500"),
            f"`audit`, the yield, {size}": ("audit", journal),
            f"`audit`, all as CSV, {size}": ("audit", journal, "--format", "csv"),
            f"`audit --rescore`, 110 parts of 5 s, {size}": ("audit", journal, "--serial", "SN00005??", "--rescore"),
            f"`confirm`, {len(serials):,} serials, {size}": ("confirm", journal, "good", *serials, "--by", "Anna"),
            f"`drift`, {size} at one station": ("drift", journal),
        }
    )
    with closing(sqlite3.connect(journal / DATABASE_NAME)) as database, database:
        station = f"'L' || (number / 11 % {station_count})"
        database.execute(f"UPDATE parts SET station = {station}, channels = json_array({_THREE_POINTS})")
    size += f" of 3 points at {station_count} stations"
    yield from measure_commands({f"`drift`, {size}": ("drift", journal)})
    yield from measure_pages(journal, model, size)


def add_short_attempts(journal: Path, attempt_count: int) -> None:
    """Add attempts without results, and a digest for each. Every tenth serial repeats; every thousandth is a check."""
    sql_by_column = dict.fromkeys(Record.__struct_fields__, "''") | {
        "part_id": "printf('%028d', n)",
        "serial": "printf('SN%07d', n * 10 / 11)",
        "serial_key": "printf('sn%07d', n * 10 / 11)",
        "station": "'python'",
        "purpose": "'production'",
        "started_utc": "strftime('%Y-%m-%dT%H:%M:%fZ', 1.6e9 + 30 * n, 'unixepoch')",
        "master_sha256": "iif(n % 1000 = 500, 'old', '')",
        "outcome": """'{"points":{"de":1}}'""",
    }
    with closing(sqlite3.connect(journal / DATABASE_NAME)) as database, database:
        database.execute("PRAGMA cache_size = -400000")
        database.execute(
            f"""WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < ?)
            INSERT INTO parts ({", ".join(sql_by_column)}) SELECT {", ".join(sql_by_column.values())} FROM numbers""",
            (attempt_count,),
        )
        database.execute("INSERT INTO digests SELECT lower(hex(randomblob(16))), part_id FROM parts ORDER BY 1")


def measure_verdict_growth(scratch: Path, attempt_count: int, verdict_count: int = 300) -> Row:
    """Compare the median time of a verdict at two journal sizes. The smallest model gives the journal most weight."""
    write_toy_model(scratch / "toy")
    (plan := scratch / "growth.toml").write_text(_PLAN_WITH_MASTER)
    times_s: dict[mskacnn.Client, list[float]] = {}
    with ExitStack() as stack:
        for name, count in (("small", 1000), ("large", attempt_count)):
            server = mskacnn.Server([plan], ["plain://127.0.0.1:0"], journal=scratch / name)
            add_short_attempts(scratch / name, count)
            client = stack.enter_context(mskacnn.Client(stack.enter_context(server).endpoints[0], timeout_s=60))
            assert client.score("GOLD", ONE_CHANNEL, make_good_signal(2)).verdict_word == "pass"
            times_s[client] = []
        for number in range(verdict_count):  # each part fails, gets `retest` and passes
            samples = (make_good_signal if number % 3 else make_faulty_signal)(2, number + 1)
            for client, client_times_s in times_s.items():
                start_s = time.perf_counter()
                reply = client.score(f"SN{number // 3 * 7:07}", ONE_CHANNEL, samples)
                client_times_s.append(time.perf_counter() - start_s)
                assert reply.verdict_word == ("fail", "retest", "pass")[number % 3], reply.reason
    small_ms, large_ms = (1000 * statistics.median(values) for values in times_s.values())
    return Row(
        f"a verdict with {attempt_count:,} attempts in the journal", "with 1,000", large_ms, small_ms, "ms", 1 / 1.2
    )


def measure_journals(scratch: Path, scales: tuple[int, ...]) -> Iterator[Row]:
    yield from measure_learning(scratch, scales)
    write_paper_model(model := scratch / "paper")
    for scale in scales:
        yield from measure_production_journal(scratch, model, 10_000 * scale, station_count=round(6.4 * scale))
    yield measure_verdict_growth(scratch, 10_000 * scales[-1] ** 2)


if __name__ == "__main__":
    with open_scratch_directory() as directory:
        print(measure_verdict_growth(Path(directory), int(sys.argv[1]) if sys.argv[1:] else 1_000_000))
