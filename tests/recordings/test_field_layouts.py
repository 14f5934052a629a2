"""Text, LVM and MATLAB files as loggers, oscilloscopes and test rigs write them."""

import h5py
import numpy as np
import pytest
from scipy.io import savemat

import toy
from mskacnn import score_part
from mskacnn.errors import RecordingError
from mskacnn.frozen import Verdict
from mskacnn.recordings import ReadOptions, find_recordings, load_recording, open_recordings
from mskacnn.recordings.convert import convert_files
from tdms_files import WAVEFORM_PROPERTIES, make_noise, write_channels

SAMPLE_COUNT = 3000
SAMPLES = (make_noise(SAMPLE_COUNT, dtype="f8") / 8).round(5)


def format_rows(format_row, rate_hz=12_500, missing=()):
    return "".join(f"{format_row(n / rate_hz, x)}\n" for n, x in enumerate(SAMPLES) if n not in missing)


def write_and_open(tmp_path, text, name="part.csv", **options):
    (tmp_path / name).write_text(text, "utf-8")
    return open_recordings(tmp_path / name, **options)


def check_and_get_metadata(file):
    assert not file.refused
    for recording in file.recordings:
        np.testing.assert_array_equal(recording.read(), SAMPLES)
        assert recording.defect is None
    return [(r.channel, r.sample_rate_hz, r.unit) for r in file.recordings]


def to_clock_fields(t, start_s=35_999.9):
    second, micros = divmod(round((start_s + t) * 1e6), 10**6)
    return second // 3600 % 24, second // 60 % 60, second % 60, micros


TIME_FORMATS = {
    "seconds": lambda t: f"{t:.6f}",
    "before a trigger": lambda t: f"{t - 0.1:+.6E}",
    "after row numbers": lambda t: f"{round(t * 12_500)},{t:.6f}",
    "epoch s": lambda t: f"{1_790_000_000 + t:.6f}",
    "LabVIEW's epoch": lambda t: f"{3_870_000_000 + t:.6f}",
    "epoch ms": lambda t: f"{1_790_000_000_000 + t * 1e3:.3f}",
    "epoch us": lambda t: 1_790_000_000 * 10**6 + round(t * 1e6),
    "epoch ns": lambda t: 1_790_000_000 * 10**9 + round(t * 1e9),
    "clock": lambda t: "{},{},{},{:.5g}".format(*to_clock_fields(t)),
    "clock within a second": lambda t: "{},{},{},{}".format(*to_clock_fields(t, 1000.1)),
    "clock over midnight": lambda t: "{},{},{}.{:06}".format(*to_clock_fields(t, 86_399.9)),
    "date and clock": lambda t: "2026,10,12,{},{},{},{}".format(*to_clock_fields(t)),
    "clock with ms and us": lambda t: "{},{},{},{},{}".format(
        *to_clock_fields(t)[:3], *divmod(to_clock_fields(t)[3], 1000)
    ),
    "clock in one cell, and us": lambda t: "{}:{:02}:{:02},{}".format(*to_clock_fields(t)),
}


@pytest.mark.parametrize("style", TIME_FORMATS)
def test_unnamed_times_give_the_rate_and_reveal_gaps(tmp_path, style):
    def format_row(t, x):
        return f"{TIME_FORMATS[style](t)},{x}"

    last = f"column {format_row(0, 0).count(',') + 1}"
    assert check_and_get_metadata(write_and_open(tmp_path, format_rows(format_row))) == [(last, 12_500, None)]
    for missing in ([1700], range(1000, 1400), range(7, SAMPLE_COUNT, 40)):
        with pytest.raises(RecordingError, match="has a hole"):
            write_and_open(
                tmp_path, format_rows(format_row, missing=missing), sample_rate_hz=12_500
            ).get_single_recording()


@pytest.mark.parametrize(
    ("header", "style"),
    [
        ("timestamp", "epoch ms"),
        ("time", "epoch us"),
        ("ts", "epoch ns"),
        ("時間", "seconds"),
        ("Hour,Minute,Second,Microsecond", "clock"),
    ],
)
def test_named_times_with_no_unit(tmp_path, header, style):
    text = f"{header},DE\n" + format_rows(lambda t, x: f"{TIME_FORMATS[style](t)},{x}")
    assert check_and_get_metadata(write_and_open(tmp_path, text)) == [("DE", 12_500, None)]


def test_whole_milliseconds_are_coarser_than_the_samples(tmp_path):
    text = format_rows(lambda t, x: f"{1_790_000_000_000 + int(t * 1e3)},{x}", rate_hz=3200)
    assert check_and_get_metadata(write_and_open(tmp_path, text)) == [("column 2", 3200, None)]


def test_times_in_an_unknown_unit_give_no_rate_but_reveal_gaps(tmp_path):
    with pytest.raises(RecordingError, match="states no sample rate"):
        write_and_open(tmp_path, format_rows(lambda t, x: f"{t * 1e3:.3f},{x}")).get_single_recording()
    with pytest.raises(RecordingError, match="has a hole"):
        write_and_open(
            tmp_path, format_rows(lambda t, x: f"{t * 1e3:.3f},{x}", missing=[900]), sample_rate_hz=12_500
        ).get_single_recording()


def test_stated_rate_overrides_a_ramp_and_stuck_sensors_are_not_a_clock(tmp_path):
    assert (
        write_and_open(tmp_path, "fs = 8000\n" + format_rows(lambda t, x: f"{t:.6f},{x}"))
        .get_single_recording()
        .sample_rate_hz
        == 8000
    )
    assert len(write_and_open(tmp_path, format_rows(lambda t, x: f"0,3,7,{x}"), sample_rate_hz=8000).recordings) == 4


def test_row_numbers_may_wrap_but_not_skip(tmp_path):
    def format_row(t, x):
        return f"{round(t * 12_500) % 1024},{x}"

    assert check_and_get_metadata(write_and_open(tmp_path, format_rows(format_row), sample_rate_hz=8000)) == [
        ("column 2", 8000, None)
    ]
    with pytest.raises(RecordingError, match="has a hole"):
        write_and_open(tmp_path, format_rows(format_row, missing=[700]), sample_rate_hz=8000).get_single_recording()


def test_one_timestamp_per_block_is_not_a_signal(tmp_path):
    text = format_rows(lambda t, x: f"{1_790_000_000_000 + int(t * 10) * 100},{x}")
    assert check_and_get_metadata(write_and_open(tmp_path, text, sample_rate_hz=12_500)) == [("column 2", 12_500, None)]


def format_rows_with_settings(settings):
    cells = iter(settings)
    return format_rows(lambda t, x: f"{next(cells, ',')},,{t:.9f},{x},")


SCOPE_FILES = {
    "numbered channel": ("x-axis,1\nsecond,Volt\n" + format_rows(lambda t, x: f"{t:+E},{x}"), [("1", "Volt")]),
    "numbered channels": (
        "x-axis,1,2\nsecond,Volt,Volt\n" + format_rows(lambda t, x: f"{t:+E},{x},{x}"),
        [("1", "Volt"), ("2", "Volt")],
    ),
    "settings beside": (
        format_rows_with_settings(["Trigger Time,10:00", "Source,CH1", "Vertical Units,V"]),
        [("column 5", "V")],
    ),
    "settings above each": (
        "Model,X\nVertical Units,V,A\nLabel,,\nTIME,CH1,CH2\n" + format_rows(lambda t, x: f"{t:E},{x},{x}"),
        [("CH1", "V")],
    ),
    "settings by channel": (
        "Sample Interval,CH1:0.00008\nVertical Units,CH1:V\nIndex,Value\n"
        + format_rows(lambda t, x: f"{t * 12_500:.0f},{x}"),
        [("Value", "V")],
    ),
    "step in the units": (
        "X,CH1,Start,Increment,\nSequence,Volt,-1.2e-03,8.000000e-05\n"
        + format_rows(lambda t, x: f"{t * 12_500:.0f},{x},"),
        [("CH1", "Volt")],
    ),
    "step in the names": (
        "CH1V,t0 =-6.0e-03, tInc = 8.0e-05,\n" + format_rows(lambda t, x: f"{x},,"),
        [("CH1V", None)],
    ),
    "units alone": ("Second,Volt\n" + format_rows(lambda t, x: f"{t:E},{x}"), [("Volt", "Volt")]),
}


@pytest.mark.parametrize("style", SCOPE_FILES)
def test_oscilloscope_headers(tmp_path, style):
    text, expected = SCOPE_FILES[style]
    assert check_and_get_metadata(write_and_open(tmp_path, text)) == [(name, 12_500, unit) for name, unit in expected]


def build_lvm(step="8.000000E-5", unit="g", name="ai0", times=False, segments=1, rate_hz=12_500):
    text = "LabVIEW Measurement\t\nWriter_Version\t2\nSeparator\tTab\nDecimal_Separator\t.\n"
    text += f"X_Columns\t{'One' if times else 'No'}\n***End_of_Header***\t\n"
    lines = format_rows(lambda t, x: f"{f'{t:.6f}' if times else ''}\t{x}", rate_hz).splitlines(keepends=True)
    for start in range(0, SAMPLE_COUNT, length := SAMPLE_COUNT // segments):
        text += f"\t\nNotes\tRig 2\nChannels\t1\t\nSamples\t{length}\t\nY_Unit_Label\t{unit}\t\n"
        text += f"X0\t{start / rate_hz:.10E}\t\nDelta_X\t{step}\t\n***End_of_Header***\t\t\nX_Value\t{name}\tComment\n"
        text += "".join(lines[start : start + length])
    return text


SPECIAL_BLOCK = "***Start_Special***\nPacket_Notes\n\n12\t0.5\nChannels\t7\n***End_Special***\t\n"
LVM_EDITS = {
    "special blocks": lambda text: text.replace("Comment\n", f"Comment\n{SPECIAL_BLOCK}").replace(
        "Notes\t", f"{SPECIAL_BLOCK}Notes\t"
    ),
    "a special block at the end": lambda text: text + SPECIAL_BLOCK,
    "trailing spaces": lambda text: text.replace("\n", "  \n"),
    "carriage returns": lambda text: text.replace("\n", "\r"),
    "no last line end": lambda text: text.rstrip(),
    "empty lines": lambda text: text.replace("\n", "\n\n"),
    "rows filled up": lambda text: text.replace("\n", "\t\t\n"),
    "semicolons": lambda text: text.replace("\t", ";").replace(".", ","),
    "no decimal mark stated": lambda text: text.replace("Decimal_Separator\t.\n", "").replace(".", ","),
}


@pytest.mark.parametrize("times", [False, True])
@pytest.mark.parametrize("style", LVM_EDITS)
def test_lvm_formatting_variants(tmp_path, style, times):
    assert check_and_get_metadata(
        write_and_open(tmp_path, LVM_EDITS[style](build_lvm(times=times, segments=2)), "part.lvm")
    ) == [("ai0", 12_500, "g")]


def test_lvm_that_ends_in_a_special_block_is_truncated(tmp_path):
    assert write_and_open(tmp_path, build_lvm() + SPECIAL_BLOCK[:33], "part.lvm").get_single_recording().defect


@pytest.mark.parametrize("rate_hz", [2560, 3000, 4096, 5120, 6400, 7000, 8192, 25_600 / 3, 9600, 10_000, 25_600])
def test_rate_is_recovered_from_an_interval_with_six_decimals(tmp_path, rate_hz):
    step = f"{1 / rate_hz:.6f}"
    assert write_and_open(
        tmp_path, build_lvm(step, segments=3, rate_hz=rate_hz), "a.lvm"
    ).get_single_recording().sample_rate_hz == pytest.approx(rate_hz)
    assert write_and_open(
        tmp_path, f"dt = {step}\n" + format_rows(lambda t, x: x)
    ).get_single_recording().sample_rate_hz == pytest.approx(rate_hz)


def test_interval_that_fits_two_standard_rates_is_refused(tmp_path):
    with pytest.raises(RecordingError, match="may be 50000 or 51200 Hz"):
        write_and_open(tmp_path, build_lvm("0.000020"), "part.lvm").get_single_recording()
    assert load_recording(tmp_path / "part.lvm", sample_rate_hz=51_200).sample_rate_hz == 51_200


def test_format_is_detected_from_content_if_the_suffix_is_generic(tmp_path):
    parts = tmp_path / "parts"
    parts.mkdir()
    for name in ("2026.01.01.10.00.00", "2026.01.01.10.00.10", "a.dat", "b.lvm", "c.bak"):
        assert check_and_get_metadata(write_and_open(parts, format_rows(lambda t, x: f"{t:.6f}\t{x}"), name)) == [
            ("column 2", 12_500, None)
        ]
    assert check_and_get_metadata(write_and_open(parts, build_lvm(), "d.txt")) == [("ai0", 12_500, "g")]
    assert load_recording(write_channels(parts / "e", ("Rig", "DE", SAMPLES, WAVEFORM_PROPERTIES))).channel == "DE"
    with pytest.raises(RecordingError, match="no known type"):
        write_and_open(parts, "Recorded on rig 2.\n", "README")
    serials = ["2026.01.01.10.00.00", "2026.01.01.10.00.10", "a", "b", "d", "e"]
    assert [open_recordings(path).serial for path in find_recordings([parts])] == serials
    list(convert_files([parts], tmp_path / "copies", ReadOptions()))
    assert sorted(path.stem for path in (tmp_path / "copies").iterdir()) == serials


def build_rig_tree(fast_hz=(64_000,)):
    axes = [{"Name": "", "Raster": f"clock {rate}", "Data": np.arange(SAMPLE_COUNT) / rate} for rate in fast_hz]
    axes.append({"Name": "", "Raster": "slow", "Data": np.arange(188) / 4000})
    signals = {
        "speed": ("slow", "", 1500 + make_noise(188, dtype="f8")),
        "phase_current_1": (axes[0]["Raster"], "", np.sin(np.arange(SAMPLE_COUNT) / 20)),
        "vibration_1": (axes[0]["Raster"], "g", SAMPLES),
    }
    named = [{"Name": n, "Raster": r, "Unit": u, "Device": np.empty(0), "Data": x} for n, (r, u, x) in signals.items()]
    return {"X": axes, "Y": named}


def save_v7(path, tree):
    savemat(path, {"run": tree}, do_compression=True)


def save_v73(path, tree):
    with h5py.File(path, "w", userblock_size=512) as file:

        def store_value(value):
            is_text = isinstance(value, str)
            data = np.uint16([*map(ord, value)]) if is_text else value
            dataset = file.create_dataset(f"#refs#/{len(file.get('#refs#', ()))}", data=data if len(data) else [0, 0])
            dataset.attrs.update(MATLAB_class=np.bytes_("char" if is_text else "double"), MATLAB_empty=not len(data))
            return dataset.ref

        for name, structs in tree.items():
            for field in structs[0]:
                file[f"run/{name}/{field}"] = np.array(
                    [store_value(struct[field]) for struct in structs], h5py.ref_dtype
                )
            file[f"run/{name}"].attrs["MATLAB_class"] = np.bytes_("struct")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


@pytest.mark.parametrize("save", [save_v7, save_v73])
def test_structs_with_name_fields(tmp_path, save):
    save(path := tmp_path / "part.mat", build_rig_tree((64_000, 32_000)))
    file = open_recordings(path)
    assert check_and_get_metadata(file) == [("run/Y/vibration_1", 64_000, "g")]
    assert file.speeds[0].read() == pytest.approx(1500, abs=2)


def test_a_named_struct_with_no_samples_or_no_clear_times_is_refused(tmp_path):
    tree = build_rig_tree()
    tree["Y"].append(tree["Y"][2] | {"Name": "vibration_2", "Data": np.empty(0)})
    save_v7(path := tmp_path / "part.mat", tree)
    assert list(open_recordings(path).refused) == ["run/Y/vibration_2"]
    tree = build_rig_tree((64_000, 32_000))
    tree["Y"][2]["Raster"] = "another"
    save_v7(path, tree)
    with pytest.raises(RecordingError, match="may be 32000 or 64000 Hz"):
        load_recording(path)


@pytest.mark.parametrize("unit", ["mm/h", "l/min", "NTU", "pcs"])
def test_slow_log_in_another_unit_is_skipped(tmp_path, unit):
    slow = {"wf_increment": 0.5, "unit_string": unit}
    path = write_channels(
        tmp_path / "part.tdms",
        ("Log", "Accel", make_noise(), WAVEFORM_PROPERTIES),
        ("Plant", "Rain", make_noise(60), slow),
    )
    assert load_recording(path).channel == "Log/Accel"
    write_channels(
        path,
        ("Log", "Accel", make_noise(), WAVEFORM_PROPERTIES),
        ("Plant", "Fan end", make_noise(60), slow | {"unit_string": "LSB"}),
    )
    assert len(open_recordings(path).recordings) == 2


def test_a_sensitivity_applies_under_a_model_with_no_unit(tmp_path):
    model = toy.write_toy_model(tmp_path / "model", unit=None)
    results = [
        score_part(
            toy.write_part(tmp_path / "part.tdms", {"DE": toy.make_good_signal(2) * gain}, unit=unit), model, options
        )
        for gain, unit, options in ((1, "g", None), (0.1, "Volts", ReadOptions(sensitivity_mv_per_g=100)))
    ]
    in_g, in_volts = ({value.name: value.value for value in result.points[0].values} for result in results)
    assert in_volts == pytest.approx(in_g, rel=1e-3, nan_ok=True)
    assert results[1].verdict == results[0].verdict == Verdict.PASS


@pytest.mark.parametrize(("encoding", "names"), [("shift_jis", ["駆動側", "反対側"]), ("gbk", ["驱动端", "风扇端"])])
@pytest.mark.parametrize("saved_as", [None, "utf-8", "utf-16"])
def test_text_in_a_code_page(tmp_path, encoding, names, saved_as):
    (tmp_path / "a.csv").write_text(
        f"t,{','.join(names)}\n" + format_rows(lambda t, x: f"{t:.6f},{x},{x}"), saved_as or encoding
    )
    (tmp_path / "a.lvm").write_text(build_lvm(name=names[0]), saved_as or encoding)
    assert check_and_get_metadata(open_recordings(tmp_path / "a.csv", encoding=encoding)) == [
        (n, 12_500, None) for n in names
    ]
    assert open_recordings(tmp_path / "a.lvm", encoding=encoding).get_single_recording().channel == names[0]
