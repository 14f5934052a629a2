"""Bounds on limits that are learned again, relative to the first commissioning.

A part that passed was within the limits, so it is no evidence that they are too narrow. Only confirmed good parts may
widen a limit, and only by what the user accepts, counted from the first limits and not from the latest.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from mskacnn.analysis.values import grid
from mskacnn.analysis.values.measurement import is_same_speed
from mskacnn.decision.values import get_definition
from mskacnn.frozen import ModelMetadata, WindowReference
from mskacnn.frozen.metadata import FirstLimits
from mskacnn.frozen.references import Baseline, LineReference, ReferenceSpectrum, SpeedGroup, ValueReference

ACCEPTED_DB = 2.0
_MIN_PARTS_TO_TIGHTEN = 20  # fewer parts underestimate the scatter of good ones
_SPECTRA = {"tone_db": "tones", "band_db": "bands"}  # the label of each spectrum field
_DISTANCE = "spectral_distance"
_DB_PER_LOG_ODDS = 10 / math.log(10)

# Limits by name, in dB, signed so that larger is wider. A spectrum has one element per cell, and NaN for no limit.
type _Widths = dict[str, np.ndarray]


class LimitChange(NamedTuple):
    """A limit at the first commissioning and now. `wider_db` is negative if it has tightened."""

    limit: str
    first: float
    now: float
    wider_db: float


def clamp_relearned_limits(
    new: ModelMetadata, served: ModelMetadata, confirmed: ModelMetadata, accepted_db: float = ACCEPTED_DB
) -> ModelMetadata:
    """Return `new` with bounded limits. It was fitted on all parts, and `confirmed` on the confirmed ones, if any."""
    if new.reference is None or served.reference is None:
        return new
    first = served.first_limits or FirstLimits(served.reference, served.value_reference)
    first = replace(first, lines=first.lines or served.line_reference or new.line_reference)
    reference = new.reference
    may_tighten = reference.part_count >= _MIN_PARTS_TO_TIGHTEN

    def clamp_widths(*sources: _Widths) -> _Widths:
        """Combine the widths of the new, served, first and confirmed models, which `sources` holds in that order."""
        widths = {}
        for name in sources[1] | sources[0]:
            new_db, served_db, first_db, confirmed_db = (source.get(name, np.nan) for source in sources)
            max_db = np.fmax(np.fmax(served_db, first_db), np.minimum(confirmed_db, first_db + accepted_db))
            width_db = np.where(np.isnan(new_db), served_db, np.fmin(new_db, max_db))
            widths[name] = width_db if may_tighten else np.fmax(width_db, served_db)
        return widths

    if lines := new.line_reference:
        line_sources = (lines, served.line_reference, first.lines, confirmed.line_reference)
        widths = clamp_widths(*(_get_limit_widths(source.limits if source else {}) for source in line_sources))
        new = replace(new, line_reference=replace(lines, limits=_replace_limit_widths(lines.limits, widths)))
    if served.unit not in (None, new.unit):  # a model without a unit took the same numbers, unconverted
        return replace(new, first_limits=FirstLimits(reference, new.value_reference, first.lines))

    if _get_window_settings(new) == _get_window_settings(served):
        references = (reference, served.reference, first.reference, confirmed.reference)
        reference = _replace_window_widths(reference, clamp_widths(*map(_get_window_widths, references)))
    else:
        first = replace(first, reference=reference)
    if (new.start_s, new.stop_s) == (served.start_s, served.stop_s):
        reference = replace(reference, min_duration_s=served.reference.min_duration_s)

    values, groups, first_groups = new.value_reference, [], []
    for layout in served.value_reference.groups if served.value_reference and values else ():
        sources = (values, served.value_reference, first.values, confirmed.value_reference)
        fitted, _, first_group, _ = matches = [_find_group(source, layout) for source in sources]
        # What the served model lacks, such as the spectra of format 1, comes from the new one.
        group = replace(layout, rpm=layout.rpm or fitted.rpm, spectrum=layout.spectrum or fitted.spectrum)
        widths = clamp_widths(*(_get_group_widths(match, group) for match in matches))
        group = _replace_group_widths(replace(group, limits=layout.limits | fitted.limits), widths)
        is_shape_near = _compute_shape_widening_db(fitted, first_group) <= (accepted_db if confirmed.reference else 0)
        groups.append(_copy_shape(fitted if may_tighten and fitted.shape and is_shape_near else layout, group))
        limits, spectrum = groups[-1].limits | first_group.limits, first_group.spectrum or group.spectrum
        first_groups.append(
            replace(groups[-1], limits=limits, spectrum=spectrum, shape=first_group.shape or groups[-1].shape)
        )
    if values and groups:
        values, first = (
            replace(values, groups=tuple(groups)),
            replace(first, values=ValueReference(groups=tuple(first_groups))),
        )
    return replace(new, reference=reference, value_reference=values, first_limits=first)


def list_limit_changes(metadata: ModelMetadata) -> Iterator[LimitChange]:
    """Yield each learned limit with its first commissioned value. For a spectrum, yield the cell that widened most."""
    if (first := metadata.first_limits) is None or metadata.reference is None:
        return
    first_widths = _get_window_widths(first.reference)
    for name, width in _get_window_widths(metadata.reference).items():
        sign, first_db, now_db = -1 if name.endswith("min") else 1, float(first_widths[name]), float(width)
        yield LimitChange(f"window {name} (dB)", sign * first_db, sign * now_db, now_db - first_db)
    yield from _compare_limits(_get_line_limits(first.lines), _get_line_limits(metadata.line_reference), "")
    groups = metadata.value_reference.groups if metadata.value_reference else ()
    for group in groups:
        first_group, suffix = _find_group(first.values, group), f" at {group.rpm:g} rpm" if len(groups) > 1 else ""
        yield from _compare_limits(first_group.limits, group.limits, suffix)
        first_widths = _get_group_widths(first_group, group)
        for name, width in _get_group_widths(group, group).items():
            if name in _SPECTRA and name in first_widths and group.spectrum:
                index = int(np.argmax(np.nan_to_num(width - first_widths[name], nan=-np.inf)))
                label = f"{_SPECTRA[name]} near {grid.lower_edge_hz(group.spectrum.first_cell + index):.0f} Hz (dB)"
                first_db, now_db = float(first_widths[name][index]), float(width[index])
                yield LimitChange(label + suffix, first_db, now_db, now_db - first_db)
        if group.shape and first_group.shape:
            widening_db = round(_compute_shape_widening_db(group, first_group), 1)
            yield LimitChange(f"spectral shape (dB){suffix}", 0.0, widening_db, widening_db)


def _get_line_limits(reference: LineReference | None) -> dict[str, Baseline]:
    return reference.limits if reference else {}


def _compare_limits(first: Mapping[str, Baseline], now: Mapping[str, Baseline], suffix: str) -> Iterator[LimitChange]:
    first_widths, widths = _get_limit_widths(first), _get_limit_widths(now)
    for name in (name for name in widths if name in first_widths and name != _DISTANCE):  # reported with its shape
        yield LimitChange(name + suffix, first[name].limit, now[name].limit, float(widths[name] - first_widths[name]))


def _get_window_settings(metadata: ModelMetadata) -> tuple[object, ...]:
    """Return the settings that must be equal for two models' window limits to be comparable."""
    measure_names = metadata.reference and list(metadata.reference.limits_db)
    return metadata.sample_rate_hz, metadata.window_samples, metadata.band_hz, measure_names


def _get_window_widths(reference: WindowReference | None) -> _Widths:
    limits_db = reference.limits_db if reference else {}
    return {
        f"{name} {side}": np.array(width)
        for name, (low, high) in limits_db.items()
        for side, width in (("min", -low), ("max", high))
    }


def _replace_window_widths(reference: WindowReference, widths: _Widths) -> WindowReference:
    limits_db = {
        name: (round(-float(widths[f"{name} min"]), 2), round(float(widths[f"{name} max"]), 2))
        for name in reference.limits_db
    }
    return replace(reference, limits_db=limits_db)


def _get_limit_widths(limits: Mapping[str, Baseline]) -> _Widths:
    """Return `limits` in dB. Log-odds count from their typical value, which differs between two networks."""
    widths = {}
    for name, baseline in limits.items():
        if name.endswith("log_odds"):
            widths[name] = np.array(_DB_PER_LOG_ODDS * (baseline.limit - baseline.typical))
        else:
            is_db = get_definition(name).unit == "dB"
            widths[name] = np.array(baseline.limit if is_db else 20 * math.log10(baseline.limit))
    return widths


def _replace_limit_widths(limits: Mapping[str, Baseline], widths: _Widths) -> dict[str, Baseline]:
    """Return `limits` moved to `widths`. A limit that moves down takes its typical value along."""
    moved = {}
    for name, width_db in _get_limit_widths(limits).items():
        (typical, limit), change_db = (limits[name].typical, limits[name].limit), float(widths[name] - width_db)
        if name.endswith("log_odds"):
            limit += change_db / _DB_PER_LOG_ODDS
        elif get_definition(name).unit == "dB":
            typical, limit = typical + min(change_db, 0), limit + change_db
        else:
            typical, limit = typical * 10 ** (min(change_db, 0) / 20), limit * 10 ** (change_db / 20)
        moved[name] = Baseline(float(f"{typical:.4g}"), float(f"{limit:.4g}")) if change_db else limits[name]
    return moved


def _find_group(reference: ValueReference | None, target: SpeedGroup) -> SpeedGroup:
    """Return the group of `reference` at the speed of `target`, or an empty one."""
    group = reference and reference.find_nearest_group(target.rpm)
    return group if group and is_same_speed(group.rpm, target.rpm) else SpeedGroup(limits={})


def _get_group_widths(group: SpeedGroup, target: SpeedGroup) -> _Widths:
    """Return the limits of `group`, with its spectra on the cells of `target`."""
    widths = _get_limit_widths(group.limits)
    if group.spectrum and target.spectrum:
        widths |= {name: _align_spectrum(group.spectrum, name, target.spectrum) for name in _SPECTRA}
    return widths


def _align_spectrum(spectrum: ReferenceSpectrum, name: str, target: ReferenceSpectrum) -> np.ndarray:
    """Return the field `name` of `spectrum` on the cells of `target`, with NaN where it has no cell."""
    levels_db = getattr(spectrum, name)
    cells = np.arange(len(target.tone_db)) + target.first_cell - spectrum.first_cell
    return np.interp(cells, np.arange(len(levels_db)), levels_db, left=np.nan, right=np.nan)


def _replace_group_widths(group: SpeedGroup, widths: _Widths) -> SpeedGroup:
    spectra = {name: tuple(np.round(widths[name], 1).tolist()) for name in _SPECTRA if name in widths}
    spectrum = group.spectrum and replace(group.spectrum, **spectra)
    return replace(group, limits=_replace_limit_widths(group.limits, widths), spectrum=spectrum)


def _copy_shape(source: SpeedGroup, group: SpeedGroup) -> SpeedGroup:
    """Return `group` with the spectral shape of `source`, and its limit, which holds only for that shape."""
    limits = {name: baseline for name, baseline in group.limits.items() if name != _DISTANCE}
    return replace(
        group, shape=source.shape, limits=limits | ({_DISTANCE: source.limits[_DISTANCE]} if source.shape else {})
    )


def _compute_shape_widening_db(group: SpeedGroup, first: SpeedGroup) -> float:
    """Return how much further than `first` the spectral shape of `group` lets any band deviate, up or down."""
    if not (group.shape and first.shape):
        return 0.0
    if (group.shape.first_cell, len(group.shape.mean_db)) != (first.shape.first_cell, len(first.shape.mean_db)):
        return math.inf
    reach_db, first_reach_db = (
        source.limits[_DISTANCE].limit * np.sqrt(np.diag(np.linalg.inv(shape.precision_matrix)))
        for source, shape in ((group, group.shape), (first, first.shape))
    )
    return float((np.abs(np.subtract(group.shape.mean_db, first.shape.mean_db)) + reach_db - first_reach_db).max())
