import numpy as np
import pytest

from mskacnn.errors import ManifestError, UsageError
from mskacnn.recordings import read_manifest, write_manifest
from tdms_files import WAVEFORM_PROPERTIES, make_noise, write_channels

MANIFEST = """path,label,bearing,sample_rate_hz,rpm,size_in,load_hp
runs/prüf 1.tdms,normal,B1,12000,1797.5,0,0
runs/b.tdms,inner_race,B2,12000,1772,0.007,1
runs/c.tdms,Cage Crack,B3,,1750,0.014,2
"""


@pytest.fixture
def directory(tmp_path):
    (tmp_path / "runs").mkdir()
    for name in ("prüf 1", "b", "c"):
        write_channels(tmp_path / "runs" / f"{name}.tdms", ("Rig", "acc", make_noise(24_000), WAVEFORM_PROPERTIES))
    return tmp_path


def write_and_read(directory, text, where=(), encoding="utf-8"):
    (directory / "list.csv").write_text(text, encoding, newline="")
    return read_manifest(directory / "list.csv", where)


def to_german_locale(text):
    return text.replace(",", ";").replace("0.0", "0,0").replace("1797.5", "1.797,50").replace("\n", "\r\n")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (to_german_locale(MANIFEST), "cp1252"),
        ("sep=;\nLager;;\n;;\n" + to_german_locale(MANIFEST) + ";;;\r\n", "utf-8-sig"),
        (MANIFEST.replace(",", "\t").replace("runs/", "runs\\"), "utf-16"),
        (MANIFEST.replace(",", " , ").replace("\n", "\r"), "utf-8"),
        (MANIFEST.replace("path,label", "PATH,Label").replace("sample_rate_hz", "Sample Rate (Hz)"), "utf-8"),
        (MANIFEST.replace("normal", "Normal").replace("inner_race", "Inner Race").replace("12000", "1.2E+04"), "utf-8"),
    ],
    ids=range(6),
)
def test_manifest_dialects_and_encodings(directory, text, encoding):
    assert write_and_read(directory, text, encoding=encoding) == write_and_read(directory, MANIFEST)
    assert write_and_read(directory, text, ["size_in=0.007"], encoding) == write_and_read(directory, MANIFEST)[1:2]


def test_one_class_or_bearing_in_several_spellings(directory):
    rows = write_and_read(directory, MANIFEST + "runs/c.tdms,cage  crack,b3\nruns/c.tdms,CAGE_CRACK,B4\n")
    assert [(row.label, row.bearing) for row in rows[2:]] == [("Cage Crack", "B3")] * 2 + [("Cage Crack", "B4")]


@pytest.mark.parametrize(
    ("where", "bearings"),
    [
        (["size_in=.007"], ["B2"]),
        (["size_in=0,007"], ["B2"]),
        (["size_in=0,0.0070"], ["B1", "B2"]),
        (["Load HP=0,1.0", "LABEL=Inner Race, cage crack"], ["B2"]),
        (["sample_rate_hz="], ["B3"]),
    ],
)
def test_where_selects_rows(directory, where, bearings):
    assert [row.bearing for row in write_and_read(directory, MANIFEST, where)] == bearings


@pytest.mark.parametrize(
    ("text", "where", "cause"),
    [
        (MANIFEST, ["load_hp=1,7"], "no row has load_hp = '7'. It has '0', '1', '2'"),
        (MANIFEST, ["speed=1"], "no column 'speed'.* 'rpm'"),
        (MANIFEST, ["load_hp=1", "label=normal"], "no row meets all"),
        (MANIFEST.replace("1772", "1.772"), [], "line 3: rpm '1.772' could be 1772 or about 1"),
        (MANIFEST.replace("1772", "fast"), [], "line 3: rpm is 'fast'"),
        (MANIFEST.replace("0.007", "0,007"), [], "line 3 has more cells"),
        (MANIFEST.replace("b.tdms", "x.tdms"), [], "line 3: there is no file"),
        (MANIFEST.replace("inner_race", ""), [], "line 3: has no label"),
        (MANIFEST.replace("label", "kind"), [], "no header row"),
        (MANIFEST.replace("load_hp", "RPM"), [], "a column twice"),
        ("path,label\n", [], "lists no recordings"),
    ],
    ids=range(11),
)
def test_a_bad_manifest_names_the_cause(directory, text, where, cause):
    with pytest.raises(ManifestError, match=cause):
        write_and_read(directory, text, where)


def test_where_needs_a_value(directory):
    with pytest.raises(UsageError, match="COLUMN=A,B"):
        write_and_read(directory, MANIFEST, ["load_hp"])


def test_a_row_applies_its_columns(directory):
    (row,) = write_and_read(directory, "path,label,rpm,unit,start_s,stop_s\nruns/b.tdms,ball,900,G,0.5,1.5\n")
    recording = row.load_recording()
    assert (recording.rpm, recording.duration_s) == (900, 1)
    np.testing.assert_array_equal(recording.read(), make_noise(24_000)[6000:18_000])


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [("sample_rate_hz", 48_000, "is at 12000 Hz"), ("unit", "V", "is in 'g'"), ("start_s", 3, "lasts 2 s")],
)
def test_a_row_may_not_contradict_its_file(directory, column, value, cause):
    with pytest.raises(ManifestError, match=f"line 2: .*{cause}"):
        write_and_read(directory, f"path,label,{column}\nruns/b.tdms,ball,{value}\n")[0].load_recording()


def test_directory_with_a_subdirectory_per_class(tmp_path):
    for name in ("Normal", "Outer Race/day 1"):
        (tmp_path / name).mkdir(parents=True)
        write_channels(tmp_path / name / "part.tdms", ("Rig", "acc", make_noise(), WAVEFORM_PROPERTIES))
    assert [(row.label, row.load_recording().sample_count) for row in read_manifest(tmp_path)] == [
        ("normal", 2000),
        ("outer_race", 2000),
    ]


@pytest.mark.platform
def test_written_manifest_round_trips_and_escapes_formulas(directory):
    write_manifest(directory / "lists/a.csv", [{"path": directory / "runs/b.tdms", "label": "=1+1", "rpm": 123.456}])
    assert (directory / "lists/a.csv").read_text().splitlines()[1] == "../runs/b.tdms,'=1+1,123.4560"
    (row,) = read_manifest(directory / "lists/a.csv")
    assert (row.path.resolve(), row.label, row.rpm) == ((directory / "runs/b.tdms").resolve(), "=1+1", 123.456)


def test_every_row_of_the_real_manifests_loads(data):
    rows = [row for manifest in data.glob("*/manifest*.csv") for row in read_manifest(manifest)]
    assert len(rows) == 100
    assert all(row.load_recording().sample_rate_hz == row.sample_rate_hz for row in rows)
