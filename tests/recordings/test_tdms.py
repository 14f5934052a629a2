import io
import os
import subprocess
import sys
import tracemalloc
from datetime import UTC, datetime

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nptdms import ChannelObject, TdmsFile, TdmsWriter

import toy
from mskacnn.errors import OutputError, RecordingError
from mskacnn.frozen import Verdict
from mskacnn.recordings import Recording, load_recording, open_recordings, write_tdms
from mskacnn.scoring import Scorer
from tdms_files import WAVEFORM_PROPERTIES, build_linear_scale, build_segment, make_noise, write_channels


@pytest.fixture(scope="module")
def tdms_path(tmp_path_factory):
    return tmp_path_factory.mktemp("tdms") / "file.tdms"


@st.composite
def draw_segments(draw, sizes=(1, 3, 100, 30_000)):
    """Draw a logger's file: runs in which a cycle of one to three segments repeats."""
    storage = draw(st.sampled_from(["contiguous", "interleaved", "daqmx"]))
    order = draw(st.sampled_from("<>"))
    dtypes = {f"acc{n}": draw(st.sampled_from(["f4", "f8", "i2", "i4"])) for n in range(draw(st.integers(1, 3)))}
    properties = WAVEFORM_PROPERTIES | (build_linear_scale(0.5, 1.0) if storage == "daqmx" else {})
    segments = []

    def add_segment(counts, chunks, **options):
        arrays = {
            name: make_noise(n * chunks, len(segments) * 3 + int(name[3]), dtypes[name]) for name, n in counts.items()
        }
        segments.append(build_segment(arrays, storage=storage, order=order, chunks=chunks, **options))

    def draw_shape():
        names = draw(st.lists(st.sampled_from(list(dtypes)), min_size=1, unique=True))
        count = draw(st.sampled_from(sizes))
        counts = {name: count + index * (storage == "contiguous") for index, name in enumerate(names)}
        return counts, draw(st.sampled_from([1, 1, 2, 5]))

    add_segment(dict.fromkeys(dtypes, 2), 1, properties=properties)
    for _ in range(draw(st.integers(1, 3))):
        cycle = [draw_shape() for _ in range(draw(st.integers(1, 3)))]
        metadata = draw(st.sampled_from(["full", "same", "none"])) if len(cycle) == 1 else "full"
        is_large = any(max(counts.values()) > 1000 for counts, _ in cycle)
        for repeat in range(draw(st.sampled_from([1, 4] if is_large else [1, 2, 3, 7, 25]))):
            for counts, chunks in cycle:
                add_segment(counts, chunks, metadata=metadata if repeat else "full")
    return segments


def read_with_nptdms(content):
    return {channel.name: channel[:] for channel in TdmsFile.read(io.BytesIO(content))["Rig"].channels()}


@settings(max_examples=120)
@given(draw_segments(), st.floats(0, 1), st.floats(0, 1))
def test_any_layout_reads_as_nptdms_reads_it(tdms_path, segments, start_fraction, stop_fraction):
    tdms_path.write_bytes(b"".join(segments))
    expected = read_with_nptdms(b"".join(segments))
    file = open_recordings(tdms_path)
    assert [recording.channel for recording in file.recordings] == list(expected)
    chunks = list(file.chunks())
    for index, recording in enumerate(file.recordings):
        samples = expected[recording.channel]
        assert (recording.sample_count, recording.defect) == (len(samples), None)
        np.testing.assert_array_equal(np.concatenate([chunk for owner, chunk in chunks if owner == index]), samples)
        start, stop = round(start_fraction * len(samples)), round(stop_fraction * len(samples))
        np.testing.assert_array_equal(recording.read(start, stop), samples[start:stop])


def check_truncation(path, segments, size, expected):
    path.write_bytes(b"".join(segments)[:size])
    try:
        file = open_recordings(path)
    except RecordingError:
        assert size < len(segments[0])
        return
    for recording in file.recordings:
        np.testing.assert_array_equal(recording.read(), expected[recording.channel][: recording.sample_count])
        assert (recording.defect is None) == (size in np.cumsum([len(segment) for segment in segments]))
    if size >= len(segments[0]):
        counts = {name: len(samples) for name, samples in read_with_nptdms(path.read_bytes()).items()}
        assert {recording.channel: recording.sample_count for recording in file.recordings} == counts


@settings(max_examples=80)
@given(draw_segments(), st.floats(0, 1))
def test_truncation_in_any_layout_gives_a_prefix_and_a_defect(tdms_path, segments, fraction):
    content = b"".join(segments)
    check_truncation(tdms_path, segments, round(fraction * len(content)), read_with_nptdms(content))


@pytest.mark.parametrize("storage", ["contiguous", "interleaved", "daqmx"])
def test_truncation_at_every_byte(tdms_path, storage):
    properties = WAVEFORM_PROPERTIES | (build_linear_scale(2.0) if storage == "daqmx" else {})
    segments = [
        build_segment(
            {"acc0": make_noise(4, n, "i2"), "acc1": make_noise(4, n + 9, "f4")},
            storage=storage,
            chunks=2,
            properties=None if n else properties,
            metadata="none" if n > 1 else "full",
        )
        for n in range(7)
    ]
    expected = read_with_nptdms(b"".join(segments))
    for size in range(sum(map(len, segments)) + 1):
        check_truncation(tdms_path, segments, size, expected)


def score_file(path):
    try:
        recording = load_recording(path)
    except RecordingError:
        return Verdict.ERROR
    scorer = Scorer(toy.build_toy_model(), sample_rate_hz=recording.sample_rate_hz, unit=recording.unit)
    if recording.defect:
        scorer.distrust(recording.defect)
    scorer.push(recording.read())
    return scorer.finish()[1].verdict


def test_written_file_reveals_truncation_between_segments(tmp_path):
    path, samples = tmp_path / "part.tdms", toy.make_good_signal(4)
    halves = [(0, samples[:36_000]), (0, samples[36_000:])]
    write_tdms(path, [Recording.from_samples(samples, toy.RATE_HZ, unit="g")], chunks=halves)
    content = path.read_bytes()
    assert score_file(path) is Verdict.PASS
    for size in (content.rindex(b"TDSm"), content.rindex(b"TDSm") + 30, len(content) - 1):
        path.write_bytes(content[:size])
        assert score_file(path) is Verdict.RETEST


@settings(max_examples=300)
@given(st.data())
def test_damaged_bytes_give_samples_or_an_error(tdms_path, data):
    storage = data.draw(st.sampled_from(["contiguous", "interleaved", "daqmx"]))
    properties = WAVEFORM_PROPERTIES | build_linear_scale(2.0, source=0 if storage == "daqmx" else -1)
    channels = {"acc0": make_noise(6, 0, "i2"), "acc1": make_noise(6, 1)}
    first = build_segment(channels, storage=storage, properties=properties)
    content = bytearray(first + build_segment(channels, storage=storage) * 4)
    for _ in range(data.draw(st.integers(1, 3))):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    tdms_path.write_bytes(content)
    try:
        for recording in open_recordings(tdms_path).recordings:
            assert len(recording.read()) == recording.sample_count < len(content)
    except RecordingError as error:
        assert str(tdms_path) in str(error)


def test_a_file_still_being_written_cannot_pass(tdms_path):
    tdms_path.write_bytes(build_segment({"acc": make_noise()}, properties=WAVEFORM_PROPERTIES, unfinished=True))
    recording = open_recordings(tdms_path).get_single_recording()
    assert "still being written" in recording.defect
    with tdms_path.open("ab") as file:
        file.write(make_noise().tobytes())
    with pytest.raises(RecordingError, match="changed while it was read"):
        recording.read()


def test_a_stale_index_is_not_used(tmp_path):
    path = tmp_path / "part.tdms"
    with TdmsWriter(str(path), index_file=True) as writer:
        writer.write_segment([ChannelObject("Rig", "acc", make_noise(), WAVEFORM_PROPERTIES)])
    with path.open("ab") as file:
        file.write(build_segment({"acc": make_noise(500)}))
    assert load_recording(path).sample_count == 2500
    with pytest.raises(RecordingError, match="is a TDMS index"):
        open_recordings(tmp_path / "part.tdms_index")


def test_properties_that_are_not_utf8(tdms_path):
    tdms_path.write_bytes(
        build_segment({"acc": make_noise()}, properties=WAVEFORM_PROPERTIES | {"operator": "Jürgen".encode("cp1252")})
    )
    assert load_recording(tdms_path).unit == "g"
    tdms_path.write_bytes(
        build_segment({"acc": make_noise()}, properties=WAVEFORM_PROPERTIES | {"unit_string": "m/s²".encode("cp1252")})
    )
    assert load_recording(tdms_path).unit == "m/s²"


@pytest.mark.parametrize("change", [{"wf_increment": 1 / 48_000}, {"unit_string": "V"}])
def test_an_appended_acquisition_of_another_kind_is_refused(tdms_path, change):
    tdms_path.write_bytes(
        b"".join(build_segment({"acc": make_noise()}, properties=p) for p in (WAVEFORM_PROPERTIES, change))
    )
    with pytest.raises(RecordingError, match=f"{next(iter(change))} changes"):
        load_recording(tdms_path)


@pytest.mark.parametrize("scale", [{}, build_linear_scale(2.0) | {"NI_Scale[1]_Scale_Type": "Unheard of"}])
def test_raw_counts_are_never_returned_as_scaled(tdms_path, scale):
    tdms_path.write_bytes(
        build_segment({"acc": make_noise(dtype="i2")}, storage="daqmx", properties=WAVEFORM_PROPERTIES | scale)
    )
    with pytest.raises(RecordingError, match="scale that cannot be applied"):
        load_recording(tdms_path)


@pytest.mark.parametrize("shape", ["one segment", "small segments", "a segment to each channel"])
def test_memory_use_is_independent_of_file_size(tdms_path, shape):
    if shape == "one segment":
        tdms_path.write_bytes(build_segment({"acc0": make_noise(1000).repeat(10_000)}, properties=WAVEFORM_PROPERTIES))
    else:
        names = ["acc0"] if shape == "small segments" else ["acc0", "acc1"]
        cycle = b"".join(build_segment({name: make_noise(100)}, properties=WAVEFORM_PROPERTIES) for name in names)
        tdms_path.write_bytes(cycle * (100_000 // len(names)))
    tracemalloc.start()
    count = sum(len(chunk) for _, chunk in open_recordings(tdms_path).chunks())
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 10_000_000
    assert peak_bytes < 12e6


@given(
    st.lists(st.text(st.characters(codec="utf-8"), min_size=1, max_size=8), min_size=1, max_size=3, unique=True),
    st.sampled_from(["f4", "f8", "i2", "i4"]),
    st.sampled_from([1, 5000, 300_000]),
    st.sampled_from([12_000.0, 48_128.0, 51_200 / 3, 1e6]),
    st.datetimes(datetime(1990, 1, 1), datetime(2100, 1, 1), timezones=st.just(UTC)),
)
def test_written_recordings_round_trip(tdms_path, names, dtype, count, rate_hz, start_time):
    metadata = {"unit": "m/s²", "rpm": 1797.5, "start_time": start_time, "simulated": True, "defect": "had a gap"}
    recordings = [
        Recording.from_samples(make_noise(count, seed, dtype), rate_hz, channel=name, **metadata)
        for seed, name in enumerate(names)
    ]
    write_tdms(tdms_path, recordings, properties={"serial": "A-17"})
    reference, actual = TdmsFile.read(tdms_path), open_recordings(tdms_path, channels=names).recordings
    assert (reference.tdms_version, reference.properties["serial"]) == (4713, "A-17")
    for written, read in zip(recordings, actual, strict=True):
        channel = reference["Recording"][written.channel]
        np.testing.assert_array_equal(channel[:], written.read(), strict=True)
        np.testing.assert_array_equal(read.read(), written.read(), strict=True)
        assert channel.properties["wf_increment"] == 1 / rate_hz
        assert channel.properties["wf_samples"] == len(next(written.read_chunks()))
        assert read.sample_rate_hz == pytest.approx(rate_hz, rel=1e-12)
        assert {name: getattr(read, name) for name in metadata} == metadata


def test_source_file_is_not_overwritten(tmp_path):
    path = write_channels(tmp_path / "part.tdms", ("Rig", "acc", make_noise(), WAVEFORM_PROPERTIES))
    with pytest.raises(OutputError, match="never overwritten"):
        write_tdms(path, [load_recording(path)])


def test_files_of_real_instruments_read_as_nptdms_reads_them(data):
    causes = {"labview_ext_float": "extended-precision", "owilab_faulty_tdms_01": "damaged at byte 21,123"}
    compared = 0
    for path in sorted((data / "tdms").glob("*.tdms")):
        if path.stem in causes:
            with pytest.raises(RecordingError, match=causes[path.stem]):
                open_recordings(path)
            continue
        file, expected = open_recordings(path), TdmsFile.read(io.BytesIO(path.read_bytes()))
        assert bool(file.defect) == (path.stem == "truncated_interleaved")
        for channel in file.channels[:25]:
            if channel.count and channel.dtype.kind in "iufc":
                np.testing.assert_array_equal(
                    channel.read_values(0, channel.count), expected[channel.group][channel.name][:]
                )
                compared += 1
    assert compared > 80


def test_reading_tdms_imports_no_slow_libraries(tmp_path):
    write_channels(tmp_path / "part.tdms", ("Rig", "acc", make_noise(), WAVEFORM_PROPERTIES))
    program = (
        "import sys; from mskacnn.recordings import *; load_recording(*find_recordings(sys.argv[1:]));"
        "print(*{'scipy', 'pandas', 'h5py', 'numba', 'soundfile', 'charset_normalizer'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, os.fspath(tmp_path)], text=True).strip() == ""
