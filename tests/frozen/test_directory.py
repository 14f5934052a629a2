import json

import numpy as np
import pytest

import random_models
from mskacnn.engine import Model, load_model
from mskacnn.errors import ModelError, OutputError, UsageError
from mskacnn.frozen import read_trained_model, write_model_directory


@pytest.fixture(scope="module")
def trained():
    return random_models.calibrate_on_noise(random_models.make_commissioned_model())


@pytest.fixture
def directory(tmp_path, trained):
    write_model_directory(trained, tmp_path / "model", {"extra.bin": b"more"})
    return tmp_path / "model"


def edit_metadata(directory, **changes):
    path = directory / "model.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_a_directory_holds_the_model_exactly(directory, trained):
    model, windows = load_model(str(directory)), random_models.draw_noise(trained, 2)
    assert (model.name, model.classes, model.window_samples) == ("model", trained.metadata.classes, 16384)
    expected = Model.from_trained(trained).assess(windows)
    np.testing.assert_array_equal(model.assess(windows), expected)
    for source in (directory, directory / "trained.h5"):
        np.testing.assert_array_equal(Model.from_trained(read_trained_model(source)).assess(windows), expected)


@pytest.mark.parametrize("name", ["model.json", "layers.npz", "trained.h5", "extra.bin"])
@pytest.mark.parametrize("damage", ["missing", "cut", "changed"])
def test_a_damaged_file_is_named(directory, name, damage):
    content = (directory / name).read_bytes()
    (directory / name).unlink()
    if damage != "missing":
        (directory / name).write_bytes(content[:-3] if damage == "cut" else b"x" + content[1:])
    with pytest.raises(ModelError, match=name):
        load_model(directory)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"format_version": 99}, "Upgrade"),
        ({"files": {}}, "list of files"),
        ({"good_class": "ball"}, "changed after freezing"),
        ({"sample_rate_hz": 1000}, "changed after freezing"),
    ],
)
def test_metadata_that_does_not_describe_the_files_is_refused(directory, changes, message):
    edit_metadata(directory, **changes)
    with pytest.raises(ModelError, match=message):
        load_model(directory)


def test_edited_metadata_takes_effect_once_the_directory_is_written_again(directory):
    edit_metadata(directory, rule={"max_run_windows": 0, "max_share": 0})
    write_model_directory(read_trained_model(directory), directory)
    assert load_model(directory).metadata.rule.max_run_windows == 0


def test_the_error_for_an_invalid_source_names_the_remedy(directory):
    for source, message in [
        ("no-such-model", "does not exist.*shipped model"),
        (directory.parent, "holds no model.json"),
        (directory / "trained.h5", "freeze-model"),
    ]:
        with pytest.raises(ModelError, match=message):
            load_model(source)
    with pytest.raises(ModelError, match=r"no model\.pb"):
        load_model(directory, engine="tensorflow")
    with pytest.raises(UsageError, match="no engine"):
        load_model(directory, engine="fast")


@pytest.mark.platform
def test_only_a_model_is_ever_replaced(directory, trained):
    (directory / "notes.txt").write_text("mine")
    for target in (directory, directory.parent, directory / "notes.txt"):
        with pytest.raises(OutputError):
            write_model_directory(trained, target)
    assert (directory / "notes.txt").read_text() == "mine"
    assert "extra.bin" in load_model(directory).metadata.files
