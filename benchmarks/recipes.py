"""Trains on ADI's heavy faults, and tests on its light ones: the figures in docs/measured/papers.md.

They are other bearings. The one good bearing is split by recording. It takes about 8 minutes.
"""

from dataclasses import replace
from pathlib import Path

import click
import numpy as np

from mskacnn import Bearing, ReadOptions
from mskacnn.recordings import read_manifest
from mskacnn.training import RECIPES, Example, Physics, TrainingOptions, load_examples, train_network
from mskacnn.training.trainer import compute_window_confusion

SPEEDS_RPM = (600, 1800, 3000)


def build_variants(rpm: float) -> dict[str, TrainingOptions]:
    without_faults = replace(RECIPES["robust"], finds_fault_rates=False)
    return {
        "default": TrainingOptions(),
        "given the bearing": TrainingOptions(physics=Physics(Bearing(8, 7.94, 33.5), (rpm, rpm))),
        "no simulated faults": TrainingOptions(recipe=without_faults),
        "no shipped weights either": TrainingOptions(
            recipe=replace(without_faults, starts_pretrained=False, max_epochs=30)
        ),
    }


@click.command(help=__doc__)
@click.option("--data", type=click.Path(exists=True, path_type=Path), required=True, help="As for verdicts.py.")
def main(data: Path) -> None:
    def load_selection(*where: str) -> list[Example]:
        rows = read_manifest(data.resolve().parent / "rigs" / "adi" / "manifest.csv", where)
        return load_examples(rows, ReadOptions(channels=("y",)))

    recalls: dict[str, list[np.ndarray]] = {}
    for rpm in SPEEDS_RPM:
        heavy = load_selection(f"rpm={rpm}", "role=commission") + load_selection(f"rpm={rpm}", "bearing=HBF,HIR,HOR")
        light = load_selection(f"rpm={rpm}", "role=test", "bearing=GoB,LBF,LIR,LOR")
        for name, options in build_variants(rpm).items():
            confusion = compute_window_confusion(trained := train_network(heavy, options), light)
            recalls.setdefault(name, []).append(100 * confusion.diagonal() / confusion.sum(axis=1))
    for name, by_speed in recalls.items():
        by_class = dict(zip(trained.metadata.classes, np.mean(by_speed, axis=0).round().tolist(), strict=True))
        print(f"{name}: {np.mean(by_speed):.1f}, by speed {np.mean(by_speed, axis=1).round(1)}, {by_class}")


if __name__ == "__main__":
    main()
