"""The private and undocumented library APIs that the readers use. A failure means that an adapter needs an update."""

import inspect
import io
from datetime import datetime

import lvm_read
import numpy as np
import pytest
import pyuff
from scipy.io import loadmat, savemat

from mskacnn.recordings.formats import matlab, nptdms_adapter, uff
from tdms_files import WAVEFORM_PROPERTIES, build_linear_scale, build_segment, make_noise, write_channels

CHANNEL_PATH = "/'Rig'/'DE'"


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (nptdms_adapter.TdmsReader._read_lead_in, "self file segment_position is_index_file"),
        (nptdms_adapter.TdmsSegment, "position toc_mask next_segment_pos data_position segment_incomplete index"),
        (
            nptdms_adapter.TdmsSegment.read_segment_objects,
            "self file previous_segment_objects index_cache previous_segment",
        ),
        (nptdms_adapter.RawChannelDataChunk, "data scaler_data"),
        (nptdms_adapter.get_scaling, "channel_properties group_properties file_properties"),
        (uff._extract58, "dataset_data header_only"),
        (lvm_read.read_lines, "lines separator"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_signature_is_unchanged(function, expected):
    assert list(inspect.signature(function).parameters) == expected.split()


@pytest.mark.parametrize(("storage", "scaler"), [("contiguous", None), ("interleaved", None), ("daqmx", 0)])
def test_nptdms_segment_metadata(tmp_path, storage, scaler):
    channels = {"DE": make_noise(10), "FE": make_noise(10, dtype="i2")}
    content = build_segment(channels, storage=storage, properties=WAVEFORM_PROPERTIES) * 5
    (path := tmp_path / "part.tdms").write_bytes(content)
    with path.open("rb") as file:
        layout = nptdms_adapter.read_layout(file, "cp1252")
    assert (layout.counts[CHANNEL_PATH, scaler], layout.defect) == (50, None)
    assert layout.properties[CHANNEL_PATH] == WAVEFORM_PROPERTIES
    assert sum(run.pattern.size * run.repeats for run in layout.runs) == len(content)


def test_nptdms_timestamps_and_code_pages(tmp_path):
    start = datetime(2026, 10, 12, 8, 19, 16, 500_000)
    path = write_channels(tmp_path / "part.tdms", ("Rig", "DE", make_noise(10), {"start": start, "location": "S?d"}))
    path.write_bytes(path.read_bytes().replace(b"S?d", "Süd".encode("cp1252")))
    with path.open("rb") as file:
        properties = nptdms_adapter.read_layout(file, "cp1252").properties[CHANNEL_PATH]
    assert (properties["start"].as_datetime(), properties["location"]) == (start, "Süd")


def test_nptdms_object_paths():
    names = nptdms_adapter.parse_object_path(CHANNEL_PATH)
    assert (names.is_channel, names.group, names.channel, names.group_path()) == (True, "Rig", "DE", "/'Rig'")


def test_nptdms_scaling():
    scaling = nptdms_adapter.build_scaling(build_linear_scale(2.0, 1.0), {}, {}, [(CHANNEL_PATH, 0)])
    np.testing.assert_array_equal(nptdms_adapter.apply_scaling(scaling, {0: np.arange(3)}), [1, 3, 5])


def test_pyuff_dataset_fields(tmp_path):
    expected = {
        "id1": "Drive end",
        "func_type": 1,
        "rsp_ent_name": "Motor",
        "rsp_node": 2,
        "rsp_dir": 3,
        "abscissa_spacing": 1,
        "abscissa_spec_data_type": 17,
        "abscissa_axis_units_lab": "s",
        "ordinate_spec_data_type": 12,
        "ordinate_axis_units_lab": "g",
    }
    times_s, samples = np.arange(12) / 1000, np.arange(12.0)
    required = {"type": 58, "ref_node": 0, "ref_dir": 0, "orddenom_spec_data_type": 0, "x": times_s, "data": samples}
    pyuff.UFF(str(path := tmp_path / "part.uff")).write_datasets(expected | required, "add")
    (function,) = uff._parse_datasets(path.read_bytes(), "cp1252")
    assert {key: function[key] for key in expected} == expected
    assert (function["num_pts"], function["abscissa_inc"]) == (12, 0.001)
    np.testing.assert_allclose([function["x"], function["data"]], [times_s, samples])


def test_lvm_read_segment_fields():
    lines = ["Operator\tAnna", "Decimal_Separator\t.", "\n", "Channels\t1\t", "Samples\t2", "Y_Unit_Label\tg"]
    lines += ["Delta_X\t0.5", "Custom\t0.50", "X_Value\tDE", "0\t1.5", "0.5\t2.5"]
    parsed = lvm_read.read_lines(lines, "\t")
    assert (parsed["Operator"], parsed["Segments"]) == ("Anna", 1)
    expected = {"Samples": [2], "Y_Unit_Label": ["g"], "Delta_X": [0.5], "Custom": ["0.50"]}
    assert {key: parsed[0][key] for key in expected} == expected
    assert parsed[0]["Channel names"] == ["X_Value", "DE"]
    np.testing.assert_array_equal(parsed[0]["data"], [[0, 1.5], [0.5, 2.5]])


def test_scipy_struct_field_names():
    savemat(stream := io.BytesIO(), {"run": {"fs": 12_000, "unit": "g"}})
    struct = loadmat(stream, struct_as_record=False, squeeze_me=True)["run"]
    assert matlab.convert_struct(struct) == {"fs": 12_000, "unit": "g"}
