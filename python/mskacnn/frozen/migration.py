"""Converts the metadata of model formats 1 and 2, as decoded JSON. Each limit keeps its place."""

from typing import Any

type _Json = dict[str, Any]

_FORMAT_1_LIMIT_FACTORS = {"rms": 2.5, "loudest_rms": 3.0, "peak": 25.0}  # multiples of the typical RMS
_ASSUMED_MARGIN_DB = 9.0  # those formats stored no typical levels; this is the middle of their margins
_UNSUPPORTED_FACTOR = 1.25  # format 2 stopped a part only this far past some limits


def convert_to_format_3(metadata: _Json) -> _Json:
    """Return `metadata` in format 3. A malformed one raises `LookupError`, `TypeError` or `AttributeError`."""
    converted = metadata | {
        "format_version": 3,
        "value_reference": convert_values(metadata.get("value_reference"), metadata.get("reference")),
        "line_reference": (lines := metadata.get("line_reference")) and _convert_lines(lines),
    }
    if first := metadata.get("first_limits"):
        converted["first_limits"] = first | {"values": convert_values(first["values"], first["reference"])}
    return converted


def convert_values(values: _Json | None, window_reference: _Json | None) -> _Json | None:
    """Convert a `value_reference`. Format 1 has none, and gets limits on what is grossly loud from its typical RMS."""
    if values is None and window_reference:
        rms = window_reference["typical_rms"]
        limits = {name: {"max": float(f"{factor * rms:.4g}")} for name, factor in _FORMAT_1_LIMIT_FACTORS.items()}
        values = {"groups": [{"limits": limits}]}

    def convert_limit(name: str, limit: float) -> _Json:
        typical = limit - _ASSUMED_MARGIN_DB if name.endswith("_db") else limit / 10 ** (_ASSUMED_MARGIN_DB / 20)
        return {"typical": min(0.0, typical) if name.endswith("over_good_db") else typical, "limit": limit}

    return values and {
        "groups": [
            group | {"limits": {name: convert_limit(name, limit["max"]) for name, limit in group["limits"].items()}}
            for group in values["groups"]
        ]
    }


def _convert_lines(lines: _Json) -> _Json:
    faults, bias = lines.get("faults", {}), lines.get("good_bias", 0.0)
    sources = [(f"{fault}_line_score", line["score"], 1.0, 0.0) for fault, line in faults.items()]
    for fault, line in lines.get("tonal_faults", {}).items():
        sources.append((f"{fault}_tonal_score", line["score"], _UNSUPPORTED_FACTOR, 0.0))
    sources += [
        ("periodic_impact_score", lines.get("rhythm"), _UNSUPPORTED_FACTOR, 0.0),
        ("network_log_odds", lines.get("mean_odds"), _UNSUPPORTED_FACTOR, bias),  # stored as before that was added
        ("network_burst_log_odds", lines.get("burst_odds"), 1.0, bias),
    ]
    limits = {}
    for name, baseline, factor, offset in sources:
        if baseline:
            typical, width = baseline["typical"] - offset, factor * (baseline["limit"] - baseline["typical"])
            limits[name] = {"typical": round(typical, 6), "limit": round(typical + width, 6)}
    levels_db = {fault: line["level_db"] for fault, line in faults.items()}
    return {"span_s": lines["span_s"], "shows_speed": lines["shows_speed"], "levels_db": levels_db, "limits": limits}
