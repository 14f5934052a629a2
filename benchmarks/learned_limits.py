"""Limits that are learned from many good parts: on real machines, beside a baseline, and on a simulated line."""

import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy.signal import welch
from sklearn.covariance import LedoitWolf
from sklearn.model_selection import KFold

import mskacnn
from mskacnn import Bearing, Scorer, Verdict
from mskacnn.decision import learner
from mskacnn.recordings import ManifestRow, Recording, open_recordings, read_manifest, write_tdms
from mskacnn.simulation import Part, Rig, simulate
from rigs import print_counts

BASELINE_BANDS, BASELINE_DEVIATIONS = 46, 3.5
# The learner's settings that are searched with one machine left out.
CHOICES = {"_SHAPE_FLOOR_DB": (0.5, 1.0), "_DISTANCE_BUDGET": (0.5, 0.75), "_SHAPE_PRIOR_DEVIATIONS": (4.0, 5.5)}
SIMULATED_RATE_HZ, SIMULATED_S = 12_800, 1.3


class MachineProtocol(NamedTuple):
    """Repeated recordings of a few machines, which stand in for a line of similar parts."""

    rig: str
    good: list[ManifestRow]
    tests: list[ManifestRow]
    rate_hz: float


def list_machine_protocols(data: Path) -> Iterator[MachineProtocol]:
    for rig, filters, rate_hz in (
        ("compressor", [], 50_000),
        *(("cnc", [f"operation={operation}"], 2000) for operation in ("OP02", "OP08")),
    ):
        good, tests = (
            read_manifest(data.parent / "rigs" / rig / "manifest.csv", [*filters, f"role={role}"])
            for role in ("commission", "test")
        )
        for count in (20, 100):
            yield MachineProtocol(f"{rig} from {count}", good[:count], tests, rate_hz)


def count_outcomes(tests: Sequence[ManifestRow], verdicts: Sequence[Verdict]) -> Counter[str]:
    pairs = zip(tests, verdicts, strict=True)
    return Counter(f"{'good' if row.label == 'normal' else 'faulty'} {verdict.word}" for row, verdict in pairs)


def score_with_product(protocol: MachineProtocol) -> Counter[str]:
    with tempfile.TemporaryDirectory() as directory:
        paths = [row.path for row in protocol.good]
        plan = mskacnn.commission(Path(directory, "model"), sample_rate_hz=protocol.rate_hz, healthy=paths, faults=())
    return count_outcomes(protocol.tests, [mskacnn.score_part(row.path, plan).verdict for row in protocol.tests])


def score_with_baseline(
    good: Sequence[ManifestRow], tests: Sequence[ManifestRow], channels: Sequence[str] = ()
) -> Counter[str]:
    """Threshold the Mahalanobis distance of log energies in bands of 1/6 octave, with Ledoit-Wolf shrinkage."""

    def compute_features(row: ManifestRow) -> np.ndarray:
        features = []
        for recording in open_recordings(row.path, channels=channels).recordings:
            frequencies_hz, powers = welch(recording.read(), recording.sample_rate_hz, nperseg=8192)
            edges_hz = recording.sample_rate_hz / 2 * 2 ** (np.arange(-BASELINE_BANDS, 1) / 6)
            features += [np.log(np.histogram(frequencies_hz, edges_hz, weights=powers)[0] + 1e-30)]
        return np.concatenate(features)

    fitted, tested = (np.array([compute_features(row) for row in rows]) for rows in (good, tests))
    splits = KFold(min(len(fitted), 10)).split(fitted)
    distances = np.log(np.concatenate([LedoitWolf().fit(fitted[a]).mahalanobis(fitted[b]) for a, b in splits]))
    limit = np.median(distances) + BASELINE_DEVIATIONS * 1.4826 * np.median(np.abs(distances - np.median(distances)))
    is_passed = np.log(LedoitWolf().fit(fitted).mahalanobis(tested)) <= limit
    return count_outcomes(tests, [Verdict.PASS if passed else Verdict.FAIL for passed in is_passed])


def sum_by_rig(protocols: Sequence[MachineProtocol], counts: Sequence[Counter[str]]) -> dict[str, Counter[str]]:
    totals: dict[str, Counter[str]] = {}
    for protocol, count in zip(protocols, counts, strict=True):
        totals.setdefault(protocol.rig, Counter()).update(count)
    return totals


def print_machine_outcomes(data: Path) -> None:
    protocols = list(list_machine_protocols(data))
    baseline = sum_by_rig(protocols, [score_with_baseline(protocol.good, protocol.tests) for protocol in protocols])
    for rig, count in sum_by_rig(protocols, [*map(score_with_product, protocols)]).items():
        print_counts(rig, count)
        print_counts("  the baseline", baseline[rig])


def print_machines_left_out(data: Path) -> None:
    """Choose the learner's settings on one set, by the fewest wrong verdicts, and test that choice on the other."""
    protocols, results = list(list_machine_protocols(data)), {}
    for choice in product(*CHOICES.values()):
        with mock.patch.multiple(learner, **dict(zip(CHOICES, choice, strict=True))):
            results[choice] = sum_by_rig(protocols, [*map(score_with_product, protocols)])
    for rig in dict.fromkeys(protocol.rig for protocol in protocols):
        error_counts = {
            choice: sum(
                count["good retest"] + count["good fail"] + count["faulty pass"]
                for other, count in totals.items()
                if other.split()[0] != rig.split()[0]
            )
            for choice, totals in results.items()
        }
        best = min(error_counts, key=error_counts.__getitem__)
        print_counts(f"{rig} {best}", results[best][rig])


def print_simulated_false_rejects() -> None:
    """Commission three points on 400 simulated good parts for each target, and score 2,000 others."""
    bearing = Bearing.named("6205")
    rigs = {
        f"point{seed}": Rig.draw(bearing, rpm=1800, sample_rate_hz=SIMULATED_RATE_HZ, seed=seed)
        for seed in (11, 12, 13)
    }

    def simulate_part(number: int) -> dict[str, np.ndarray]:
        seeds = range(100_000 + 3 * number, 100_003 + 3 * number)
        return {
            name: simulate(rigs[name], Part(), duration_s=SIMULATED_S, seed=seed)
            for name, seed in zip(rigs, seeds, strict=True)
        }

    with tempfile.TemporaryDirectory() as name:
        (good := Path(name, "good")).mkdir()
        for number in range(400):
            signals = simulate_part(number).items()
            recordings = [
                Recording.from_samples(samples, SIMULATED_RATE_HZ, channel=point, unit="g")
                for point, samples in signals
            ]
            write_tdms(good / f"{number}.tdms", recordings)
        settings = {"sample_rate_hz": SIMULATED_RATE_HZ, "healthy": good, "faults": (), "bearing": bearing, "rpm": 1800}
        plans = {
            percent: mskacnn.commission(Path(name, str(percent)), false_reject_percent=percent, **settings)
            for percent in (0.5, 1, 5)
        }
    counts: dict[float, Counter[str]] = {percent: Counter() for percent in plans}
    for signals in map(simulate_part, range(400, 2400)):
        for percent, plan in plans.items():
            verdicts = set()
            for point in plan.points:
                (scorer := Scorer(point.model)).push(signals[point.name])
                verdicts.add(scorer.finish()[1].verdict)
            counts[percent]["good pass" if verdicts == {Verdict.PASS} else "good rejected"] += 1
    for percent, count in counts.items():
        print(f"  target {percent:g}%: {count['good rejected'] / count.total():.2%} of {count.total():,} are rejected")
