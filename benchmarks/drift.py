"""Measures drift detection: the figures in docs/measured/drift.md. It takes about 10 minutes, and needs no TensorFlow.

Parts are simulated and scored once, and long runs are drawn from them with replacement. The thresholds were chosen on
the rigs with the seeds 1 to 5, which are not used here.
"""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np

import mskacnn
from mskacnn import Bearing, PartResult, Plan, Verdict
from mskacnn.decision.values import get_definition
from mskacnn.journal.database import Journal
from mskacnn.journal.queries import Selection
from mskacnn.journal.records import Record, format_utc
from mskacnn.quality.drift import find_drift
from mskacnn.quality.drift.charts import get_min_scatter_db, to_db
from mskacnn.quality.drift.cusum import ALARM_SUM, BASELINE_SIZES, VALIDATION_PARTS, run_cusum
from mskacnn.scoring import PartSetup, PointResult, Signal
from mskacnn.scoring.part_scorer import PartScorer
from mskacnn.simulation import Part, Rig, simulate
from mskacnn.simulation.dataset import simulate_parts

RATE_HZ = 25_600
LOSS_DB = 3.0
WITHIN_PARTS = 20
STABLE_PARTS = 2000
START = datetime(2026, 10, 12, tzinfo=UTC)


class RigSetting(NamedTuple):
    bearing: str
    rpm: float
    duration_s: float
    seed: int


SETTINGS = (RigSetting("6205", 1800, 1, 101), RigSetting("6202", 3000, 1, 102), RigSetting("6203", 900, 2, 103))


class ScoredParts(NamedTuple):
    """Two disjoint sets of good parts."""

    baseline: list[PointResult]
    attenuated: list[PointResult]  # measured by a sensor that has lost LOSS_DB


def score_simulated_parts(
    directory: Path, setting: RigSetting, baseline_count: int, attenuated_count: int
) -> ScoredParts:
    rig = Rig.draw(Bearing.named(setting.bearing), rpm=setting.rpm, sample_rate_hz=RATE_HZ, seed=setting.seed)
    good = simulate_parts(
        directory / "good", rig, labels=["normal"], parts_per_class=20, duration_s=setting.duration_s, seed=setting.seed
    )
    plan = mskacnn.commission(
        directory / "model", sample_rate_hz=RATE_HZ, bearing=rig.bearing, rpm=rig.rpm, healthy=good, faults=()
    )
    signal = Signal(name="DE", sample_rate_hz=RATE_HZ, unit="g", rpm=rig.rpm, simulated=True)

    def score_part(number: int) -> PointResult:
        samples = simulate(rig, Part(), duration_s=setting.duration_s, seed=setting.seed * 100_000 + number)
        return score_point(plan, signal, samples * np.float32(10 ** (-LOSS_DB / 20) if number >= baseline_count else 1))

    points = [score_part(number) for number in range(baseline_count + attenuated_count)]
    return ScoredParts(points[:baseline_count], points[baseline_count:])


def score_point(plan: Plan, signal: Signal, samples: np.ndarray) -> PointResult:
    scorer = PartScorer(plan, PartSetup((signal,)))
    scorer.push(0, samples)
    return scorer.finish()[1].points[0]


def compute_levels(points: Sequence[PointResult]) -> dict[str, np.ndarray]:
    """Return each charted value in dB per part, with NaN where it is absent or the part is not charted."""
    units = {v.name: v.unit for point in points for v in point.values if get_definition(v.name).is_measurement}
    is_charted = np.array([point.verdict != Verdict.FAIL and not point.doubt for point in points])
    return {
        name: np.where(is_charted, to_db(np.array([point.value(name) for point in points], float), unit), np.nan)
        for name, unit in units.items()
    }


def trace_open_alarms(levels_db: dict[str, np.ndarray]) -> np.ndarray:
    """Return, for each part, whether `find_drift` would show an open alarm right after it."""
    is_open = np.zeros(len(levels_db["rms"]), bool)
    for name, with_gaps in levels_db.items():
        present = np.flatnonzero(np.isfinite(with_gaps))
        ends = [*(size + VALIDATION_PARTS - 1 for size in BASELINE_SIZES[1:]), len(present)]  # per baseline size
        for start, end in zip([0, *ends], ends, strict=False):
            if start < len(present):
                sums = run_cusum(with_gaps[present[:end]], get_min_scatter_db(name)).sums
                indexes = np.arange(len(sums))
                opened, closed = (np.maximum.accumulate(indexes * mask) for mask in (sums >= ALARM_SUM, sums == 0))
                for index in start + np.flatnonzero((opened > closed)[start:]):
                    is_open[present[index] : present[index + 1] if index + 1 < len(present) else None] = True
    return is_open


def select_rows(levels_db: dict[str, np.ndarray], rows: np.ndarray) -> dict[str, np.ndarray]:
    return {name: column[rows] for name, column in levels_db.items()}


def count_alarms(is_open: np.ndarray) -> int:
    return int((is_open[1:] & ~is_open[:-1]).sum())


def simulate_false_alarms(parts: ScoredParts, run_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return the number of alarms in each of `run_count` stable runs of one point."""
    levels_db = compute_levels(parts.baseline)
    draws = rng.integers(len(parts.baseline), size=(run_count, STABLE_PARTS))
    return np.array([count_alarms(trace_open_alarms(select_rows(levels_db, rows))) for rows in draws])


def simulate_delays(parts: ScoredParts, onset: int, run_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return each run's detection delay in parts, for a loss after `onset` baseline parts; inf if it is over 100."""
    levels_db, baseline_count = compute_levels(parts.baseline + parts.attenuated), len(parts.baseline)
    draws = np.hstack(
        [
            rng.integers(baseline_count, size=(run_count, onset)),
            baseline_count + rng.integers(len(parts.attenuated), size=(run_count, 100)),
        ]
    )
    traces = [trace_open_alarms(select_rows(levels_db, rows))[onset:] for rows in draws]
    return np.array([is_open.argmax() + 1 if is_open.any() else np.inf for is_open in traces])


def simulate_ramp_losses_db(
    parts: ScoredParts, part_count: int, run_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return each run's loss at the first alarm, while `rms` falls linearly by `LOSS_DB` over `part_count` parts."""
    levels_db, loss_db = compute_levels(parts.baseline)["rms"], np.linspace(0, LOSS_DB, part_count)
    traces = [trace_open_alarms({"rms": rng.choice(levels_db, part_count) - loss_db}) for _ in range(run_count)]
    return np.array([loss_db[is_open.argmax()] if is_open.any() else np.inf for is_open in traces])


def build_record(number: int, points: Sequence[PointResult], **columns: str) -> Record:
    """Return the record of an attempt that starts `number` minutes after `START`."""
    started_utc = format_utc(START + timedelta(minutes=number))
    defaults = {"serial": f"SN{number}", "station": "L1", "model": "m", "model_sha256": "a", "doubt": ""}
    record = Record(**{"part_id": f"id{number}", "started_utc": started_utc, **defaults, **columns})
    record.set_result(PartResult(record.serial, tuple(points)))
    return record


def simulate_journal_delay(parts: ScoredParts, onset: int, rng: np.random.Generator) -> tuple[float, int]:
    """Return the detection delay through a journal and `find_drift`, and the error of the estimated onset, in parts."""
    with closing(Journal(None)) as journal:
        for number in range(onset + 100):
            pool = parts.baseline if number < onset else parts.attenuated
            journal.write(build_record(number, [pool[rng.integers(len(pool))]]))
            if number >= onset and (alarms := find_drift(journal, Selection()).alarms):
                return number - onset + 1, int(alarms[0].since.serial.removeprefix("SN")) - onset
    return np.inf, 0


def run_experiments(scratch: Path) -> Iterator[str]:
    for setting in SETTINGS:
        parts = score_simulated_parts(scratch / str(setting.seed), setting, 2000, 500)
        rng = np.random.default_rng(setting.seed)
        yield f"Simulated: {setting.bearing} at {setting.rpm:g} rpm, {setting.duration_s:g} s"
        for onset in (300, 40):
            delays = simulate_delays(parts, onset, 1000, rng)
            yield (
                f"  {LOSS_DB:g} dB lost after {onset} parts: found within {WITHIN_PARTS} in "
                f"{np.mean(delays <= WITHIN_PARTS):.1%} of 1,000 runs, median {np.median(delays):g}, "
                f"most {delays.max():g}"
            )
        delays, errors = np.array([simulate_journal_delay(parts, 400, rng) for _ in range(50)]).T
        yield (
            f"  through a journal: {np.sum(delays <= WITHIN_PARTS)} of 50, median {np.median(delays):g}; "
            f"the first part is named within 3 in {np.sum(np.abs(errors) <= 3)}"
        )
        counts = simulate_false_alarms(parts, 900, rng)
        for points, totals in ((1, counts), (3, counts.reshape(-1, 3).sum(axis=1))):
            yield (
                f"  false alarms in {STABLE_PARTS:,} parts, {points} independent point(s): mean {totals.mean():.2f}; "
                f"over one in {np.mean(totals > 1):.1%} of {len(totals)} runs, most {totals.max()}"
            )
        alarm_count = count_alarms(trace_open_alarms(compute_levels(parts.baseline)))
        yield f"  in the {len(parts.baseline):,} parts as scored: {alarm_count}"
        losses_db = simulate_ramp_losses_db(parts, 2000, 200, rng)
        yield f"  a ramp of 2,000 parts: median {np.median(losses_db):.1f} dB at the alarm, most {losses_db.max():.1f}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        for line in run_experiments(Path(directory)):
            print(line, flush=True)
