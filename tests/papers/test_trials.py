import json
from dataclasses import replace

import numpy as np
import pytest

from mskacnn.errors import OutputError
from mskacnn.papers import CAPPED, QUICK, UNCAPPED, extra_experiments, image_paper
from mskacnn.papers.datasets import Dataset, simulate_corpus, simulate_set_a
from mskacnn.papers.layout import Section, Table
from mskacnn.papers.run import format_cell, write_report
from mskacnn.papers.store import TrialStore
from mskacnn.papers.trials import Study
from mskacnn.training import Example


@pytest.fixture(scope="module")
def study():
    return Study(simulate_corpus(), CAPPED, repeats=3)


def find_table(section, name):
    return next(part for part in section.parts if getattr(part, "name", None) == name)


def has_common_samples(first, second):
    return any(np.shares_memory(a.samples, b.samples) for a in first.examples for b in second.examples)


def test_key_depends_on_samples_labels_recipe_seed_and_evaluation(study):
    source, target = study.corpus.select_cwru([1]), study.corpus.select_cwru([3])
    first, *others = source.examples
    trial, next_repeat, _ = study.plan_trials("wdcnn", source, target)
    changed = [
        next_repeat,
        study.plan_trials("mskacnn", source, target)[0],
        study.plan_trials("wdcnn", Dataset("", [replace(first, samples=-first.samples), *others]), target)[0],
        study.plan_trials("wdcnn", Dataset("", [replace(first, label="ball"), *others]), target)[0],
        study.plan_trials("wdcnn", source, study.corpus.select_cwru([2]))[0],
        study.plan_trials("wdcnn", source, target, snr_db=0)[0],
        study.plan_trials("wdcnn", source, target, adaptation="mixed")[0],
        *(replace(study, budget=budget).plan_trials("wdcnn", source, target)[0] for budget in (QUICK, UNCAPPED)),
    ]
    assert len({candidate.key for candidate in [trial, *changed]}) == 1 + len(changed)
    renamed = Dataset("elsewhere", [replace(example, name="moved") for example in source.examples])
    assert study.plan_trials("wdcnn", renamed, target)[0].key == trial.key


def test_keys_match_those_of_stored_trials(study):
    """Renaming a field of `TrainingOptions`, or of anything in it, would invalidate every stored trial."""
    dataset = Dataset("", [Example("", "normal", np.zeros(8, np.float32), 12_000, rpm=1800)])
    keys = [study.plan_trials(method, dataset, dataset)[0].key for method in ("wdcnn", "default-simulation")]
    assert keys == ["b76a663cb0ee73d7da4f49bb", "5eb752924de051c164dc159c"]


def test_no_extra_experiment_tests_on_its_training_samples(study):
    tables = [part for part in extra_experiments.build_section(study).parts if part.name != "rotation"]
    pairs = {(trial.training.dataset, trial.test) for part in tables for trial in part.iter_trials()}
    assert not any(has_common_samples(*pair) for pair in pairs)
    assert has_common_samples(study.corpus.select_cwru([1]), study.corpus.select_cwru([1, 2]))


def test_each_repeat_leaves_out_the_bearings_of_the_next_fault_size(study):
    trials = find_table(extra_experiments.build_section(study), "unseen-bearings").rows["WDCNN"]["All"]
    for trial, size in zip(trials, (7, 14, 21), strict=True):
        trained, tested = (
            {example.bearing for example in dataset.examples if example.label != "normal"}
            for dataset in (trial.training.dataset, trial.test)
        )
        assert tested == {f"{label} {size:03}" for label in ("ball", "inner_race", "outer_race")}
        assert trained.isdisjoint(tested)


def test_a_random_sixth_of_the_images_is_the_test(study):
    first, second, _ = find_table(image_paper.build_section(study), "sample-rates").rows["16 kHz"]["Measured"]
    assert (len(first.training.dataset.examples), len(first.test.examples)) == (50, 10)
    assert {(len(image.samples), image.sample_rate_hz) for image in first.test.examples} == {(400, 16_000)}
    assert not has_common_samples(first.training.dataset, first.test)
    assert first.test.fingerprint != second.test.fingerprint


def test_set_a_is_tested_on_other_parts():
    training, test = ({example.compute_fingerprint() for example in dataset.examples} for dataset in simulate_set_a(2))
    assert len(training | test) == 20


def test_a_table_gives_mean_spread_and_repeats_of_the_trials_that_ran(study, tmp_path):
    source = study.corpus.select_cwru([1])
    cells = {
        f"{load_hp} hp": study.plan_trials("wdcnn", source, study.corpus.select_cwru([load_hp])) for load_hp in (2, 3)
    }
    store = TrialStore(tmp_path)
    (tmp_path / "trials").mkdir()
    for trial, correct_count in [*zip(cells["2 hp"], (10, 6), strict=False), (cells["3 hp"][0], 2)]:
        result = {"confusion": [[correct_count, 10 - correct_count], [0, 90]]}
        (tmp_path / "trials" / f"{trial.key}.json").write_text(json.dumps(result))
    section = Section("", "", [Table("loads", "", "", {"WDCNN": cells}, with_mean=True)])

    (summary,) = write_report(tmp_path, [section], store, {"caveats": []})

    texts = {column: format_cell(cell) for column, cell in summary["rows"]["WDCNN"].items()}
    assert texts == {"2 hp": "90.0 ± 14.1", "3 hp": "60.0", "Mean": "80.0"}
    assert summary["repeats"] == {"WDCNN": 1}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("report.html", "mine", "not written by"), ("reproduce.json", '{"format_version": 99}', "newer")],
)
def test_foreign_or_newer_directory_is_not_modified(name, content, cause, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(OutputError, match=cause):
        TrialStore(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]
