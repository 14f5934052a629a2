"""Models of formats 1 and 2 load as format 3, with each limit on the value that it applied to."""

import json
import shutil
from functools import reduce
from operator import getitem
from pathlib import Path

import msgspec
import pytest

import mskacnn
from mskacnn.errors import ModelError
from mskacnn.frozen.metadata import parse_metadata
from support import REPOSITORY

RELEASED = REPOSITORY / "tests" / "released"
SOURCE = Path("model.json")
REMOVED = object()


def read_stored_metadata(release):
    return json.loads((RELEASED / release / "model" / "model.json").read_text("utf-8"))


def convert_metadata(stored):
    return parse_metadata(json.dumps(stored), SOURCE)


def get_maxima(group):
    return {name: baseline.limit for name, baseline in group.limits.items()}


@pytest.mark.parametrize(("release", "version"), [("0.1.0", 1), ("0.2.0", 2)])
def test_the_other_keys_are_unchanged_and_the_result_round_trips(release, version):
    stored = read_stored_metadata(release)
    metadata = convert_metadata(stored)
    converted = json.loads(metadata.to_json())
    assert (stored["format_version"], converted["format_version"]) == (version, 3)
    for key in stored.keys() - {"format_version", "value_reference", "line_reference", "first_limits"}:
        assert converted[key] == stored[key], key
    assert parse_metadata(metadata.to_json(), SOURCE) == metadata


def test_format_1_gets_value_limits_from_its_typical_rms():
    stored = read_stored_metadata("0.1.0")
    stored["reference"]["typical_rms"] = 0.2
    metadata = convert_metadata(stored)
    (group,) = metadata.value_reference.groups
    assert get_maxima(group) == {"rms": 0.5, "loudest_rms": 0.6, "peak": 5.0}
    assert metadata.line_reference is None
    assert convert_metadata(stored | {"reference": None}).value_reference is None


def test_format_2_keeps_the_value_limits_of_each_speed_and_the_first_limits():
    stored = read_stored_metadata("0.2.0")
    groups = stored["value_reference"]["groups"]
    groups.append({"rpm": 3600.0, "limits": {"rms": {"max": 7.0}, "burst_db": {"max": 8.0}}})
    stored["first_limits"]["values"]["groups"][0]["limits"]["rms"]["max"] = 3.0
    metadata = convert_metadata(stored)
    for reference, stored_reference in (
        (metadata.value_reference, stored["value_reference"]),
        (metadata.first_limits.values, stored["first_limits"]["values"]),
    ):
        for group, stored_group in zip(reference.groups, stored_reference["groups"], strict=True):
            assert get_maxima(group) == {name: limit["max"] for name, limit in stored_group["limits"].items()}
            assert group.rpm == stored_group["rpm"]
            assert msgspec.json.decode(msgspec.json.encode(group.spectrum)) == stored_group.get("spectrum")


def test_format_2_keeps_the_thresholds_of_its_lines_and_its_network():
    """Format 2 stopped a part at 1.25 times some margins, and stored log-odds as they were before `good_bias`."""

    def make_line(typical, limit, level_db):
        return {"score": {"typical": typical, "limit": limit}, "level_db": level_db}

    lines = {
        "parts": 6,
        "span_s": 2.0,
        "shows_speed": True,
        "faults": {"inner_race": make_line(3.0, 7.0, 5.0), "outer_race": make_line(4.0, 9.0, 6.0)},
        "tonal_faults": {"inner_race": make_line(2.0, 10.0, 8.0)},
        "rhythm": {"typical": 1.0, "limit": 13.0},
        "mean_odds": {"typical": -3.0, "limit": -1.0},
        "burst_odds": {"typical": -2.0, "limit": 2.0},
        "good_bias": 0.25,
    }
    reference = convert_metadata(read_stored_metadata("0.2.0") | {"line_reference": lines}).line_reference
    assert {name: (baseline.typical, baseline.limit) for name, baseline in reference.limits.items()} == {
        "inner_race_line_score": (3.0, 7.0),
        "outer_race_line_score": (4.0, 9.0),
        "inner_race_tonal_score": (2.0, 12.0),
        "periodic_impact_score": (1.0, 16.0),
        "network_log_odds": (-3.25, -0.75),
        "network_burst_log_odds": (-2.25, 1.75),
    }
    assert reference.levels_db == {"inner_race": 5.0, "outer_race": 6.0}
    assert (reference.span_s, reference.has_measurable_speed) == (2.0, True)


@pytest.mark.parametrize("has_class", [False, True])
def test_format_2_has_a_limit_on_ball_mixing_only_with_that_class(has_class):
    stored = read_stored_metadata("0.2.0")
    assert "ball_mixing" in stored["line_reference"]["faults"].keys() - stored["classes"]
    stored["classes"] += ["ball_mixing"] * has_class
    assert ("ball_mixing_line_score" in convert_metadata(stored).line_reference.limits) == has_class


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_the_typical_rms_is_the_stored_one(release):
    stored = read_stored_metadata(release)
    (group,) = convert_metadata(stored).value_reference.groups
    assert group.limits["rms"].typical == stored["reference"]["typical_rms"]


@pytest.mark.parametrize(
    ("release", "key_path", "replacement"),
    [
        *(("0.1.0", ("reference", "typical_rms"), bad) for bad in (REMOVED, None, "0.1", 0, -1, 10**400)),
        ("0.1.0", ("reference",), [1]),
        *(("0.2.0", ("value_reference",), bad) for bad in (3, "text", {"groups": []})),
        *(
            ("0.2.0", ("value_reference", "groups", 0, "limits", "rms"), bad)
            for bad in (None, 1, {}, {"max": "1"}, {"max": 10**400}, {"maximum": 2})
        ),
        ("0.2.0", ("value_reference", "groups", 0, "limits"), []),
        ("0.2.0", ("line_reference", "span_s"), REMOVED),
        ("0.2.0", ("line_reference", "faults"), None),
        ("0.2.0", ("line_reference", "faults", "ball", "score"), REMOVED),
        ("0.2.0", ("line_reference", "faults", "ball", "score", "limit"), -1),
        ("0.2.0", ("line_reference", "good_bias"), "none"),
        ("0.2.0", ("line_reference", "mean_odds"), {"typical": -3.0}),
        ("0.2.0", ("first_limits", "values"), REMOVED),
    ],
    ids=lambda value: "removed" if value is REMOVED else str(value)[:50],
)
def test_malformed_metadata_of_an_earlier_format_raises_model_error(tmp_path, release, key_path, replacement):
    stored, (*parent_keys, key) = read_stored_metadata(release), key_path
    parent = reduce(getitem, parent_keys, stored)
    if replacement is REMOVED:
        del parent[key]
    else:
        parent[key] = replacement
    directory = shutil.copytree(RELEASED / release / "model", tmp_path / "model")
    (directory / "model.json").write_text(json.dumps(stored))
    with pytest.raises(ModelError, match=r"model\.json: is damaged"):
        mskacnn.load_model(directory)
