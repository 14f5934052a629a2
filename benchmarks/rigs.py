"""The real rigs: which recordings commission a model, which test it, and the verdict of each decision route."""

from collections import Counter
from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

import harness  # noqa: F401
import mskacnn
from mskacnn import Bearing, ReadOptions, Scorer, Verdict
from mskacnn.decision.faults import UNKNOWN_FAULT
from mskacnn.decision.values import DEFINITIONS
from mskacnn.engine import Model
from mskacnn.recordings import ManifestRow, read_manifest
from mskacnn.scoring.point_values import decide_point

IGNORED_VALUES = {"both": (), "network": ("_score",), "lines": ("log_odds", "fault_window_fraction")}  # by suffix
ROUTES = (*IGNORED_VALUES, "graph")
# These show no fault line on any axis, so they may pass.
WITHOUT_LINES = ("_LBF_", "0600_LOR_GS_BaLo_WA_00", "1800_LOR_GS_BaLo_WA_00")


class LabelledSignal(NamedTuple):
    name: str
    label: str
    samples: np.ndarray
    rpm: float  # as stated


class ScoredSignal(NamedTuple):
    scorer: Scorer
    window_reasons: list[int]


class Outcome(NamedTuple):
    verdict: Verdict
    fault: str


@dataclass(frozen=True)
class Protocol:
    """One commissioning on a rig, and the recordings that test it."""

    name: str
    bearing: Bearing
    rpm: float | tuple[float, float]
    rate_hz: float
    manifest: Path
    good_filters: tuple[str, ...] | None  # conditions on the manifest's rows, like `test_filters`
    test_filters: tuple[str, ...]
    models_directory: Path
    channels: tuple[str, ...] = ()
    seed: int = 0

    @property
    def rig(self) -> str:
        return self.name.split("-")[0]

    @cached_property
    def plan(self) -> mskacnn.Plan:
        if not (directory := self.models_directory / self.name).exists():
            mskacnn.commission(
                directory,
                bearing=self.bearing,
                rpm=self.rpm,
                sample_rate_hz=self.rate_hz,
                healthy=[self.manifest] if self.good_filters else [],
                where=self.good_filters or (),
                seed=self.seed,
                options=ReadOptions(channels=self.channels),
            )
        return mskacnn.load_plan(directory)

    @property
    def model(self) -> Model:
        return self.plan.models[0]

    @cached_property
    def rows(self) -> list[ManifestRow]:
        fitted = read_manifest(self.manifest, self.good_filters) if self.good_filters else []
        return [row for row in read_manifest(self.manifest, self.test_filters) if row not in fitted]

    @cached_property
    def tests(self) -> list[LabelledSignal]:
        options = ReadOptions(channels=self.channels)
        return [
            LabelledSignal(row.path.stem, row.label, row.load_recording(options).read(), row.rpm or 0.0)
            for row in self.rows
        ]

    def score(self, samples: np.ndarray, rpm: float | None = None) -> ScoredSignal:
        scorer = Scorer(self.model, sample_rate_hz=self.rate_hz, rpm=rpm)
        windows = scorer.push(samples) + scorer.finish()[0]
        return ScoredSignal(scorer, [window.reason for window in windows])


def list_protocols(data: Path, models: Path) -> Iterator[Protocol]:
    adi, ims = (data.parent / "rigs" / name / "manifest.csv" for name in ("adi", "ims"))
    cwru, hit, bearing_6205 = (
        data / "cwru" / "manifest-12k.csv",
        data / "hit-spectraquest" / "manifest.csv",
        Bearing.named("6205"),
    )
    for rpm in (600, 1800, 3000):
        roles = ((f"rpm={rpm}", f"role={role}") for role in ("commission", "test"))
        yield Protocol(f"adi-{rpm}", Bearing(8, 7.94, 33.5), rpm, 20_000, adi, *roles, models, ("y",))
    for test_bearing in (names := ("b1", "b2", "b3", "b4")):
        good = ("label=normal", f"bearing={','.join(name for name in names if name != test_bearing)}")
        rollers = Bearing(16, 8.407, 71.5, 15.17, rollers=True)
        yield Protocol(f"ims-{test_bearing}", rollers, 2000, 20_480, ims, good, (f"bearing={test_bearing}",), models)
    yield Protocol(
        "cwru", bearing_6205, (1720, 1800), 12_000, cwru, ("label=normal", "load_hp=0,1"), ("standard=yes",), models
    )
    for rpm in (600, 900, 1200):
        yield Protocol(f"hit-{rpm}", bearing_6205, rpm, 51_200, hit, None, (f"rpm={rpm}",), models)


def decide_by_route(scored: ScoredSignal, route: str = "both") -> Outcome:
    """Decide by one of `ROUTES`. `network` and `lines` switch the other's limits off, and `graph` counts windows."""
    scorer, reasons = scored
    if route == "graph":
        from counting_rule import apply_counting_rule  # from the tests, whose directory `harness` adds to the path

        verdict = apply_counting_rule(reasons, scorer.model.metadata.rule)
        return Outcome(verdict, scorer.statistics.evidence.most_likely_fault[0] if verdict == Verdict.FAIL else "")
    conditions = copy(scorer.conditions)
    conditions.limits = dict.fromkeys((name for name in DEFINITIONS if name.endswith(IGNORED_VALUES[route])), "off")
    result = decide_point(conditions, scorer.statistics, scorer.capture, scorer.position_s)
    return Outcome(result.verdict, result.fault)


def classify_outcome(name: str, label: str, verdict: Verdict, fault: str) -> Counter[str]:
    """Count one recording in its outcome categories, such as `faulty fail` and `race named`."""
    is_named = fault not in ("", UNKNOWN_FAULT)
    if label == "normal":
        return Counter([f"good {verdict.word}"] + ["good named"] * is_named)
    is_excused = verdict == Verdict.PASS and any(part in name for part in WITHOUT_LINES)
    naming = "misnamed" if fault != label else "race named" if label.endswith("race") else "ball named"
    return Counter(["faulty pass, without lines" if is_excused else f"faulty {verdict.word}"] + [naming] * is_named)


def print_counts(title: str, counts: Counter[str]) -> None:
    print(f"  {title:22}", ", ".join(f"{outcome} {count:.3g}" for outcome, count in sorted(counts.items())), flush=True)
