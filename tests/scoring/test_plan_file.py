import shutil

import pytest

from mskacnn import MskacnnError, load_model, load_plan
from support import run_cli
from toy import write_toy_model


def edit_plan(plan, old, new):
    text = (plan / "plan.toml").read_text()
    assert old in text
    (plan / "plan.toml").write_text(text.replace(old, new, 1))


@pytest.mark.parametrize(
    ("old", "new", "expected_text"),
    [
        ("0.5", '0.5\nbands = [{ name = "rms", order = 1 }]', "a value is named rms already"),
        ("start_s", "strat_s", "line 19 (point 3): the key 'strat_s' is not known"),
        ("part_number", "partnumber", "line 2: the key 'partnumber' is not known"),
        ("= 100", "= -100", "line 13 (point 2): sensitivity_mv_per_g cannot"),
        ("= 100", "= nan", "line 13 (point 2): sensitivity_mv_per_g cannot"),
        ("= 100", "= inf", "line 13 (point 2): sensitivity_mv_per_g cannot"),
        ("= 100", '= "100"', "line 13 (point 2): sensitivity_mv_per_g cannot"),
        ("0.5", "0,5", "line 19"),
        ("0.5", "0.5\nstop_s = 0.4", "line 15 (point 3): Scoring cannot start"),
        ("0.5", "0.5\nrpm = 1800", "line 15 (point 3): The speed is 1800 rpm, and the model is for 900"),
        ('channel = "NDE"\n', "", "line 9 (point 2): channel is missing"),
        ('"NDE"', '" de"', "line 9 (point 2): 'cw/ de' and 'cw/DE' name the same channel"),
        ('step = "ccw"\n', "", "name the same channel"),
        ('"slow"', '"gone"', "line 15 (point 3)"),
        ("format_version = 1", "format_version = 3", "Upgrade mskacnn"),
    ],
)
def test_a_mistake_is_refused_with_its_location(plan, old, new, expected_text):
    edit_plan(plan, old, new)
    with pytest.raises(MskacnnError) as raised:
        load_plan(plan)
    assert "plan.toml" in str(raised.value)
    assert expected_text in str(raised.value)


def test_inspect_shows_each_point_and_a_plan_is_no_model(plan):
    assert "ccw/DE of M-4711" in run_cli("inspect", plan).stdout
    with pytest.raises(MskacnnError, match="one of its points"):
        load_model(plan)


def test_a_plan_without_points_is_refused(plan):
    (plan / "plan.toml").write_text('part_number = "M"\npoint = []')
    with pytest.raises(MskacnnError, match="point"):
        load_plan(plan)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_hash_ignores_how_and_where_the_plan_was_saved(plan, tmp_path, encoding):
    edit_plan(plan, "M-4711", "Lüfter")
    copy = shutil.copytree(plan, tmp_path / "copy")
    text = "# Prüfplan für den Lüfter\n" + (plan / "plan.toml").read_text().replace('"slow"', r"'.\slow'")
    (copy / "other.toml").write_text(text, encoding, newline="\r\n")
    assert (load_plan(copy / "other.toml").sha256, load_plan(copy / "other.toml").name) == (
        load_plan(plan).sha256,
        "other",
    )


def test_the_hash_covers_the_settings_and_the_models(plan):
    hashes = {load_plan(plan).sha256}
    edit_plan(plan, "0.5", "0.6")
    hashes.add(load_plan(plan).sha256)
    write_toy_model(plan / "slow", rpm_range=(900.0, 901.0))
    assert len(hashes | {load_plan(plan).sha256}) == 3


def test_a_point_may_name_a_shipped_model_with_other_classes(plan):
    edit_plan(plan, '"slow"', '"cwru-drive-end"')
    assert load_plan(plan).metadata.classes == ("normal", "outer_race", "ball", "inner_race")


@pytest.mark.parametrize(("old", "new"), [("0.1", "10"), ("0.1", "1"), ("0.1", "-0.1")])
def test_a_fraction_meant_as_per_cent_is_refused(tmp_path, old, new):
    metadata_path = write_toy_model(tmp_path / "model") / "model.json"
    metadata_path.write_text(metadata_path.read_text().replace(f'"max_share": {old}', f'"max_share": {new}'))
    with pytest.raises(MskacnnError, match=r"10% is 0\.1"):
        load_model(metadata_path.parent)
