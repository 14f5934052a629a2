import base64
import csv
import json
from datetime import UTC, datetime
from html.parser import HTMLParser

import h5py
import numpy as np
import pytest
from nptdms import TdmsFile

import toy
from mskacnn.errors import OutputError
from mskacnn.recordings import Recording, find_recordings, write_tdms
from mskacnn.workflows.batch import ScoreOptions, score_files

INJECTION_NAME = "=1+1'\"</details><script>alert(1)</script>"
START = datetime(2026, 10, 12, 8, 19, 16, tzinfo=UTC)
WINDOW_S = toy.WINDOW_SAMPLES / toy.RATE_HZ
SUFFIXES = ["csv", "json", "h5", "tdms", "html"]


@pytest.fixture
def part(tmp_path):
    """A short fault late in a long recording, a channel with a gap of NaN, and one that cannot be scored."""
    channels = {
        INJECTION_NAME: np.r_[toy.make_good_signal(100), toy.make_faulty_signal(3), toy.make_good_signal(10, seed=1)],
        "gap": np.r_[toy.make_good_signal(2), np.full(9000, np.nan)],
        "empty": np.empty(0),
    }
    metadata = {"unit": "g", "rpm": 1790.0, "start_time": START}
    path = tmp_path / "mskacnn_result.tdms"
    write_tdms(path, [Recording.from_samples(x, toy.RATE_HZ, channel=name, **metadata) for name, x in channels.items()])
    return path


def score_to_file(part, output=None, windows=True):
    output = output and part.with_name(output)
    return score_files(part, toy.build_toy_model(), ScoreOptions(start_s=1.0, windows=windows), output=output), output


def test_json_holds_the_rows_and_on_request_the_windows(part):
    rows, path = score_to_file(part, "out.json", windows=False)
    assert json.loads(path.read_text()) == rows
    written = json.loads(score_to_file(part, "out.json")[1].read_text(), parse_constant=pytest.fail)
    assert written == score_to_file(part)[0]
    assert [len(row["window_results"]) for row in written] == [row["windows"] for row in rows]
    failed = [window["start_s"] for window in written[0]["window_results"] if window["verdict"] == "fail"]
    assert 100 - WINDOW_S < failed[0] < failed[-1] < 103


def test_csv_has_a_line_for_each_window_and_keeps_names_as_text(part):
    rows, path = score_to_file(part, "out.csv")
    with path.open(encoding="utf-8-sig") as file:
        lines = list(csv.DictReader(file))
    assert len(lines) == rows[0]["windows"] + rows[1]["windows"] + 1
    assert lines[0]["channel"] == f"'{INJECTION_NAME}"
    assert (lines[0]["window_start_s"], lines[0]["window_verdict"], lines[0]["verdict"]) == ("1.0", "pass", "fail")
    assert (lines[-1]["verdict"], lines[-1]["window_verdict"]) == ("error", "")


def test_hdf5_holds_columns(part):
    rows, path = score_to_file(part, "out.h5")
    with h5py.File(path) as file:
        assert list(file["results/channel"].asstr()) == [row["channel"] for row in rows]
        assert list(file["results/verdict"].asstr()) == ["fail", "retest", "error"]
        assert np.bincount(file["windows/row"], minlength=3).tolist() == [row["windows"] for row in rows]
        mean = file["windows/probabilities"][: rows[0]["windows"]].mean(axis=0)
        np.testing.assert_allclose(mean, file["results/probabilities"][0], atol=1e-5)


def test_tdms_holds_waveforms_on_the_time_axis_of_the_recording(part):
    rows, path = score_to_file(part, "out.tdms", windows=False)
    file, windows = TdmsFile.read(path), score_to_file(part)[0][0]["window_results"]
    assert file.tdms_version == 4713
    assert [(g.properties["verdict"], g.properties["model_sha256"]) for g in file.groups()] == [
        (row["verdict"], toy.build_toy_model().sha256) for row in rows
    ]
    waveform = file.groups()[0]["probability_outer_race"]
    np.testing.assert_allclose(waveform[:], [window["probabilities"]["outer_race"] for window in windows], atol=1e-6)
    np.testing.assert_allclose(waveform.time_track()[:-1], [window["start_s"] for window in windows[:-1]], atol=1e-6)
    assert waveform.time_track(absolute_time=True)[0] == np.datetime64("2026-10-12T08:19:17")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


def test_the_page_shows_a_short_fault_in_all_three_plots_and_is_self_contained(part):
    page = Page(score_to_file(part, "out.html")[1])
    assert INJECTION_NAME in page.text
    assert [tag for tag, _ in page.tags].count("script") == 1
    assert not [attrs for _, attrs in page.tags if {"src", "href"} & set(attrs)]
    texts = [attrs["data-evidence"] for _, attrs in page.tags if "data-evidence" in attrs]
    assert max(map(len, texts)) < 3500
    faulty, gap = (json.loads(text, parse_constant=pytest.fail) for text in texts)

    def decode_levels(text):
        return np.frombuffer(base64.b64decode(text), np.uint8)

    highs, verdicts = decode_levels(faulty["waveform"]["levels"])[1::2], decode_levels(faulty["windows"]["verdicts"])
    assert 99.5 < highs.argmax() / len(highs) * faulty["duration_s"] < 103
    assert 99 < 1 + verdicts.argmax() * faulty["windows"]["bar_s"] < 101
    spectrum, lines = faulty["spectrum"], decode_levels(faulty["spectrum"]["levels"])
    outer_race_hz = spectrum["marks_hz"]["outer_race"][0]
    assert outer_race_hz == pytest.approx(3.585 * 1790 / 60, abs=0.05)
    hz = np.arange(len(lines)) / len(lines) * spectrum["top_hz"]
    assert hz[np.where((hz > 10) & (hz < 200), lines, 0).argmax()] == pytest.approx(outer_race_hz, abs=2)
    assert decode_levels(gap["waveform"]["levels"])[-1] == 255


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.platform
def test_a_result_may_be_replaced_and_is_not_taken_for_a_recording(part, suffix):
    assert score_to_file(part, f"out.{suffix}")[0] == score_to_file(part, f"out.{suffix}")[0]
    assert find_recordings([part.parent]) == [part]
    assert {path.name for path in part.parent.iterdir()} == {part.name, f"out.{suffix}"}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.platform
def test_nothing_else_is_overwritten(part, suffix):
    path = part.with_name(f"foreign.{suffix}")
    path.write_bytes(part.read_bytes() if suffix == "tdms" else b"time,vibration\n0,1.5\n")
    if suffix == "h5":
        with h5py.File(path, "w") as file:
            file["vibration"] = toy.make_good_signal(1)
    before = path.read_bytes()
    with pytest.raises(OutputError, match="not overwritten"):
        score_to_file(part, path.name)
    assert path.read_bytes() == before


@pytest.mark.platform
def test_an_input_is_not_overwritten_under_another_name(part):
    part.with_name("link.tdms").hardlink_to(part)
    with pytest.raises(OutputError, match="also an input"):
        score_to_file(part, "link.tdms")
