"""The choices made before training, without TensorFlow: the sample rate, window, classes and simulated faults."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, product
from operator import attrgetter

import numpy as np

from mskacnn.analysis.lines import Lines, compute_span_samples, find_lines
from mskacnn.bearings import RACES, Bearing
from mskacnn.errors import TrainingError, UsageError
from mskacnn.frozen import FrontEnd, ModelMetadata
from mskacnn.frozen.trained import FIRST_STRIDE
from mskacnn.signals import normalize_unit
from mskacnn.simulation.rig import check_speed
from mskacnn.training.architecture import PAPER_WINDOW_SAMPLES, SHAPES
from mskacnn.training.examples import Example, check_learnable, sort_classes
from mskacnn.training.front_end import (
    BAND_FRACTION,
    IMAGE_WINDOW_SAMPLES,
    check_image_size,
    choose_decimation,
    design_front_end,
    find_design_rule_violation,
)
from mskacnn.training.options import Physics, TrainingOptions

MAX_WINDOW_SAMPLES = 65_536
MAX_CLASSES = 256
MAX_DECIMATION = 128
_RECORDINGS_PER_RACE = 6
_MIN_LINE_SCORE = 7.0  # noise gives about 3
_OUTER_FRACTION_RANGE = (0.35, 0.47)  # the outer race's order divided by the ball count, in all common bearings
_BALL_COUNTS = range(6, 31)
_ORDER_TOLERANCE = 0.01


def estimate_bearing(examples: Sequence[Example]) -> tuple[Bearing, tuple[str, ...]] | None:
    """Return the bearing that best explains the race faults, and the labelled faults whose rates it determines.

    Return None if no race fault with a known speed has significant lines.
    """
    examples_by_race = {race: subset for race in RACES if (subset := _sample_examples(examples, race))}
    scores = {
        bearing: {race: _score_fault_lines(subset, bearing) for race, subset in examples_by_race.items()}
        for bearing in _list_candidate_bearings(examples_by_race)
    }
    if not scores:
        return None
    best = max(scores, key=lambda bearing: sum(map(np.mean, scores[bearing].values())))
    faults = tuple(race for race, values in scores[best].items() if np.quantile(values, 0.75) >= _MIN_LINE_SCORE)
    # One race alone determines neither the ball count nor the ball's rate.
    if faults == RACES and any(example.label == "ball" for example in examples):
        faults = ("ball", *faults)
    return (best, faults) if faults else None


def _sample_examples(examples: Sequence[Example], label: str) -> list[Example]:
    """Return up to `_RECORDINGS_PER_RACE` examples of `label` with a known speed, spread evenly over the parts."""
    matches = sorted(
        (example for example in examples if example.label == label and example.rpm), key=attrgetter("part")
    )
    return matches[:: math.ceil(len(matches) / _RECORDINGS_PER_RACE) or 1]


def _find_example_lines(example: Example, bearing: Bearing | None) -> Lines:
    rate_hz, rpm = example.sample_rate_hz, example.rpm or 0.0
    samples = example.samples[: compute_span_samples(rate_hz, rpm)]
    return find_lines(samples, rate_hz, bearing=bearing, rpm_range=(rpm, rpm))


def _score_fault_lines(examples: Sequence[Example], bearing: Bearing) -> list[float]:
    """Return each example's line score for its labelled fault under `bearing`, or 0 if there is no such line."""
    lines = (_find_example_lines(example, bearing).faults.get(example.label) for example in examples)
    return [line.score if line else 0.0 for line in lines]


def _list_candidate_bearings(examples_by_race: Mapping[str, Sequence[Example]]) -> list[Bearing]:
    """Return bearings that fit a recording's strongest periodicity, which may also be the shaft's or a sideband."""
    periodicities = [
        (line.score, line.order, example.label)
        for example in chain.from_iterable(examples_by_race.values())
        if (line := _find_example_lines(example, None).periodicity) and line.score >= _MIN_LINE_SCORE
    ]
    bearings: list[Bearing] = []
    for (_, order, race), balls in product(sorted(periodicities, reverse=True), _BALL_COUNTS):
        outer = order if race == "outer_race" else balls - order
        is_duplicate = any(
            other.balls == balls and math.isclose(other.fault_orders["outer_race"], outer, rel_tol=_ORDER_TOLERANCE)
            for other in bearings
        )
        if _OUTER_FRACTION_RANGE[0] <= outer / balls <= _OUTER_FRACTION_RANGE[1] and not is_duplicate:
            bearings.append(Bearing.from_orders(outer, balls - outer))
    return bearings


def design_model(examples: Sequence[Example], options: TrainingOptions) -> tuple[ModelMetadata, FrontEnd]:
    """Return the metadata and front end. Raise `UsageError` for bad `options`, `TrainingError` for bad `examples`."""
    physics = options.physics
    rates_hz = [round(example.sample_rate_hz, 3) for example in examples]
    rate_hz = options.sample_rate_hz or min(rates_hz)
    band_hz = BAND_FRACTION * min([rate_hz, *rates_hz])
    if options.band_limit:
        front_end = design_front_end(decimation=options.decimation, band_fraction=band_hz / rate_hz)
    elif len({round(rate) for rate in [rate_hz, *rates_hz]}) == 1:
        front_end = FrontEnd()
    else:
        raise UsageError("Recordings at different rates must be band-limited alike. Remove --no-band-limit.")
    length = _get_input_length(options)
    for example in examples:
        check_learnable(example, length * front_end.decimation / rate_hz)

    labels = {example.label for example in examples} | ({options.good_class, *physics.faults} if physics else set())
    if not 2 <= len(labels) <= MAX_CLASSES:
        raise TrainingError(
            f"Training takes 2 to {MAX_CLASSES} classes, and these recordings have {len(labels)}. "
            "Check the label column and --where. With good parts only, use `mskacnn commission`."
        )
    speeds = [example.rpm for example in examples if example.rpm]
    trained_on = {
        "recipe": options.recipe.name,
        "seed": options.seed,
        "recordings": dict(Counter(example.label for example in examples)),
        "simulated_recordings": sum(example.simulated for example in examples),
        "simulated_faults": list(physics.faults) if physics else [],
        "bearings": sorted({example.bearing for example in examples if example.bearing}),
    }
    if physics and physics.is_guessed:
        trained_on["found_orders"] = {fault: round(physics.bearing.fault_orders[fault], 3) for fault in physics.faults}
    metadata = ModelMetadata(
        architecture=options.architecture,
        classes=sort_classes(labels),
        good_class=options.good_class if options.good_class in labels else None,
        sample_rate_hz=rate_hz,
        window_samples=length * front_end.decimation,
        unit=next(filter(None, (normalize_unit(example.unit) for example in examples)), None),
        band_hz=band_hz,
        bearing=physics.bearing if physics and not physics.is_guessed else None,
        rpm_range=physics.rpm_range if physics else (min(speeds), max(speeds)) if speeds else None,
        trained_on=trained_on,
    )
    return metadata, front_end


def fit_window_to_speed(examples: Sequence[Example], options: TrainingOptions) -> TrainingOptions:
    """Return `options` with the decimation that `commission` would use, if the speed is known and no window is set."""
    is_adjustable = options.band_limit and options.window_samples is None and options.decimation == 1
    if not (is_adjustable and examples and options.architecture in SHAPES):
        return options
    rate_hz = _get_model_rate_hz(examples, options)
    if options.physics:
        decimation = choose_physics_decimation(options.physics, rate_hz)
    elif options.recipe.starts_pretrained and (speeds_rpm := [example.rpm for example in examples if example.rpm]):
        decimation = min(choose_decimation(rate_hz, min(speeds_rpm), PAPER_WINDOW_SAMPLES), MAX_DECIMATION)
    else:
        return options
    max_decimation = int(min(example.duration_s for example in examples) * rate_hz / PAPER_WINDOW_SAMPLES)
    return replace(options, decimation=max(min(decimation, max_decimation), 1))


def add_estimated_physics(examples: Sequence[Example], options: TrainingOptions) -> TrainingOptions:
    """Return `options` with `physics` estimated from the faulty recordings, if it has none and the recipe allows."""
    has_good = any(example.label == options.good_class for example in examples)
    if options.physics or not options.recipe.finds_fault_rates or not has_good:
        return options
    if not (estimate := estimate_bearing(examples)):
        return options
    bearing, faults = estimate
    speeds_rpm = [example.rpm for example in examples if example.rpm]
    physics = Physics(bearing, (min(speeds_rpm), max(speeds_rpm)), faults, is_guessed=True)
    try:
        choose_physics_decimation(physics, _get_model_rate_hz(examples, options))
    except UsageError:  # these speeds cannot be simulated, and the user did not request simulation
        return options
    return replace(options, physics=physics)


def choose_physics_decimation(physics: Physics, sample_rate_hz: float) -> int:
    """Return the decimation at which a window spans enough revolutions. Raise `UsageError` for an unusable speed."""
    for rpm in physics.rpm_range:
        check_speed(physics.bearing, rpm, sample_rate_hz)
    decimation = choose_decimation(sample_rate_hz, physics.rpm_range[0], PAPER_WINDOW_SAMPLES)
    if decimation > MAX_DECIMATION:
        raise UsageError(
            f"{physics.rpm_range[0]:g} rpm is too slow for {sample_rate_hz:g} Hz. Give a rate of "
            f"{sample_rate_hz * MAX_DECIMATION // decimation:.0f} or less; faster recordings are resampled."
        )
    return decimation


def get_design_warning(metadata: ModelMetadata, front_end: FrontEnd) -> str | None:
    """Return a warning if the network violates the paper's design rule at the lowest known speed."""
    shape = SHAPES.get(metadata.architecture)
    if shape is None or metadata.rpm_range is None:
        return None
    return find_design_rule_violation(
        layers=shape.layer_count,
        first_stride=FIRST_STRIDE,
        first_width=min(shape.first_widths),
        window_samples=metadata.window_samples // front_end.decimation,
        sample_rate_hz=metadata.sample_rate_hz / front_end.decimation,
        rpm=metadata.rpm_range[0],
    )


def _get_model_rate_hz(examples: Sequence[Example], options: TrainingOptions) -> float:
    return options.sample_rate_hz or min(example.sample_rate_hz for example in examples)


def _get_input_length(options: TrainingOptions) -> int:
    """Return the network's input length. Raise `UsageError` if it or the recipe does not suit the architecture."""
    takes_images = options.architecture == "image-cnn"
    length = options.window_samples or (IMAGE_WINDOW_SAMPLES if takes_images else PAPER_WINDOW_SAMPLES)
    if takes_images:
        check_image_size(length)
    elif options.recipe.rotate_good_images:
        raise UsageError(f"The {options.recipe.name} recipe rotates images. Use it with --architecture image-cnn.")
    minimum = SHAPES[options.architecture].min_window_samples if options.architecture in SHAPES else 64
    if not minimum <= length <= MAX_WINDOW_SAMPLES:
        raise UsageError(
            f"--window-samples must be from {minimum} to {MAX_WINDOW_SAMPLES} for {options.architecture}, not {length}."
        )
    return length
