"""How `commission` finds parts and points, which needs no training."""

import numpy as np
import pytest

from mskacnn import MskacnnError, ReadOptions
from mskacnn.recordings import write_manifest
from mskacnn.recordings.parts import find_parts
from mskacnn.workflows.building.healthy_parts import HealthySet
from mskacnn.workflows.building.plan_directory import PlanWriter
from toy import RATE_HZ, make_faulty_signal, make_good_signal, write_part, write_toy_model


def load_healthy_set(path, where=(), **options):
    return HealthySet.from_listed_parts(
        find_parts([path], ReadOptions(**options), where=where, label="normal"), as_plan=False
    )


def test_a_directory_obeys_the_labels_of_its_manifest(tmp_path, caplog):
    labels = {"a": "normal", "b": "outer_race", "c": "Normal"}
    for name in [*labels, "unlisted"]:
        write_part(tmp_path / "lot" / f"{name}.tdms", {"DE": make_good_signal(2)})
    write_part(tmp_path / "Inner Race" / "d.tdms", {"DE": make_faulty_signal(2)})
    write_manifest(
        tmp_path / "lot" / "labels.csv", [{"path": f"{name}.tdms", "label": labels[name]} for name in labels]
    )
    assert [part.file.serial for part in load_healthy_set(tmp_path).parts] == ["a", "c"]
    assert [name for name in ("b.tdms", "d.tdms", "unlisted.tdms") if name not in caplog.text] == []


def test_a_row_is_trimmed_once(tmp_path):
    samples = make_good_signal(6)
    write_part(tmp_path / "a.tdms", {"DE": samples})
    write_manifest(tmp_path / "manifest.csv", [{"path": "a.tdms", "label": "normal", "start_s": 1}])
    example = load_healthy_set(tmp_path / "manifest.csv", start_s=1, stop_s=5).parts[0].load_example("")
    np.testing.assert_array_equal(example.samples, samples[round(RATE_HZ) : round(5 * RATE_HZ)])


def test_sensors_and_steps_become_points_and_a_mismatched_part_is_excluded(tmp_path):
    names = ["cw/DE", "cw/NDE", "ccw/DE"]
    for index, channels in enumerate([names, [name.upper() for name in reversed(names)], names, names[1:]]):
        write_part(tmp_path / f"{index}.tdms", dict.fromkeys(channels, make_good_signal(1)))
    healthy = load_healthy_set(tmp_path)
    assert (list(healthy.points), len(healthy.parts)) == (names, 3)
    assert "most parts have 'cw/DE'" in healthy.excluded[str(tmp_path / "3.tdms")]


@pytest.mark.parametrize("files", [[["Part 1", "Part 2", "Part 3"]], [["a", "b"], ["c"], ["d", "e"]]])
def test_groups_that_do_not_recur_are_parts(tmp_path, files):
    for index, groups in enumerate(files):
        write_part(tmp_path / f"{index}.tdms", {f"{group}/DE": make_good_signal(1) for group in groups})
    healthy = load_healthy_set(tmp_path)
    assert (list(healthy.points), len(healthy.parts)) == ([""], sum(map(len, files)))


def test_an_existing_plan_with_other_points_is_never_replaced(tmp_path):
    write_toy_model(tmp_path / "DE")
    plan_text = 'format_version = 1\npart_number = "A"\n[[point]]\nchannel = "DE"\nmodel = "DE"\n'
    (tmp_path / "plan.toml").write_text(plan_text)
    with pytest.raises(MskacnnError, match=r"other points .* would be lost"):
        PlanWriter(tmp_path, {"x": ("", "x"), "y": ("", "y")}, None)
