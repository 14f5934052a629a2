"""From a span of samples to its speed and its fault lines."""

import math
from collections.abc import Collection

import numpy as np

from mskacnn.analysis.lines.combs import HARMONICS, Combs
from mskacnn.analysis.lines.results import Lines
from mskacnn.analysis.lines.speed import find_speed
from mskacnn.analysis.lines.steadying import SteadySpan
from mskacnn.bearings import RACES, Bearing
from mskacnn.frozen.references import LineReference

SPEED_TOLERANCE = 0.08
MAX_SPAN_SAMPLES = 2**21
_SPAN_S, _SPAN_TURNS = 6.0, 60
_MIN_TURNS = 5
_MIN_TEST_REVOLUTIONS, _MIXING_CAGE_REVOLUTIONS = 20, 30
_MIN_SAMPLES = 1024
_MIN_SAMPLES_PER_TURN = 16
_EDGE = 0.015  # a speed at the very edge of the range is still found
_PLAIN_SPEED_SCORE = 60.0
_MIN_TOP_ORDER = 24
_RHYTHM_SEEDS = 8
_MAX_TOP_SHARE = 0.2  # of the sample rate
_TACHOMETER_TOLERANCE = 0.005


def compute_span_samples(sample_rate_hz: float, slowest_rpm: float | None) -> int:
    """Return a span length that resolves fault lines from shaft harmonics at `slowest_rpm` and holds a typical test."""
    span_s = max(_SPAN_S, 60 * _SPAN_TURNS / slowest_rpm) if slowest_rpm else _SPAN_S
    return math.ceil(min(span_s * sample_rate_hz, MAX_SPAN_SAMPLES))


def compute_min_duration_s(bearing: Bearing | None, slowest_rpm: float, faults: Collection[str]) -> float:
    """Return the test duration that the lines need to name a fault. A shorter one finds faults, but names fewer.

    A race's line must lie two bins of the spectrum from the nearest harmonic of the shaft.
    """
    revolutions = float(_MIN_TEST_REVOLUTIONS)
    if bearing is not None:
        order = bearing.fault_orders["outer_race"]
        revolutions = max(revolutions, 2 / max(abs(order - round(order)), 2 / _SPAN_TURNS))
        if "ball_mixing" in faults:
            revolutions = max(revolutions, _MIXING_CAGE_REVOLUTIONS / bearing.cage_order)
    return math.ceil(600 * revolutions / slowest_rpm) / 10


def find_lines(
    span: np.ndarray,
    sample_rate_hz: float,
    *,
    bearing: Bearing | None,
    rpm_range: tuple[float, float] | None,
    tachometer_rpm: np.ndarray | None = None,
    reference: LineReference | None = None,
) -> Lines:
    """`span` is finite, in any unit. The speed is sought within `SPEED_TOLERANCE` of `rpm_range`.

    A speed further off is given only where the shaft shows it plainly. `tachometer_rpm` holds the speed at evenly
    spaced times over the span, and takes the place of the range.
    """
    duration_s, tolerance = len(span) / sample_rate_hz, SPEED_TOLERANCE + _EDGE
    course, told_rpm = _course(tachometer_rpm), None
    if course is not None:
        told_rpm, tolerance = float(course.mean()), _TACHOMETER_TOLERANCE
        rpm_range = (told_rpm, told_rpm)
    if rpm_range is None:
        return Lines()
    fewest, most = (rpm / 60 * duration_s for rpm in rpm_range)
    if not _MIN_TURNS <= fewest <= most < len(span) / _MIN_SAMPLES_PER_TURN or len(span) < _MIN_SAMPLES:
        return Lines(speed_rpm=told_rpm)
    turns_range = (fewest * (1 - tolerance), most * (1 + tolerance))
    fault_orders = bearing.fault_orders if bearing else {}
    top_order = max([_MIN_TOP_ORDER, *(HARMONICS * order + 1 for order in fault_orders.values())])
    top_cycles = int(min(1.02 * top_order * turns_range[1], _MAX_TOP_SHARE * len(span)))

    samples, rough_turns = np.ascontiguousarray(span, np.float32), math.sqrt(fewest * most)
    steady = SteadySpan(samples, duration_s, top_cycles=top_cycles, turns=rough_turns, course=course)
    peaks = (steady.plain_peaks, steady.envelope_peaks, steady.is_mains)
    speed = find_speed(*peaks, turns_range=turns_range, bearing=bearing, look_far=told_rpm is None)
    # Where good parts do not show their speed, a few peaks that fit one are likelier another machine's.
    is_plausible = speed.score > _PLAIN_SPEED_SCORE or reference is None or reference.has_measurable_speed
    turns = speed.turns if speed.is_sure and is_plausible else None
    if turns is None and told_rpm is not None:
        turns = rough_turns

    combs = Combs(steady.envelopes, turns or speed.turns, steady.buzz_cycles)
    faults, tonal_faults = {}, {}
    if bearing is not None:
        searched = (turns, turns) if turns else turns_range
        faults = {fault: combs.fault_line(bearing, fault, searched, turns) for fault in fault_orders}
        tonal = Combs(steady.tonal_envelopes(), turns or speed.turns, steady.buzz_cycles)
        tonal_faults = {race: tonal.fault_line(bearing, race, searched, turns) for race in RACES}
    return Lines(
        speed_rpm=60 * turns / duration_s if turns else None,
        faults=faults,
        tonal_faults=tonal_faults,
        periodicity=combs.any_rhythm(steady.envelope_peaks.cycles[:_RHYTHM_SEEDS], turns or rough_turns),
        duration_s=duration_s,
        drift=steady.drift,
        shaft_score=combs.shaft_score,
    )


def _course(tachometer_rpm: np.ndarray | None) -> np.ndarray | None:
    """None unless the tachometer saw the shaft turn throughout."""
    if tachometer_rpm is None:
        return None
    speeds_rpm = np.asarray(tachometer_rpm, float)
    return speeds_rpm if len(speeds_rpm) and np.isfinite(speeds_rpm).all() and speeds_rpm.min() > 0 else None
