"""Every real recording gets the result that is stored in `tests/pinned/results`. See `tests/pinned/README.md`."""

import csv
import hashlib
import math
import os
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

import pytest

import mskacnn
from support import REPOSITORY

MODEL_DIRECTORY = REPOSITORY / "tests" / "pinned" / "models"
RESULT_DIRECTORY = REPOSITORY / "tests" / "pinned" / "results"
MODE = os.environ.get("MSKACNN_PINNED", "close")
NON_RECORDING_SUFFIXES = {".csv", ".md", ".tdms_index"}
MAX_POINTS_PER_FILE = 64

TEXT_COLUMNS = ("file", "channel", "verdict", "part_verdict", "fault", "label", "limits_not_met")
COUNT_COLUMNS = ("windows", "fault_windows")
FLOAT_COLUMNS = ("duration_s", "rms", "confidence")

# float32 rounding depends on the CPU's instruction set (SIMD width, fused multiply-add), and rows have 6 digits.
# tests/pinned/README.md has the measured differences that these tolerances are derived from.
RELATIVE_TOLERANCE = 1e-4
DECIBEL_TOLERANCE = 0.02
PROBABILITY_TOLERANCE = 1e-5
# These files hold generated sines and ramps without noise, so these columns measure float32 rounding error alone.
NOISE_FREE_FILES = ("data/tdms/big_endian.tdms", "data/tdms/labview_structure.tdms")
NOISE_FLOOR_SUFFIXES = ("_line_db", "_um_s")


class Case(NamedTuple):
    """Recordings that are scored with one model and one set of `ScoreOptions`."""

    model_name: str
    patterns: tuple[str, ...]  # each begins with `data/` or `rigs/`
    options: dict


def build_cases():
    """Return each `Case` by the stem of its result file."""
    cases = {}
    for rpm in (600, 1800, 3000):
        cases[f"adi-{rpm}"] = Case(f"adi-{rpm}", (f"rigs/adi/{rpm:04}_*.tdms",), {"channels": ["y"], "rpm": rpm})
    cases["adi-1800-xyz"] = Case("adi-1800-xyz", ("rigs/adi/1800_*.tdms",), {"rpm": 1800})
    for bearing in ("b1", "b2", "b3", "b4"):
        cases[f"ims-{bearing}"] = Case(f"ims-{bearing}", (f"rigs/ims/{bearing}_*.tdms",), {"rpm": 2000})
    cases["compressor"] = Case("compressor", ("rigs/compressor/*.wav",), {})
    for operation in ("OP02", "OP08"):
        cases[f"cnc-{operation}"] = Case(f"cnc-{operation}", (f"rigs/cnc/*_{operation}_*.tdms",), {})
    for rpm in (600, 900, 1200):
        options = {"sample_rate_hz": 51_200, "rpm": rpm}
        cases[f"hit-{rpm}"] = Case(f"hit-{rpm}", (f"data/hit-spectraquest/*_{rpm}.mat",), options)
    for rate_khz, originals in ((12, ("105", "3001")), (48, ("174",))):
        patterns = (f"data/cwru/{rate_khz}k/*.mat", *(f"data/cwru-originals/{name}.mat" for name in originals))
        cases[f"cwru-{rate_khz}k"] = Case(f"cwru-{rate_khz}k", patterns, {"sample_rate_hz": 1000 * rate_khz})
    cases["tdms"] = Case("cwru-12k", ("data/tdms/*.tdms",), {})
    without_sample_rate = ("interleaved_time_channel", "labview_ecg_dt1", "labview_structure", "v4712_dt1")
    patterns = tuple(f"data/tdms/{name}.tdms" for name in without_sample_rate)
    cases["tdms-with-sample-rate"] = Case("cwru-12k", patterns, {"sample_rate_hz": 12_000, "unit": "g"})
    return cases


CASES = build_cases()


def flatten_row(row, file_name):
    """Convert a row of `score_files` to a dict with one scalar for each CSV column."""
    unmet_names = " ".join(value["name"] for value in row["values"] if not value["met"])
    row = row | {"file": file_name, "limits_not_met": unmet_names}
    return (
        {column: row[column] for column in TEXT_COLUMNS + COUNT_COLUMNS + FLOAT_COLUMNS}
        | {f"probability_{name}": probability for name, probability in row["probabilities"].items()}
        | {f"value_{value['name']}": value["value"] for value in row["values"]}
    )


def aggregate_rows(rows):
    """Merge the rows that have the same columns and differ only in `channel` and in floats.

    A merged row has the mean of each float. Its `channel` is the point count and a hash of the channel names.
    """
    groups = defaultdict(list)
    for row in rows:
        exact_cells = tuple(row[name] for name in TEXT_COLUMNS + COUNT_COLUMNS if name != "channel")
        groups[tuple(row), exact_cells].append(row)
    merged_rows = []
    for group in groups.values():
        digest = hashlib.sha256("\n".join(row["channel"] for row in group).encode()).hexdigest()
        float_columns = [name for name in group[0] if name not in TEXT_COLUMNS + COUNT_COLUMNS]
        means = {name: float(f"{fmean(row[name] for row in group):.9g}") for name in float_columns}
        merged_rows.append(group[0] | means | {"channel": f"mean of {len(group)} points {digest[:12]}"})
    return merged_rows


def score_case(case, directories):
    """Return the rows of `case` as they are stored: every cell is a string, and empty cells are omitted."""
    file_names = {
        str(path): f"{prefix}/{path.relative_to(directories[prefix]).as_posix()}"
        for prefix, _, pattern in (pattern.partition("/") for pattern in case.patterns)
        for path in directories[prefix].glob(pattern)
    }
    options = mskacnn.ScoreOptions(**case.options)
    rows_by_file = defaultdict(list)
    for row in mskacnn.score_files(list(file_names), MODEL_DIRECTORY / case.model_name, options):
        rows_by_file[file_names[row["file"]]].append(flatten_row(row, file_names[row["file"]]))
    return [
        {column: str(cell) for column, cell in row.items() if cell != ""}
        for _, rows in sorted(rows_by_file.items())
        for row in (aggregate_rows(rows) if len(rows) > MAX_POINTS_PER_FILE else rows)
    ]


def read_results(case_name):
    with (RESULT_DIRECTORY / f"{case_name}.csv").open(encoding="utf-8", newline="") as file:
        return [{column: cell for column, cell in row.items() if cell} for row in csv.DictReader(file)]


def write_results(case_name, rows):
    fixed_columns = TEXT_COLUMNS + COUNT_COLUMNS + FLOAT_COLUMNS
    other_columns = sorted({column for row in rows for column in row} - set(fixed_columns))
    with (RESULT_DIRECTORY / f"{case_name}.csv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, [*fixed_columns, *other_columns], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


def is_within_tolerance(file_name, column, actual, expected):
    """`actual` and `expected` are cells of `column`, or None where a row has no such cell."""
    if MODE == "exact" or column in TEXT_COLUMNS + COUNT_COLUMNS or actual is None or expected is None:
        return actual == expected
    if file_name in NOISE_FREE_FILES and column.endswith(NOISE_FLOOR_SUFFIXES):
        return math.isfinite(float(actual))
    if column.endswith("_db"):
        return math.isclose(float(actual), float(expected), rel_tol=0, abs_tol=DECIBEL_TOLERANCE)
    if column == "confidence" or column.startswith("probability_"):
        return math.isclose(float(actual), float(expected), rel_tol=0, abs_tol=PROBABILITY_TOLERANCE)
    return math.isclose(float(actual), float(expected), rel_tol=RELATIVE_TOLERANCE)


def list_points(rows):
    return [(row["file"], row.get("channel", "")) for row in rows]


@pytest.mark.parametrize("case_name", CASES)
def test_results_equal_the_pinned_results(case_name, data, rigs):
    assert MODE in ("close", "exact", "write"), f"MSKACNN_PINNED is {MODE!r}; expected close, exact or write"
    actual_rows = score_case(CASES[case_name], {"data": data, "rigs": rigs})
    assert actual_rows, f"no recording matches {CASES[case_name].patterns}"
    if MODE == "write":
        write_results(case_name, actual_rows)
    expected_rows = read_results(case_name)
    assert list_points(actual_rows) == list_points(expected_rows)
    differences = [
        f"{actual['file']} {actual.get('channel', '')}: {column} is {actual.get(column)}, pinned {expected.get(column)}"
        for actual, expected in zip(actual_rows, expected_rows, strict=True)
        for column in actual | expected
        if not is_within_tolerance(actual["file"], column, actual.get(column), expected.get(column))
    ]
    assert not differences, "\n".join([f"{len(differences)} cells differ:", *differences[:40]])


def test_every_recording_has_a_pinned_result_and_every_pinned_result_has_a_recording(data, rigs):
    recordings = {
        f"{name}/{path.relative_to(directory).as_posix()}"
        for name, directory in (("data", data), ("rigs", rigs))
        for path in directory.rglob("*")
        if path.is_file() and path.suffix not in NON_RECORDING_SUFFIXES
    }
    assert {row["file"] for case_name in CASES for row in read_results(case_name)} == recordings


def test_every_stored_model_and_result_file_belongs_to_a_case():
    assert {path.stem for path in RESULT_DIRECTORY.iterdir()} == set(CASES)
    assert {path.name for path in MODEL_DIRECTORY.iterdir()} == {case.model_name for case in CASES.values()}
