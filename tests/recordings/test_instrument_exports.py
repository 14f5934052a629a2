"""Exports in the layouts of instruments' own programs give the right unit, rate, serial and channels."""

import shlex
import subprocess
import sys

import h5py
import numpy as np
import pytest
from nptdms import ChannelObject, GroupObject, TdmsWriter
from scipy.io import savemat

import toy
from mskacnn import load_model, score_part
from mskacnn.engine.model import check_raw
from mskacnn.errors import RecordingError, SignalError
from mskacnn.frozen import Reason, Verdict
from mskacnn.recordings import ReadOptions, load_recording, open_recordings
from mskacnn.recordings.convert import copy_as_tdms
from mskacnn.recordings.recording import DISPUTE_REMEDY, LIKELY_SENSORS_PREFIX
from mskacnn.scoring import Scorer
from tdms_files import make_noise, write_channels

RATE_HZ, SAMPLE_COUNT, GRAVITY = 6400, 4480, 9.80665
SAMPLES = (make_noise(SAMPLE_COUNT, dtype="f8") / 10).round(5)
TIMES_S = np.arange(SAMPLE_COUNT) / RATE_HZ
SENSOR = {"wf_increment": 1 / RATE_HZ, "unit_string": "g"}
TYPED_SENSOR = SENSOR | {"DAC~Channel~Type": "Acceleration"}


def write_csv(directory, header, *columns):
    rows = (",".join(map(str, row)) for row in zip(*columns, strict=True))
    (directory / "part.csv").write_text("\n".join([header, *rows, ""]), "utf-8")
    return directory / "part.csv"


def write_mat(directory, variables):
    savemat(directory / "part.mat", variables)
    return directory / "part.mat"


def check_and_get_metadata(path, **options):
    file = open_recordings(path, **options)
    file.require_recordings()
    for recording in file.recordings:
        np.testing.assert_allclose(recording.read(), SAMPLES, atol=1e-9)
        assert recording.defect is None
    return [(recording.channel, recording.sample_rate_hz, recording.unit) for recording in file.recordings]


@pytest.mark.parametrize(
    ("names", "unit"),
    [
        (["Channel 1 (V)"], "V"),
        (["CH1 [V]"], "V"),
        (["Bearing(V)"], "V"),
        (["ai0 (uV)"], "uV"),
        (["ch1_mV"], "mV"),
        (["Acc_X_g"], "g"),
        (["Bearing (V)", "Bearing (H)"], None),
    ],
)
def test_unit_in_a_name(tmp_path, names, unit):
    path = write_csv(tmp_path, ",".join(["Time (s)", *names]), TIMES_S, *[SAMPLES] * len(names))
    assert check_and_get_metadata(path) == [(name, RATE_HZ, unit) for name in names]


def test_a_sensitivity_is_applied_or_refused(tmp_path, toy_directory):
    samples, options = toy.make_good_signal(2), ReadOptions(sensitivity_mv_per_g=100, sample_rate_hz=toy.RATE_HZ)
    verdicts = [
        score_part(write_csv(tmp_path, header, samples * gain), toy_directory, options).verdict
        for header, gain in (("Channel 1 (V)", 0.1), ("Channel 1 (V)", 1), ("Channel 1", 1))
    ]
    assert verdicts == [Verdict.PASS, Verdict.FAIL, Verdict.ERROR]
    with pytest.raises(RecordingError, match="no unit, so the sensitivity of 100 mV/g cannot be applied"):
        open_recordings(tmp_path / "part.csv", options).require_recordings()
    with pytest.raises(SignalError, match="cannot be applied"):
        Scorer(load_model(toy_directory), sample_rate_hz=toy.RATE_HZ, sensitivity_mv_per_g=100)


@pytest.mark.parametrize(
    ("header", "serial"),
    [
        ("#Device Name: Scope2\n#Serial Number: SN:0ABC", "part"),
        ("Serial Number,SDS1\nRecord Length,4480", "part"),
        ("Serial: 77\nFirmware Version: 2.1", "part"),
        ("#Device Name: Scope2\n#Serial Number: SN:0ABC\n#DUT Serial: P-7", "P-7"),
        ("Model: 6205\nSerial Number: P-7", "P-7"),
    ],
)
def test_an_instruments_serial_is_not_the_parts(tmp_path, header, serial):
    assert open_recordings(write_csv(tmp_path, f"{header}\nTime (s),CH1", TIMES_S, SAMPLES)).serial == serial


def test_flexlogger_test_properties(tmp_path):
    root = {"Test_properties~RPM": "1200", "Test_properties~DUT Serial Number": "P-42", "Test_properties~DUT": "Motor"}
    file = open_recordings(write_channels(tmp_path / "a.tdms", ("Log", "ai0", SAMPLES, SENSOR), root=root))
    assert (file.serial, file.get_single_recording().rpm) == ("P-42", 1200)


def test_daqami_scan_rate(tmp_path):
    with TdmsWriter(str(path := tmp_path / "part.tdms")) as writer:
        writer.write_segment([GroupObject("Analog", {"ScanRate": 6400.0}), ChannelObject("Analog", "AI0", SAMPLES)])
    assert check_and_get_metadata(path) == [("AI0", RATE_HZ, None)]


def build_testlab_signal(name, values, factor=1 / GRAVITY):
    def build_quantity(label, factor):
        return {"label": label, "unit_transformation": {"offset": 0.0, "factor": factor}, "info": "MKS"}

    return {
        "x_values": {"start_value": 0.0, "increment": 1 / RATE_HZ, "quantity": build_quantity("s", 1.0)},
        "y_values": {"values": values, "quantity": build_quantity("g", factor)},
        "function_record": {"name": name, "type": "Time", "annotation": np.empty(0)},
    }


TWO_COLUMNS = np.stack([SAMPLES, SAMPLES], axis=1)
HBK_EXPORT = {
    "File_Header": {"SampleFrequency": "6400,00", "Comment": "", "Extra": np.empty(0)},
    "Channel_1_Header": {"SignalName": "Vertical", "Unit": "m/s²"},
    "Channel_1_Data": SAMPLES,
    "Channel_10_Header": {"SignalName": "Oil", "Unit": "°C"},
    "Channel_10_Data": SAMPLES,
}
MATLAB_EXPORTS = {
    "Testlab": ({"Signal": build_testlab_signal("DE:+Z", SAMPLES * GRAVITY)}, [("DE:+Z", "g")]),
    "Testlab matrix": (
        {"Signal": build_testlab_signal(np.array(["DE:+Z", "FE:+Z"], object), TWO_COLUMNS * GRAVITY)},
        [("DE:+Z", "g"), ("FE:+Z", "g")],
    ),
    "Testlab signals": (
        {f"Signal_{n}": build_testlab_signal(f"P{n}", SAMPLES * 4, "0,25") for n in range(2)},
        [("P0", "g"), ("P1", "g")],
    ),
    "HBK": (HBK_EXPORT, [("Vertical", "m/s²")]),
    "PicoScope": ({"Tstart": 0.0, "Tinterval": 1 / RATE_HZ, "Length": 4480, "A": SAMPLES}, [("A", None)]),
    "Keysight": (
        {"Channel_1": {"Data": np.int32(np.rint(SAMPLES * 1e5)) - 7, "XInc": 1 / RATE_HZ, "XUnits": "Second"}},
        [("Data", "Volt")],
    ),
    "sibling variables": (
        {"Track1": SAMPLES, "Track1_Name": "DE", "Track1_Unit": "g", "Track1_SampleRate": "6,4 kHz", "fs": 10},
        [("DE", "g")],
    ),
    "header struct": (
        {"data": SAMPLES * 2, "header": {"SampleRate": "6400,0", "Unit": "g", "ScaleFactor": "0,5", "Name": "DE"}},
        [("DE", "g")],
    ),
    "repeated names": (
        {"a": SAMPLES, "a_name": "DE", "b": SAMPLES, "b_name": "DE", "fs": RATE_HZ},
        [("1:DE", None), ("2:DE", None)],
    ),
    "lists": (
        {"data": TWO_COLUMNS, "names": np.array(["DE", "FE"], object), "units": np.array(["g", "V"], object)},
        [("DE", "g"), ("FE", "V")],
    ),
    "MATLAB's days": ({"Data1_Acc": SAMPLES, "Data1_time_Acc": 740_000.4 + TIMES_S / 86_400}, [("Data1_Acc", None)]),
    "Excel's days": ({"acc": SAMPLES, "t": 46_000.4 + TIMES_S / 86_400}, [("acc", None)]),
    "unit of time": ({"acc": SAMPLES, "time": TIMES_S * 1e3, "time_unit": "ms"}, [("acc", None)]),
    "enDAQ": ({"Acceleration": np.stack([2e5 + TIMES_S * 1e6, SAMPLES])}, [("Acceleration:2", None)]),
}
MATLAB_EXPORTS["Keysight"][0]["Channel_1"] |= {"YInc": 1e-5, "YOrg": 7e-5, "YUnits": "Volt"}
MATLAB_EXPORTS["lists"][0]["info"] = {"fs": RATE_HZ}


@pytest.mark.parametrize("layout", MATLAB_EXPORTS)
def test_matlab_exports(tmp_path, layout):
    variables, expected = MATLAB_EXPORTS[layout]
    assert check_and_get_metadata(write_mat(tmp_path, variables)) == [(name, RATE_HZ, unit) for name, unit in expected]


def test_matlab_export_with_an_empty_sensor_or_an_ambiguous_scale_is_refused(tmp_path):
    empty = {"Channel_2_Header": {"SignalName": "Gearbox", "Unit": "g"}, "Channel_2_Data": np.empty(0)}
    assert list(open_recordings(write_mat(tmp_path, HBK_EXPORT | empty)).refused) == ["Gearbox"]
    with pytest.raises(RecordingError, match="its scale '1,000'"):
        load_recording(write_mat(tmp_path, {"Signal": build_testlab_signal("DE", SAMPLES, "1,000")}))


@pytest.mark.parametrize("block_length", [1, 64, 256])
@pytest.mark.parametrize("seed", range(4))
def test_jitter_is_not_a_gap(tmp_path, block_length, seed):
    rng = np.random.default_rng(seed)
    ratios = rng.uniform(0.86, 1.07, SAMPLE_COUNT).repeat(block_length)[:SAMPLE_COUNT]
    times_us = 2e5 + np.cumsum(ratios / ratios.mean()) * 1e6 / RATE_HZ
    recording = load_recording(write_csv(tmp_path, "", times_us.round(2), SAMPLES))
    assert (recording.sample_rate_hz, recording.defect) == (pytest.approx(RATE_HZ, rel=1e-3), None)
    times_us[rng.integers(1, SAMPLE_COUNT) :] += 1e6 / RATE_HZ
    with pytest.raises(RecordingError, match="has a hole"):
        load_recording(write_csv(tmp_path, "", times_us.round(2), SAMPLES), sample_rate_hz=RATE_HZ)


@pytest.mark.parametrize("seed", range(8))
def test_noise_on_each_time_is_not_a_gap(tmp_path, seed):
    rng = np.random.default_rng(seed)
    times_s = TIMES_S + rng.uniform(-0.3, 0.3, SAMPLE_COUNT) / RATE_HZ
    assert check_and_get_metadata(write_mat(tmp_path, {"t": times_s, "acc": SAMPLES})) == [("acc", RATE_HZ, None)]
    times_s[rng.integers(100, SAMPLE_COUNT - 100) :] += 1 / RATE_HZ
    for uneven_s in (times_s, np.cumsum(np.resize([1, 2], SAMPLE_COUNT)) / RATE_HZ):
        with pytest.raises(RecordingError, match="has a hole"):
            load_recording(write_mat(tmp_path, {"t": uneven_s, "acc": SAMPLES}))


def write_packets(path, *, spacing_us, jitter_us, lost=(), has_counter=True):
    indices = np.delete(np.arange(SAMPLE_COUNT + len(lost)), list(lost))
    delays_us = np.random.default_rng(0).uniform(0, jitter_us, SAMPLE_COUNT)[indices // 16]
    times_us = indices // 16 * 2500 + delays_us + indices % 16 * spacing_us
    columns = {"counter": indices.astype("u1")} if has_counter else {}
    columns |= {"timestamp": times_us.astype("u8"), "x": SAMPLES}
    with h5py.File(path, "w") as file:
        file["acceleration"] = np.rec.fromarrays(list(columns.values()), names=list(columns))
    return path


@pytest.mark.parametrize("spacing_us", [0, 60])
@pytest.mark.parametrize("jitter_us", [0, 1200])
def test_arrival_times_are_not_gaps_but_lost_packets_are(tmp_path, spacing_us, jitter_us):
    path, timing = tmp_path / "part.hdf5", {"spacing_us": spacing_us, "jitter_us": jitter_us}
    assert check_and_get_metadata(write_packets(path, **timing), sample_rate_hz=RATE_HZ) == [("x", RATE_HZ, None)]
    if spacing_us:
        with pytest.raises(RecordingError, match="--sample-rate"):
            load_recording(path)
    for lost, has_counter in (([900], True), (range(1024, 1280), True), (range(1024, 1088), False)):
        with pytest.raises(RecordingError, match="has a hole"):
            load_recording(write_packets(path, **timing, lost=lost, has_counter=has_counter), sample_rate_hz=RATE_HZ)


@pytest.mark.parametrize("has_time", [False, True])
def test_slow_channel_on_its_own_rows_is_not_a_gap(tmp_path, has_time):
    rows = [f"{t:.8f},{x}," for t, x in zip(TIMES_S, SAMPLES, strict=True)]
    for index in (4000, 2000, 100, 0):
        rows.insert(index, f"{TIMES_S[index] if has_time else ''},,31.5")
    header = "Time (s),Accel (g),Temp (degC)"
    assert check_and_get_metadata(write_csv(tmp_path, header, rows)) == [("Accel (g)", RATE_HZ, "g")]
    rows[3000] = f"{rows[3000].partition(',')[0]},,31.5"  # in place of a sample
    with pytest.raises(RecordingError, match="has a hole"):
        load_recording(write_csv(tmp_path, header, rows))


@pytest.mark.parametrize("cell", ["∞", "-∞", "+OVER", "+++++++"])
def test_an_over_range_cell_is_a_failed_reading(tmp_path, cell):
    path = write_csv(tmp_path, "Time,Channel A\n(ms),(mV)\n", TIMES_S * 1e3, [*SAMPLES[:900], cell, *SAMPLES[901:]])
    assert np.flatnonzero(np.isnan(load_recording(path).read())).tolist() == [900]


def open_logger_file(directory, sensor_properties, *others, **options):
    channels = [("Mod1/ai0", SAMPLES, sensor_properties), *others]
    return open_recordings(write_channels(directory / "part.tdms", *(("Log", *c) for c in channels)), **options)


SLOW, FAST = {"wf_increment": 1.00002}, {"wf_increment": 1 / RATE_HZ}
SQUARE_WAVE = (np.arange(SAMPLE_COUNT) // 100 % 2).astype(float)
NON_SENSORS = [
    ("Mod1/ai0_RMS", SAMPLES[:2], SLOW | {"unit_string": "g"}),
    ("Accel X peak", SAMPLES[:0], SLOW | {"unit_string": "g"}),
    ("Crest Factor X", 4 + SAMPLES[:80], FAST),
    ("Gear", SAMPLES[:70], {"wf_increment": 0.01}),
    ("D0", 0 * SQUARE_WAVE, FAST),
    ("Clamp", SQUARE_WAVE, FAST),
    ("Mod3/ctr0", 0 * SQUARE_WAVE, FAST),
    ("Mod2/ai1", SAMPLES, FAST | {"DAC~Channel~Type": "Strain"}),
    ("Total", SAMPLES, SENSOR | {"DAC~Channel~Type": "Formula"}),
]
UNTYPED_NON_SENSORS = [
    ("Lowpass X", SAMPLES, SENSOR),
    ("Efficiency", SAMPLES[:80], FAST),
    ("ErrorFrames", SAMPLES[:0], {}),
    ("VehicleAccel", SAMPLES[:70], {"wf_increment": 0.01, "unit_string": "m/s^2"}),
]


@pytest.mark.parametrize(("sensor", "others"), [(SENSOR, []), (TYPED_SENSOR, UNTYPED_NON_SENSORS)])
def test_levels_computed_channels_and_logic_lines_are_skipped(tmp_path, sensor, others):
    assert open_logger_file(tmp_path, sensor, *NON_SENSORS, *others).get_single_recording().channel == "Mod1/ai0"


@pytest.mark.parametrize("sensor", [SENSOR, TYPED_SENSOR])
@pytest.mark.parametrize("name", ["Mod1/ai1", "Gearbox", "Max side"])
@pytest.mark.parametrize("samples", [SAMPLES[:0], SAMPLES[:2], SAMPLES[:80], 0 * SAMPLES], ids=len)
def test_a_dead_sensor_beside_levels_is_not_skipped(tmp_path, sensor, name, samples):
    assert name not in open_logger_file(tmp_path, sensor, *NON_SENSORS, (name, samples, sensor)).skipped


def test_a_dispute_lists_the_likely_sensors_as_options(tmp_path):
    others = [('NDE "$(x)"', SAMPLES, TYPED_SENSOR), ("Total", SAMPLES, SENSOR)]
    file = open_logger_file(tmp_path, TYPED_SENSOR, *others)
    options = file.recordings[2].defect.partition(LIKELY_SENSORS_PREFIX)[2].removesuffix(DISPUTE_REMEDY)
    assert options == '--channel "Mod1/ai0" --channel "NDE ??(x)?"'
    selected = open_recordings(file.path, channels=shlex.split(options)[1::2]).recordings
    assert {r.channel: r.defect for r in selected} == {"Mod1/ai0": None, others[0][0]: None}
    copy_as_tdms(file, tmp_path / "copy.tdms")
    assert open_recordings(tmp_path / "copy.tdms").recordings[2].defect == file.recordings[2].defect


@pytest.mark.parametrize("steps_per_rms", [2, 3, 10, 40])
def test_a_coarsely_quantised_signal_is_not_clipped(steps_per_rms):
    windows = make_noise(300 * 2048).reshape(300, -1)
    tones = windows / steps_per_rms + np.sin(0.3 * np.arange(2048, dtype="f4"))
    for signals, expected in ((windows, Reason.GOOD), (tones, Reason.GOOD), (windows.clip(-1, 1), Reason.CLIPPED)):
        assert {check_raw(window) for window in np.round(signals * steps_per_rms) / 30} == {expected}


def test_hdf5_with_an_unavailable_compression_names_it(tmp_path):
    with h5py.File(path := tmp_path / "part.h5", "w") as file:
        dataset = file.create_dataset("DE", (100,), "f4", chunks=(100,), compression=32015, allow_unknown_filter=True)
        dataset.id.write_direct_chunk((0,), b"\x28\xb5\x2f\xfd")
    with pytest.raises(RecordingError, match=r"compressed with Zstandard.*gzip"):
        load_recording(path, sample_rate_hz=RATE_HZ)


@pytest.mark.parametrize("is_swmr", [False, True])
def test_hdf5_that_a_logger_holds_open_names_the_cause(tmp_path, is_swmr):
    script = "import h5py, sys; f = h5py.File(sys.argv[1], 'w', libver='latest'); f['DE'] = range(99); f.flush(); "
    script += f"{'f.swmr_mode = True; ' * is_swmr}print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", script, path := tmp_path / "part.h5"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as logger:
        logger.stdout.readline()
        with pytest.raises(RecordingError, match="still open in the program that writes it"):
            open_recordings(path)
