"""The experiments' data: CWRU's ten standard conditions at four loads, a second rig, and simulated substitutes."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import numpy as np

from mskacnn.bearings import CLASSES, IMPACT_FAULTS, NORMAL, Bearing
from mskacnn.errors import RecordingError
from mskacnn.files import is_directory
from mskacnn.recordings import ManifestRow, read_manifest
from mskacnn.recordings.convert import write_cwru_manifest
from mskacnn.simulation import Part, Rig, simulate
from mskacnn.simulation.parts import PAPER_SIZE_ERRORS_UM
from mskacnn.training import Example, load_examples
from mskacnn.training.front_end import BAND_FRACTION, apply_front_end, design_front_end

BEARING = Bearing.named("6205")  # on both rigs
LOW_RATE_HZ, HIGH_RATE_HZ = 12_000, 48_000
LOADS_HP = (0, 1, 2, 3)
SIZES_MILS = (7, 14, 21)
_OTHER_RIG = "hit-spectraquest"
_RPM_BY_LOAD_HP = (1797, 1772, 1750, 1730)


def compute_digest(description: Any) -> str:
    return hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()[:24]


def limit_band(example: Example) -> Example:
    """Low-pass `example`, since at the top of the band CWRU's healthy and faulty files differ only by recorder."""
    front_end = design_front_end(decimation=1, band_fraction=BAND_FRACTION)
    return replace(example, samples=apply_front_end(front_end, example.samples)[0])


class LabelledWindows(NamedTuple):
    samples: np.ndarray  # [n, time]
    labels: np.ndarray  # class indices
    rpm: np.ndarray  # NaN if unknown


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    examples: Sequence[Example] = field(repr=False)

    @cached_property
    def fingerprint(self) -> str:
        keys = [(e.compute_fingerprint(), e.label, float(e.sample_rate_hz), e.rpm) for e in self.examples]
        return compute_digest(keys)

    def split_by_time(self, early_fraction: float) -> tuple[Dataset, Dataset]:
        splits = [(example, round(early_fraction * len(example.samples))) for example in self.examples]
        return (
            Dataset(f"{self.name}, early", [example.slice_samples(0, split) for example, split in splits]),
            Dataset(f"{self.name}, late", [example.slice_samples(split) for example, split in splits]),
        )

    def sample_windows(
        self, classes: Sequence[str], sample_rate_hz: float, length: int, per_class: int
    ) -> LabelledWindows:
        """Return about `per_class` windows of each class, evenly spaced, and at least one from each recording."""
        recording_counts = Counter(example.label for example in self.examples)
        rows = []
        for example in self.examples:
            if example.label not in classes:
                continue
            limited = limit_band(example) if example.sample_rate_hz < BAND_FRACTION * sample_rate_hz else example
            samples = limited.convert_to(sample_rate_hz, None).samples
            count = math.ceil(per_class / recording_counts[example.label])
            starts = np.unique(np.linspace(0, len(samples) - length, count).astype(int))
            label_index = classes.index(example.label)
            rows += [(samples[start : start + length], label_index, example.rpm or np.nan) for start in starts]
        return LabelledWindows(*map(np.array, zip(*rows, strict=True)))


class Condition(NamedTuple):
    label: str
    size_mils: int
    load_hp: int


def list_conditions(loads_hp: Iterable[int] = LOADS_HP, sizes_mils: Iterable[int] = SIZES_MILS) -> list[Condition]:
    """Return, for each load, the healthy condition and every fault at every size."""
    kinds = [(NORMAL, 0), *product(IMPACT_FAULTS, sizes_mils)]
    return [Condition(*kind, load_hp) for load_hp, kind in product(loads_hp, kinds)]


@dataclass(frozen=True)
class Corpus:
    """All recordings that the experiments use."""

    recordings: dict[tuple[Condition, int], Example]  # by condition and sample rate
    other_rig: Dataset | None
    simulated: bool = False

    def choose_rate_hz(self, loads_hp: Sequence[int], sizes_mils: Sequence[int] = SIZES_MILS) -> int:
        """Return the papers' 48 kHz if all of these conditions were recorded at that rate, else 12 kHz."""
        keys = {(condition, HIGH_RATE_HZ) for condition in list_conditions(loads_hp, sizes_mils)}
        return HIGH_RATE_HZ if keys <= self.recordings.keys() else LOW_RATE_HZ

    def select_cwru(
        self,
        loads_hp: Sequence[int],
        sizes_mils: Sequence[int] = SIZES_MILS,
        *,
        rate_hz: int = LOW_RATE_HZ,
        class_per_size: bool = False,
    ) -> Dataset:
        """Return these conditions at `rate_hz`, resampling those that exist only at 48 kHz (the healthy originals)."""
        examples = []
        for condition in list_conditions(loads_hp, sizes_mils):
            example = self.recordings.get((condition, rate_hz)) or self.recordings[condition, HIGH_RATE_HZ]
            if class_per_size and condition.size_mils:
                example = replace(example, label=f"{condition.label}_{condition.size_mils:03}")
            examples.append(example.convert_to(rate_hz, None))
        name = f"{_format_range(sizes_mils)} mil, {_format_range(loads_hp)} hp, {rate_hz // 1000} kHz"
        return Dataset(f"{name}, ten classes" if class_per_size else name, examples)


def _format_range(values: Sequence[int]) -> str:
    return f"{values[0]}-{values[-1]}" if len(values) > 1 else str(values[0])


def load_corpus(directory: Path) -> Corpus:
    """Load CWRU's originals or `cwru/manifest-*.csv`, and any other rig. Raise `RecordingError` if some are missing."""
    if not is_directory(directory):
        raise RecordingError(f"{directory}: is not a directory. Give --data the directory of CWRU's .mat files.")
    with TemporaryDirectory() as temporary_directory:
        manifests = sorted(directory.glob("cwru/manifest-*.csv")) or sorted(directory.glob("manifest-*.csv"))
        if not manifests:
            manifests = [Path(temporary_directory) / "originals.csv"]
            write_cwru_manifest(directory, manifests[0])
        rows = [row for manifest in manifests for row in read_manifest(manifest, ["standard=yes"])]
        recordings = {
            (_parse_condition(row), round(example.sample_rate_hz)): example
            for row, example in zip(rows, load_examples(rows), strict=True)
        }
    _check_complete(directory, {condition for condition, rate in recordings if rate in (LOW_RATE_HZ, HIGH_RATE_HZ)})
    other = directory / _OTHER_RIG
    return Corpus(recordings, Dataset(_OTHER_RIG, load_examples(read_manifest(other))) if is_directory(other) else None)


def _parse_condition(row: ManifestRow) -> Condition:
    try:
        return Condition(row.label, round(1000 * float(row.columns["fault_size_in"])), int(row.columns["load_hp"]))
    except (KeyError, ValueError) as error:
        raise RecordingError(
            f"{row.origin}: needs numbers in fault_size_in and load_hp. Regenerate it with `mskacnn cwru-manifest`."
        ) from error


def _check_complete(directory: Path, present: set[Condition]) -> None:
    required = list_conditions()
    if missing := [condition for condition in required if condition not in present]:
        names = "; ".join(
            f"{label} {size_mils} mil at {load_hp} hp" if size_mils else f"{label} at {load_hp} hp"
            for label, size_mils, load_hp in missing[:5]
        )
        raise RecordingError(
            f"{directory}: lacks {len(missing)} of the {len(required)} CWRU recordings needed, such as {names}. "
            "Add the healthy files, and the drive-end faults of 7, 14 and 21 mil (outer race at 6:00) at 0 to 3 hp."
        )


def _simulate_example(name: str, rig: Rig, part: Part, duration_s: float, seed: int) -> Example:
    samples = simulate(rig, part, duration_s=duration_s, seed=seed)
    return Example(name, part.label, samples, rig.sample_rate_hz, bearing=name, rpm=rig.rpm, simulated=True)


def simulate_set_a(parts_per_class: int) -> tuple[Dataset, Dataset]:
    """Return disjoint training and test parts, on a rig with the MSKACNN paper's bearing, speed and sample rate."""
    rig = Rig.draw(Bearing.named("6202"), rpm=1500, sample_rate_hz=48_128)
    seeds, rng = count(), np.random.default_rng(0)

    def simulate_dataset(name: str) -> Dataset:
        examples = []
        for label, index in product(CLASSES, range(parts_per_class)):
            part = Part(label, rng.uniform(5, 15), PAPER_SIZE_ERRORS_UM[index % len(PAPER_SIZE_ERRORS_UM)])
            examples.append(_simulate_example(f"{name} {label} {index}", rig, part, duration_s=0.5, seed=next(seeds)))
        return Dataset(name, examples)

    return simulate_dataset("Set A (simulated)"), simulate_dataset("Set A (simulated), other parts")


def simulate_other_rig() -> Dataset:
    rig = Rig.draw(BEARING, rpm=1200, sample_rate_hz=LOW_RATE_HZ, seed=2)
    labels = enumerate((NORMAL, "inner_race", "outer_race") * 3)
    examples = [_simulate_example(f"{label} {seed}", rig, Part(label), 2, seed) for seed, label in labels]
    return Dataset("a simulated rig", examples)


def simulate_corpus() -> Corpus:
    """Return short simulated recordings of every CWRU condition, with 48 kHz at 0 hp only."""
    recordings = {}
    for seed, condition in enumerate(list_conditions()):
        label, size_mils, load_hp = condition
        name, part = f"{label} {size_mils:03}", Part(label, fault_db=8 + size_mils / 2)
        for rate_hz in (LOW_RATE_HZ,) if load_hp else (LOW_RATE_HZ, HIGH_RATE_HZ):
            rig = Rig.draw(BEARING, rpm=_RPM_BY_LOAD_HP[load_hp], sample_rate_hz=rate_hz, seed=1)
            recordings[condition, rate_hz] = _simulate_example(name, rig, part, 18_000 / rate_hz, seed)
    return Corpus(recordings, None, simulated=True)
