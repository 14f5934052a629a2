import pytest

import random_models
from mskacnn.engine import load_model
from mskacnn.errors import ModelError, OutputError, UsageError
from mskacnn.export import freeze
from mskacnn.frozen import read_trained_model
from mskacnn.reports.inspection import describe_for_labview

pytestmark = pytest.mark.train


def read_tree(directory):
    return {path.relative_to(directory): path.is_file() and path.read_bytes() for path in directory.rglob("*")}


def test_directory_can_be_refrozen_in_place_and_describes_its_graph(tmp_path):
    freeze(random_models.make_paper_model(), tmp_path / "model")
    model = freeze(read_trained_model(tmp_path / "model"), tmp_path / "model", batch_size=8)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
    assert load_model(tmp_path / "model").metadata.graph.batch_size == 8
    description = describe_for_labview(model)
    for text in ("vibration", "[8, 4096]", "float32", "12000 Hz", "window_verdict", "2 normal", "never 1 (pass)"):
        assert text in description


@pytest.mark.parametrize("module_name", ["mskacnn.frozen.trained", "mskacnn.export.model_graph"])
def test_verification_failure_changes_no_file(tmp_path, monkeypatch, module_name):
    from mskacnn import training  # noqa: F401 (imports its own copy of the constants before they are patched)

    freeze(random_models.make_paper_model(), tmp_path / "old")
    before = read_tree(tmp_path)
    constant = "BATCH_NORM_EPSILON" if module_name.endswith("trained") else "TINY_POWER"
    monkeypatch.setattr(f"{module_name}.{constant}", 0.1)
    for directory in (tmp_path / "old", tmp_path / "new" / "model"):
        with pytest.raises(ModelError, match="does not reproduce the trained network"):
            freeze(random_models.make_paper_model(), directory)
    assert read_tree(tmp_path) == before


def test_invalid_directory_batch_size_or_architecture_is_rejected(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(OutputError, match=r"notes\.txt"):
        freeze(random_models.make_paper_model(), tmp_path)
    with pytest.raises(UsageError, match="batch size"):
        freeze(random_models.make_paper_model(), tmp_path / "model", batch_size=0)
    with pytest.raises(ModelError, match="cannot be frozen"):
        freeze(
            random_models.replace_metadata(random_models.make_paper_model(), architecture="lstm"), tmp_path / "model"
        )
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
