import json

import pytest

from mskacnn.frozen import TrainedModel
from support import run_cli

pytestmark = pytest.mark.train


@pytest.fixture(scope="module")
def manifest(data):
    return data / "cwru" / "manifest-12k.csv"


@pytest.fixture(scope="module")
def trained(manifest, tmp_path_factory):
    path = tmp_path_factory.mktemp("trained") / "model.h5"
    process = run_cli("train", manifest, "--where", "standard=yes", "--where", "load_hp=1", "--epochs", 8, "-o", path)
    assert "Same bearings" in process.stdout
    return path


def run_evaluate(manifest, model, *options):
    where = ["--where", "standard=yes", "--where", "load_hp=2"]
    return json.loads(run_cli("evaluate", manifest, "--model", model, *where, "--format", "json", *options).stdout)


def test_real_recordings_train_freeze_and_transfer_to_another_load(manifest, trained, tmp_path):
    assert "vibration" in run_cli("freeze-model", trained, "-o", tmp_path / "model").stdout
    result = run_evaluate(manifest, tmp_path / "model")
    assert result == run_evaluate(manifest, trained)
    assert result["balanced_accuracy"] > 0.9
    assert (result["parts"]["escapes"]["count"], result["parts"]["escapes"]["parts"]) == (0, 9)
    assert result["recordings"][-1]["verdict"] == "pass"
    assert run_evaluate(manifest, trained, "--snr-db", -25)["balanced_accuracy"] < 0.6


def test_adapt_takes_a_mix_of_classes_and_refuses_one(manifest, trained, tmp_path):
    def run_adapt(names, output, status):
        files = [manifest.parent / "12k" / f"{name}.mat" for name in names]
        return run_cli(
            "adapt", *files, "--model", trained, "--sample-rate", 12_000, "-o", tmp_path / output, status=status
        )

    assert "mskacnn commission" in run_adapt(["99_12k", "100_12k"], "one.h5", 1).stderr
    assert not (tmp_path / "one.h5").exists()
    mixed = ["99_12k", "100_12k", 108, 121, 133, 172, 188, 200, 212, 225, 237]
    assert "before" in run_adapt(mixed, "mixed.h5", 0).stdout
    old, new = TrainedModel.read(trained), TrainedModel.read(tmp_path / "mixed.h5")
    changed = {name for name in old.weights if (old.weights[name] != new.weights[name]).any()}
    changed.discard("dense1/bias")  # the threshold of the good class
    assert {name.split("/")[1] for name in changed} == {"moving_mean", "moving_variance"}
    assert new.metadata.reference.limits_db != old.metadata.reference.limits_db
    assert run_evaluate(manifest, tmp_path / "mixed.h5")["balanced_accuracy"] > 0.9


def test_cross_validation_names_a_class_with_one_bearing(manifest, tmp_path):
    where = ["--where", "load_hp=0", "--where", "standard=yes", "--where", "fault_size_in=0,0.007,0.021"]
    model = tmp_path / "dnn.h5"
    process = run_cli(
        "train", manifest, *where, "--architecture", "dnn", "--epochs", 1, "--cross-validate", "-o", model
    )
    assert "Unseen bearings, 2 folds" in process.stdout
    assert "not by bearing: normal" in process.stdout
    assert run_evaluate(manifest, model)["parts"] is None
    assert "cannot be frozen" in run_cli("freeze-model", model, "-o", tmp_path / "model", status=1).stderr


def test_training_never_overwrites_a_recording(manifest, tmp_path):
    (tmp_path / "recording.h5").write_bytes(b"samples")
    assert "is not a trained model" in run_cli("train", manifest, "-o", tmp_path / "recording.h5", status=1).stderr
    assert (tmp_path / "recording.h5").read_bytes() == b"samples"
