"""Experiments beyond the papers: load transfer, noise, another rig, one-class batches and unseen bearings."""

from collections.abc import Sequence
from itertools import permutations

from mskacnn.papers.datasets import LOADS_HP, SIZES_MILS, Dataset, simulate_other_rig
from mskacnn.papers.image_paper import build_rotation_table
from mskacnn.papers.layout import Section, Table
from mskacnn.papers.trials import PAPER_NETWORKS, TITLES, Adaptation, Study, Trial
from mskacnn.training.examples import split_bearing_folds

_METHODS = (*PAPER_NETWORKS, "image-cnn", "forest", "default")
_LOADED_HP = (1, 2, 3)
_SNRS_DB = range(-4, 11, 2)
_ADAPTATIONS: dict[str, Adaptation | None] = {"No AdaBN": None, "Classes mixed": "mixed", "One class": "one-class"}


def build_section(study: Study) -> Section:
    early, late = study.corpus.select_cwru(_LOADED_HP).split_by_time(2 / 3)
    return Section(
        "What neither paper tests",
        "CWRU at 12 kHz. The default recipe trains MSKACNN, and the other networks train as their papers say. "
        "CWRU has one healthy bearing, so that class can be split only by load or time.",
        [
            _build_loads_table(study, ("wdcnn", "mskacnn", "forest", "default"), class_per_size=False),
            _build_loads_table(study, ("forest", "default"), class_per_size=True),
            _build_noise_table(study, early, late),
            _build_unseen_bearings_table(study),
            _build_other_rig_table(study, early),
            _build_one_class_table(study, early, late),
            build_rotation_table(study),
        ],
    )


def _build_loads_table(study: Study, methods: Sequence[str], *, class_per_size: bool) -> Table:
    by_load = {load_hp: study.corpus.select_cwru([load_hp], class_per_size=class_per_size) for load_hp in _LOADED_HP}
    classes = "ten" if class_per_size else "four"
    return Table(
        f"loads-{classes}-classes",
        f"Other loads, {classes} classes",
        "From one load in hp to another, with no data from the target. The bearings are the same.",
        {
            TITLES[method]: {
                f"{source}→{target}": study.plan_trials(method, by_load[source], by_load[target])
                for source, target in permutations(_LOADED_HP, 2)
            }
            for method in methods
        },
        with_mean=True,
    )


def _build_noise_table(study: Study, early: Dataset, late: Dataset) -> Table:
    levels_db = {f"{snr_db} dB": snr_db for snr_db in _SNRS_DB} | {"No noise": None}
    return Table(
        "noise",
        "White noise",
        "Four classes at 1-3 hp. Trained on the first two thirds of each recording, and tested on the last third.",
        {
            TITLES[method]: {name: study.plan_trials(method, early, late, snr_db=db) for name, db in levels_db.items()}
            for method in _METHODS
        },
    )


def _build_unseen_bearings_table(study: Study) -> Table:
    splits = split_bearing_folds(study.corpus.select_cwru(LOADS_HP).examples)
    folds = [
        (Dataset(f"all but {size_mils} mil", training), Dataset(f"{size_mils} mil", test))
        for size_mils, (training, test) in zip(SIZES_MILS, splits, strict=True)
    ]

    def build_row(method: str) -> dict[str, list[Trial]]:
        """Return the cells of `method`. Successive repeats hold out successive fault sizes."""
        by_size = {
            test.name: study.plan_trials(method, training, test)[index :: len(folds)]
            for index, (training, test) in enumerate(folds)
        }
        return by_size | {"All": [trial for trials in by_size.values() for trial in trials]}

    return Table(
        "unseen-bearings",
        "Unseen bearings",
        "Four classes at 0-3 hp. Each repeat leaves out the next fault size, and the last third of the healthy files.",
        {TITLES[method]: build_row(method) for method in (*_METHODS, "default-simulation", "default-no-simulation")},
    )


def _build_other_rig_table(study: Study, source: Dataset) -> Table:
    rig = study.corpus.other_rig or simulate_other_rig()
    return Table(
        "other-rig",
        "Another rig",
        f"The models of the noise table, on {rig.name}: healthy, inner race and outer race. Guessing gives 33.",
        {TITLES[method]: {"Measured": study.plan_trials(method, source, rig)} for method in _METHODS},
    )


def _build_one_class_table(study: Study, early: Dataset, late: Dataset) -> Table:
    return Table(
        "one-class-adabn",
        "AdaBN on one-class batches",
        "The models of the noise table that have batch norm. On a production line, a batch is one bearing.",
        {
            TITLES[method]: {
                name: study.plan_trials(method, early, late, adaptation=mode) for name, mode in _ADAPTATIONS.items()
            }
            for method in (*PAPER_NETWORKS, "default")
        },
    )
