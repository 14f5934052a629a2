import numpy as np
import pytest
from scipy.io import savemat

from mskacnn.errors import RecordingError
from mskacnn.papers.datasets import Dataset, load_corpus
from mskacnn.recordings import read_manifest


@pytest.fixture(scope="module")
def corpus(data):
    return load_corpus(data)


def test_the_high_rate_is_used_only_where_every_file_has_it(corpus):
    assert [corpus.choose_rate_hz(loads_hp) for loads_hp in ([0], [1, 3], [0, 2])] == [48_000, 12_000, 12_000]
    assert len({example.label for example in corpus.select_cwru([1], class_per_size=True).examples}) == 10
    assert len(corpus.other_rig.examples) == 21


def test_directory_of_originals_gives_the_same_faults_and_resampled_healthy_files(data, corpus, tmp_path):
    for row in read_manifest(data / "cwru" / "manifest-12k.csv", ["standard=yes"]):
        samples = row.load_recording().read()
        if row.label == "normal":
            samples = np.resize(samples, 485_000 if int(row.columns["load_hp"]) else 244_000)
        savemat(tmp_path / row.path.name.replace("_12k", ""), {row.channel: samples[:, None]})

    originals = load_corpus(tmp_path)

    healthy, *faults = originals.select_cwru([1]).examples
    assert (healthy.label, healthy.sample_rate_hz, len(healthy.samples)) == ("normal", 12_000, 485_000 / 4)
    expected = [fault.compute_fingerprint() for fault in corpus.select_cwru([1]).examples[1:]]
    assert [fault.compute_fingerprint() for fault in faults] == expected
    assert originals.other_rig is None


def test_missing_recordings_are_counted_and_named(data):
    with pytest.raises(RecordingError, match=r"lacks 38 of the 40 .* normal at 0 hp; ball 7 mil at 0 hp"):
        load_corpus(data / "cwru-originals")


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "is not a directory"), (".", "none of CWRU's files|no recordings")]
)
def test_directory_without_data_is_rejected(name, cause, tmp_path):
    with pytest.raises(RecordingError, match=cause):
        load_corpus(tmp_path / name)


def test_upsampled_windows_exclude_the_band_that_identifies_the_healthy_files(corpus):
    healthy = Dataset("", corpus.select_cwru([1]).examples[:1])
    windows = healthy.sample_windows(["normal"], sample_rate_hz=48_000, length=4096, per_class=20).samples
    power = np.mean(np.abs(np.fft.rfft(windows * np.hanning(4096))) ** 2, axis=0)
    assert power[np.fft.rfftfreq(4096, 1 / 48_000) > 5450].sum() < 1e-8 * power.sum()
