"""Without a plan, every channel that may be a sensor counts towards the verdict."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.io import savemat

from mskacnn import ScoreOptions, score_files
from mskacnn.recordings import write_manifest
from support import run_cli
from toy import RATE_HZ, make_faulty_signal, make_good_signal, make_tachometer_pulses, write_part

TEMPERATURE = (np.linspace(21, 21.4, 48_000) + np.random.default_rng(0).normal(0, 0.002, 48_000), {"unit": None})


@pytest.fixture
def score_channels(tmp_path, toy_directory):
    def score_channels(channels, **metadata):
        return score_files(write_part(tmp_path / "part.tdms", channels, **metadata), toy_directory)

    return score_channels


def test_a_good_part_with_a_tachometer_and_a_temperature_passes(score_channels):
    rows = score_channels(
        {
            "DE": make_good_signal(4),
            "Tacho": (make_tachometer_pulses(4), {"unit": "V"}),
            "NDE": make_good_signal(4, 1),
            "Temp": TEMPERATURE,
        }
    )
    assert [(row["channel"], row["part_verdict"]) for row in rows] == [("DE", "pass"), ("NDE", "pass")]


NAME_TOKENS = [
    "Load",
    "TC",
    "Speed",
    "Time",
    "Temp",
    "Encoder",
    "Trigger",
    "Current",
    "rpm",
    "Status",
    "end",
    "ai",
    "t",
    "x",
]
names = st.lists(st.sampled_from([*NAME_TOKENS, "1", "2", "(A)", "[s]"]), min_size=1, max_size=3).map(" ".join)


@settings(max_examples=300)
@given(
    names=st.lists(names, min_size=3, max_size=3, unique_by=str.casefold),
    unit=st.sampled_from(["g", "V", None]),
    sample_count=st.sampled_from([48_000, 0, 1, 5, 31, 1000, 24_000, 40_000]),
    order=st.permutations(range(3)),
    suffix=st.sampled_from([".tdms", ".npz"]),
)
def test_a_faulty_part_never_passes_however_its_channels_are_named_ordered_or_cut(
    tmp_path_factory, toy_directory, names, unit, sample_count, order, suffix
):
    """The fault lies at the end, so a shortened channel looks good."""
    signals = [
        np.r_[make_good_signal(3.4, 1), make_faulty_signal(0.6, 1)][:sample_count],
        make_good_signal(4, 2),
        make_good_signal(4, 3),
    ]
    if sample_count < 48_000:  # with no rate or unit of its own, only its name marks an empty array as a sensor
        names = names if suffix == ".tdms" else [f"ai{index}" for index in range(3)]
    scale = np.float32(0.1 if unit == "V" else 1)
    channels = {names[index]: signals[index] * scale for index in order}
    path = tmp_path_factory.getbasetemp() / f"faulty{suffix}"
    if suffix == ".tdms":
        write_part(path, channels, unit=unit)
    else:
        np.savez(path, **channels, fs=RATE_HZ, unit=unit or "")
    rows = score_files(path, toy_directory, ScoreOptions(sensitivity_mv_per_g=100))
    assert rows[0]["part_verdict"] != "pass", rows


@pytest.mark.parametrize(
    ("name", "unit", "verdict"),
    [("Load 2", "g", "fail"), ("TC1", "g", "fail"), ("Encoder end", "V", "fail"), ("Full speed", "V", "retest")],
)
def test_a_name_does_not_hide_a_faulty_sensor(tmp_path, toy_directory, name, unit, verdict):
    path = write_part(tmp_path / "part.tdms", {"DE": make_good_signal(2), name: make_faulty_signal(2, 1)}, unit=unit)
    row = score_files(path, toy_directory, ScoreOptions(sensitivity_mv_per_g=1000))[1]
    assert row["part_verdict"] == verdict
    assert verdict == "fail" or ("--channel" in row["reason"] and "plan" in row["reason"])


@pytest.mark.parametrize(
    ("second", "expected_text"),
    [
        (make_good_signal(2, 1), "It stops after 2 s"),
        (make_good_signal(4), "same signal as DE"),
        (0.3 - 1.2 * make_good_signal(4).astype(float), "same signal as DE"),
        (make_good_signal(4).round(5), "same signal as DE"),
        (make_good_signal(0), "holds no samples"),
    ],
    ids=["stops halfway", "copy", "scaled copy", "rounded copy", "empty"],
)
@pytest.mark.parametrize("groups", [("", ""), ("front/", "rear/")])
def test_a_second_sensor_that_is_truncated_duplicated_or_empty(score_channels, second, expected_text, groups):
    rows = score_channels({f"{groups[0]}DE": make_good_signal(4), f"{groups[1]}NDE": second})
    assert rows[0]["part_verdict"] in ("retest", "error")
    assert expected_text in rows[1]["reason"].replace("front/", "")


def test_steps_may_differ_in_length_and_neighbours_may_correlate(score_channels):
    correlated = make_good_signal(4) + np.float32(0.02) * make_good_signal(4, 1)
    rows = score_channels(
        {
            "cw/DE": make_good_signal(4),
            "cw/NDE": correlated,
            "ccw/DE": make_good_signal(2, 2),
            "ccw/NDE": make_good_signal(2, 3),
        }
    )
    assert rows[0]["part_verdict"] == "pass"


@pytest.mark.parametrize("kind", ["mat", "npz", "OPEN", "1.#QNAN"])
def test_a_second_sensor_that_is_empty_or_text(tmp_path, toy_directory, kind):
    arrays = {"DE": make_good_signal(2), "NDE": np.empty(0), "fs": RATE_HZ}
    if kind in ("mat", "npz"):
        path = tmp_path / f"part.{kind}"
        savemat(path, arrays) if kind == "mat" else np.savez(path, **arrays)
    else:
        (path := tmp_path / "part.csv").write_text(
            "fs = 12000\nDE,NDE\n" + "".join(f"{x},{kind}\n" for x in make_good_signal(2))
        )
    assert [row["verdict"] == "pass" for row in score_files(path, toy_directory)] == [True, False]


@pytest.mark.parametrize(("stated", "verdict"), [("1790 rpm", "pass"), ("900 rpm", "retest"), ("3,600", "retest")])
def test_a_stated_speed_is_read_or_doubted(score_channels, stated, verdict):
    assert score_channels({"DE": make_good_signal(2)}, properties={"rpm": stated})[0]["verdict"] == verdict


@pytest.mark.parametrize(
    ("channel", "verdict"),
    [
        ((np.full(48_000, 1790.0), {"unit": "rpm"}), "pass"),
        ((np.full(48_000, 900.0), {"unit": "rpm"}), "retest"),
        ((np.r_[np.full(30_000, 1790.0), np.linspace(1790, 0, 18_000)], {"unit": "rpm"}), "retest"),
        ((make_tachometer_pulses(4, 2 * 1790), {"unit": "V"}), "pass"),
        ((make_tachometer_pulses(4, 900), {"unit": "V"}), "retest"),
    ],
)
def test_a_speed_channel_is_checked_against_the_model(score_channels, channel, verdict):
    (row,) = score_channels({"DE": make_good_signal(4), "Speed": channel}, rpm=1790)
    assert row["verdict"] == verdict
    assert verdict == "pass" or "By the channel Speed," in row["reason"]


@pytest.mark.parametrize("title", ["File,Label\nrun7.csv,good", "File: a.csv;Label;Operator", "File,Channel,Verdict"])
def test_a_title_does_not_hide_a_recording(tmp_path, toy_directory, title):
    write_part(tmp_path / "other.tdms", {"DE": make_good_signal(2)})
    (tmp_path / "part.csv").write_text(f"{title}\nfs = 12000\nDE\n" + "".join(f"{x}\n" for x in make_faulty_signal(2)))
    assert [row["verdict"] for row in score_files(tmp_path, toy_directory)] == ["pass", "fail"]


def test_every_file_that_gets_no_row_is_named(tmp_path, toy_directory):
    write_part(tmp_path / "part.tdms", {"DE": make_good_signal(2)})
    write_manifest(tmp_path / "list.csv", [{"path": "part.tdms", "label": "normal"}])
    others = ["part2.dat", ".part3.tdms", "notes.txt", "part.tdms_index"]
    for name in others:
        (tmp_path / name).write_text("Some words.")
    score_files(tmp_path, toy_directory, output=tmp_path / "earlier.csv")
    result = run_cli("score", tmp_path, "--model", toy_directory, "--format", "json")
    assert len(json.loads(result.stdout)) == 1
    assert [name for name in [*others, "list.csv", "earlier.csv"] if name not in result.stderr] == []


@pytest.mark.parametrize("expected", ["run.json", "m.csv"])
def test_replay_notices_a_new_failing_channel(tmp_path, toy_directory, expected):
    path = write_part(tmp_path / "golden" / "part.tdms", {"DE": make_good_signal(2)})
    score_files(path, toy_directory, output=tmp_path / "run.json")
    write_manifest(tmp_path / "m.csv", [{"path": path, "channel": "DE", "label": "normal"}])
    command = ("replay", path, "--model", toy_directory, "--expect", tmp_path / expected)
    run_cli(*command)
    write_part(path, {"DE": make_good_signal(2), "NDE": make_faulty_signal(2, 1)})
    assert "NDE: no verdict is expected, and it got fail" in run_cli(*command, status=1).stderr
