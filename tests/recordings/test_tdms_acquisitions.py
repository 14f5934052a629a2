"""TDMS as LabVIEW and SignalExpress log it: start times, previews and code pages."""

import numpy as np
import pytest
from nptdms import ChannelObject, GroupObject, TdmsWriter

import toy
from mskacnn import score_part
from mskacnn.frozen import Verdict
from mskacnn.recordings import ReadOptions, load_recording, open_recordings, read_manifest
from support import run_cli
from tdms_files import RATE_HZ, WAVEFORM_PROPERTIES, build_segment, make_noise, write_channels

START = np.datetime64("2026-10-12T08:00", "us")
CHUNK_S = 0.1
NOMINAL_STARTS_S = CHUNK_S * np.arange(40)


def write_log(path, starts_s, chunk_s=CHUNK_S, name="wf_start_time"):
    chunks = np.split(toy.make_good_signal(chunk_s * len(starts_s)), len(starts_s))
    with TdmsWriter(str(path)) as writer:
        for start_s, chunk in zip(starts_s, chunks, strict=True):
            start = START + np.timedelta64(round(start_s * 1e6), "us") if name == "wf_start_time" else float(start_s)
            writer.write_segment([ChannelObject("Rig", "DE", chunk, WAVEFORM_PROPERTIES | {name: start})])
    return path


def make_jitter_s(max_s, seed=0):
    return np.random.default_rng(seed).uniform(-max_s, max_s, len(NOMINAL_STARTS_S))


def delay_starts(chunk, delay_s):
    return NOMINAL_STARTS_S + delay_s * (np.arange(len(NOMINAL_STARTS_S)) >= chunk)


CONTINUOUS_STARTS = {
    "exact": NOMINAL_STARTS_S,
    "always the first": 0 * NOMINAL_STARTS_S,
    "the first, with jitter": make_jitter_s(0.01),
    "ticks of Windows": (NOMINAL_STARTS_S + 0.004) // 0.015625 * 0.015625,
    "one late call": NOMINAL_STARTS_S + 0.3 * (np.arange(40) == 17),
    "a drifting clock": NOMINAL_STARTS_S * 1.0005,
} | {
    f"jitter {max_s} {seed}": NOMINAL_STARTS_S + make_jitter_s(max_s, seed)
    for max_s in (0.001, 0.05)
    for seed in range(4)
}
DISCONTINUOUS_STARTS = {
    "a lost chunk": (delay_starts(20, CHUNK_S), "a hole of 0.1 s after 2 s"),
    "a lost chunk among jitter": (delay_starts(20, CHUNK_S) + make_jitter_s(0.008), "after 2 s"),
    "before the last chunk": (delay_starts(39, 0.03), "a hole of 0.03 s after 3.9 s"),
    "a pause after each chunk": (NOMINAL_STARTS_S * 1.3, "holes of 1.17 s in all"),
    "an earlier acquisition": (delay_starts(20, -3600), "a step back"),
    "two, each with one start": (60.0 * (np.arange(40) >= 20), "a hole of 58 s after 2 s"),
}


@pytest.mark.parametrize("style", CONTINUOUS_STARTS)
def test_start_time_jitter_is_not_a_defect(tmp_path, style):
    assert load_recording(write_log(tmp_path / "part.tdms", CONTINUOUS_STARTS[style])).defect is None


@pytest.mark.parametrize("name", ["wf_start_time", "wf_start_offset"])
@pytest.mark.parametrize("style", DISCONTINUOUS_STARTS)
def test_start_times_reveal_gaps(tmp_path, style, name):
    starts_s, cause = DISCONTINUOUS_STARTS[style]
    assert cause in load_recording(write_log(tmp_path / "part.tdms", starts_s, name=name)).defect


@pytest.mark.parametrize(("second_start_s", "has_gap"), [(2, False), (60, True)])
def test_daqmx_states_each_start_after_its_samples(tmp_path, second_start_s, has_gap):
    with TdmsWriter(str(path := tmp_path / "part.tdms")) as writer:
        for start_s, length_s in ((0, 2), (second_start_s, 0.5)):
            start = {"wf_start_time": START + np.timedelta64(start_s, "s")}
            writer.write_segment([ChannelObject("Rig", "DE", toy.make_good_signal(length_s))])
            writer.write_segment([ChannelObject("Rig", "DE", np.empty(0, "f4"), WAVEFORM_PROPERTIES | start)])
    assert ("a hole of 58 s after 2 s" in str(load_recording(path).defect)) == has_gap


def test_start_time_written_after_the_samples_is_not_a_gap(tmp_path):
    with TdmsWriter(str(write_log(path := tmp_path / "part.tdms", NOMINAL_STARTS_S)), "a") as writer:
        writer.write_segment(
            [ChannelObject("Rig", "DE", np.empty(0, "f4"), {"wf_start_time": START + np.timedelta64(100, "s")})]
        )
    assert load_recording(path).defect is None


@pytest.mark.parametrize(("second_start_s", "verdict"), [(2.01, Verdict.PASS), (60, Verdict.RETEST)])
def test_an_acquisition_appended_past_the_trim_cannot_pass(tmp_path, second_start_s, verdict):
    path = write_log(tmp_path / "part.tdms", [0, second_start_s], chunk_s=2)
    assert score_part(path, toy.build_toy_model(), ReadOptions(stop_s=2)).verdict == verdict


@pytest.mark.parametrize("selection", [{}, {"channels": ["DE"]}, {"channels": ["*"]}, {"points": ["DE"]}])
def test_signalexpress_previews_are_skipped(tmp_path, selection):
    with TdmsWriter(str(path := tmp_path / "part.tdms")) as writer:
        for level in range(3):
            waveform = WAVEFORM_PROPERTIES | {"wf_increment": 50**level / RATE_HZ}
            preview = ChannelObject(f"Level{level}", "DE", make_noise(20_000 // 50**level), waveform)
            writer.write_segment([GroupObject(f"Level{level}", {"DecimationLevel": level}), preview])
    assert open_recordings(path, **selection).get_single_recording().channel == "Level0/DE"


def write_in_code_page(path, names, encoding):
    """Write channels with ASCII placeholder names, then substitute the encoded `names` of the same byte length."""
    name_by_placeholder = {chr(ord("w") + index) * len(name.encode(encoding)): name for index, name in enumerate(names)}
    content = build_segment(
        {placeholder: make_noise(seed=ord(placeholder[0])) for placeholder in name_by_placeholder},
        properties=WAVEFORM_PROPERTIES,
    )
    for placeholder, name in name_by_placeholder.items():
        content = content.replace(placeholder.encode(), name.encode(encoding))
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("encoding", "names"),
    [("cp932", ["駆動側", "反対側"]), ("gbk", ["驱动端", "风扇端"]), ("cp1252", ["Lager ä", "Lager ö"])],
)
def test_names_in_a_code_page(tmp_path, encoding, names):
    path = write_in_code_page(tmp_path / "part.tdms", names, encoding)
    assert [recording.sample_count for recording in open_recordings(path).recordings] == [2000, 2000]
    assert [recording.channel for recording in open_recordings(path, encoding=encoding).recordings] == names
    write_in_code_page(path, names, "utf-8")
    assert [recording.channel for recording in open_recordings(path, encoding=encoding).recordings] == names


def test_a_text_channel_with_a_name_in_a_code_page(tmp_path):
    path = write_channels(
        tmp_path / "part.tdms", ("Rig", "DE", make_noise(), WAVEFORM_PROPERTIES), ("Rig", "wwww", ["all well"], {})
    )
    path.write_bytes(path.read_bytes().replace(b"wwww", "備考".encode("cp932")))
    assert open_recordings(path, encoding="cp932").skipped == {"備考": "text channel"}


def test_the_command_line_takes_the_code_page(tmp_path):
    write_in_code_page(tmp_path / "部品.tdms", ["駆動側", "反対側"], "cp932")
    (manifest := tmp_path / "manifest.csv").write_text("path,label,channel\n部品.tdms,正常,反対側\n", "cp932")
    run_cli("convert", manifest, "-o", tmp_path / "copies", "--encoding", "shift-jis")
    [row] = read_manifest(tmp_path / "copies")
    assert (row.label, row.load_recording().channel) == ("正常", "反対側")
    assert "is not a code page" in run_cli("inspect", manifest, "--encoding", "japanese", status=2).stderr
