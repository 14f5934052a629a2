"""Measures commissioning and the verdict: the figures in docs/measured/rigs.md. It takes about 30 minutes.

Name the experiments to run, or none for all.
"""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest import mock

import click
import numpy as np
from scipy.signal import resample_poly

import learned_limits
import mskacnn
from mskacnn import Bearing, ReadOptions, Scorer, Verdict
from mskacnn.decision import rules
from mskacnn.engine import Model
from mskacnn.recordings import read_manifest
from mskacnn.scoring import results
from mskacnn.simulation import Part, Rig, simulate
from mskacnn.simulation.dataset import simulate_parts
from rigs import (
    ROUTES,
    WITHOUT_LINES,
    LabelledSignal,
    Protocol,
    classify_outcome,
    decide_by_route,
    list_protocols,
    print_counts,
)

UNSEEN_SEEDS = range(1000, 1500)
MIX_LEVELS_DB = range(6, -25, -1)
CWRU_RACES_WITHOUT_LINES = ("197", "198", "199", "200")
# The decision's thresholds that are searched, and what each outcome costs.
CHOICES = {
    "joint_ratio": (1.5, 1.8, 2.2),
    "min_ratio": (0.4, 0.25),
    "far_ratio": (2.0, 3.0),
}
COSTS = {"good fail": 10, "faulty pass": 5, "misnamed": 2, "good retest": 1, "race named": -1, "mixed-in dB": 2}

type Protocols = Sequence[Protocol]


def print_outcomes(
    rigs: Protocols, transform: Callable[[LabelledSignal], tuple[np.ndarray, float]], routes: Sequence[str]
) -> None:
    """Print the outcome counts by route and rig. `transform` returns the samples and the stated rpm of a recording."""
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for protocol in rigs:
        for test in protocol.tests:
            scorer = protocol.score(*transform(test))
            for route in routes:
                counts[route, protocol.rig] += classify_outcome(
                    test.name, test.label, *decide_by_route(scorer, route)[:2]
                )
    for (route, rig), count in sorted(counts.items(), key=lambda item: routes.index(item[0][0])):
        print_counts(f"{route}, {rig}", count)


def run_as_recorded(rigs: Protocols) -> None:
    print_outcomes(rigs, lambda test: (test.samples, test.rpm), ROUTES)
    baseline: dict[str, Counter[str]] = defaultdict(Counter)
    for protocol in (protocol for protocol in rigs if protocol.rig in ("adi", "ims")):
        good = read_manifest(protocol.manifest, protocol.good_filters or ())
        baseline[protocol.rig] += learned_limits.score_with_baseline(good, protocol.rows, protocol.channels)
    for rig, count in baseline.items():
        print_counts(f"the baseline, {rig}", count)
    unfit = [protocol.name for protocol in rigs if "unfit" in protocol.model.metadata.validation]
    print(f"  marked as unfit: {', '.join(unfit) or 'none'}")


def run_three_axes(rigs: Protocols) -> None:
    counts: Counter[str] = Counter()
    for protocol in (
        replace(rig_protocol, name=f"{rig_protocol.name}-xyz", channels=())
        for rig_protocol in rigs
        if rig_protocol.rig == "adi"
    ):
        for row in protocol.rows:
            result = mskacnn.score_part(row.path, protocol.plan)
            counts += classify_outcome(row.path.stem, row.label, result.verdict, result.fault)
            if any(part in row.path.stem for part in WITHOUT_LINES):
                print(
                    f"    {row.path.stem}: {', '.join(f'{point.name} {point.verdict.word}' for point in result.points)}"
                )
    print_counts("adi as a plan", counts)


def run_wrong_speed(rigs: Protocols) -> None:
    for factor in (0.93, 1.07):
        print(f"  times {factor}")
        print_outcomes(rigs, lambda test, factor=factor: (test.samples, test.rpm * factor), ["both"])


def run_speed_drift(rigs: Protocols) -> None:
    def add_drift(test: LabelledSignal) -> tuple[np.ndarray, float]:
        upsampled = resample_poly(test.samples - test.samples.mean(), 8, 1)
        positions = 8 * np.cumsum(1 + 0.05 * np.linspace(-0.5, 0.5, len(test.samples)))
        return np.interp(positions - positions[0], np.arange(len(upsampled)), upsampled), test.rpm

    print_outcomes(rigs, add_drift, ["both"])


def run_speed_estimation(rigs: Protocols) -> None:
    (cwru,) = (protocol for protocol in rigs if protocol.rig == "cwru")
    races = [test for test in cwru.tests if test.label.endswith("race")]
    for factor in (None, 0.93, 1.07):
        estimates = [
            (cwru.score(test.samples, factor and factor * test.rpm).scorer.capture.lines.speed_rpm, test)
            for test in races
        ]
        errors = [abs(rpm / test.rpm - 1) for rpm, test in estimates if rpm]
        print(f"  stated times {factor}: measured in {len(errors)} of {len(races)}, within {max(errors):.2%}")


def mix_faults(rigs: Protocols, protocol: Protocol, levels_db: Sequence[int]) -> Iterator[Iterator[np.ndarray]]:
    """For each race fault with lines, yield its mixtures with a passing good recording at RMS ratios `levels_db`."""
    good = [test for test in protocol.tests if test.label == "normal"]
    good = [test for test in good if decide_by_route(protocol.score(test.samples)).verdict == Verdict.PASS]
    source = (
        next(rig_protocol for rig_protocol in rigs if rig_protocol.name == "ims-b1")
        if protocol.rig == "ims"
        else protocol
    )
    faults = [test for test in source.tests if test.label.endswith("race")]
    faults = [test for test in faults if not any(n in test.name for n in WITHOUT_LINES + CWRU_RACES_WITHOUT_LINES)]
    for index, fault in enumerate(faults[:: 1 if protocol.rig == "adi" else 2] if good else ()):
        base = good[index % len(good)].samples
        length = min(len(base), len(fault.samples))
        added = (fault.samples[:length] - fault.samples.mean()) * (base.std() / fault.samples.std())
        yield (base[:length] + added * np.float32(10 ** (level_db / 20)) for level_db in levels_db)


def run_mixed_in_faults(rigs: Protocols) -> None:
    """Print the median of the weakest mixing level, in dB, at which each route fails the part, or does not pass it."""
    weakest: dict[tuple[str, str], list[float]] = defaultdict(list)
    for protocol in rigs:
        for signals in mix_faults(rigs, protocol, MIX_LEVELS_DB):
            verdicts = defaultdict(list)
            for samples in signals:
                scorer = protocol.score(samples)
                for route in ROUTES:
                    verdicts[route].append(decide_by_route(scorer, route).verdict)
            for route, route_verdicts in verdicts.items():
                for outcome, count in (
                    ("fails", route_verdicts.count(Verdict.FAIL)),
                    ("stops", len(route_verdicts) - route_verdicts.count(Verdict.PASS)),
                ):
                    weakest[f"{protocol.rig}, {outcome}", route].append(MIX_LEVELS_DB[0] + 1 - count)
    for title in dict.fromkeys(title for title, _ in weakest):
        print_counts(
            title,
            Counter({route: np.median(levels) for (row_title, route), levels in weakest.items() if row_title == title}),
        )


def run_leave_one_rig_out(rigs: Protocols) -> None:
    """Choose the decision's thresholds on three rigs, and test that choice on the fourth."""
    tests = [
        (rig_protocol.rig, test, rig_protocol.score(test.samples, test.rpm))
        for rig_protocol in rigs
        for test in rig_protocol.tests
    ]
    mixes = [
        (rig_protocol.rig, [*map(rig_protocol.score, signals)])
        for rig_protocol in rigs
        for signals in mix_faults(rigs, rig_protocol, range(4, -21, -2))
    ]
    mix_counts, outcomes = Counter(rig for rig, _ in mixes), {}
    for choice in product(*CHOICES.values()):
        counts = outcomes[choice] = {protocol.rig: Counter() for protocol in rigs}
        with mock.patch.object(rules, "RULES", rules.build_rules(**dict(zip(CHOICES, choice, strict=True)))):
            for rig, test, scorer in tests:
                counts[rig].update(classify_outcome(test.name, test.label, *decide_by_route(scorer)[:2]))
            for rig, scorers in mixes:
                failed = sum(decide_by_route(scorer).verdict == Verdict.FAIL for scorer in scorers)
                counts[rig]["mixed-in dB"] += (6 - 2 * failed) / mix_counts[rig]
    for left_out in dict.fromkeys(protocol.rig for protocol in rigs):
        costs = {
            choice: sum(
                cost * counts[rig][outcome] for outcome, cost in COSTS.items() for rig in counts if rig != left_out
            )
            for choice, counts in outcomes.items()
        }
        best = min(costs, key=costs.__getitem__)
        print_counts(f"{left_out} {best}", outcomes[best][left_out])


def run_special_cases(rigs: Protocols) -> None:
    """Print the outcomes with each special input of the rule table set to 0, to show what it is there for."""
    tests = [(test, protocol.score(test.samples, test.rpm)) for protocol in rigs for test in protocol.tests]
    mixes = [
        protocol.score(samples)
        for protocol in rigs
        for signals in mix_faults(rigs, protocol, range(0, -13, -4))
        for samples in signals
    ]
    for name in ("nothing", "tonal_line_ratio", "shaft_impact_score", "unconfirmed_lines"):
        with mock.patch.object(results, "collect_inputs", lambda v, name=name: rules.collect_inputs(v) | {name: 0.0}):
            counts = Counter({"mixed-in fail": sum(decide_by_route(mix).verdict == Verdict.FAIL for mix in mixes)})
            for test, scored in tests:
                counts += classify_outcome(test.name, test.label, *decide_by_route(scored))
        print_counts(f"without {name}", counts)


def count_simulated_verdicts(model: Model, signals: Iterator[np.ndarray]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for samples in signals:
        scorer = Scorer(model, simulated=True)
        scorer.push(samples)
        result = scorer.finish()[1]
        counts[f"{result.verdict.word} {result.fault}".strip()] += 1
    return counts


def run_simulated_false_rejects(rigs: Protocols) -> None:
    bearing, directory = Bearing.named("6205"), rigs[0].models_directory / "simulated"
    rig = Rig.draw(bearing, rpm=1800, sample_rate_hz=25_600, seed=11)
    if not directory.exists():
        good = simulate_parts(
            directory.with_name("good"), rig, labels=["normal"], parts_per_class=20, duration_s=7, ramp_s=1
        )
        trim = ReadOptions(start_s=1, stop_s=6)
        mskacnn.commission(directory, bearing=bearing, rpm=1800, sample_rate_hz=25_600, healthy=good, options=trim)
    signals = (simulate(rig, Part(), duration_s=7, ramp_s=1, seed=seed) for seed in UNSEEN_SEEDS)
    print_counts("good parts", count_simulated_verdicts(mskacnn.load_model(directory), signals))


def run_simulated_ball_mixing(_rigs: Protocols) -> None:
    model, rig = mskacnn.load_model("6202-simulated"), Rig.draw(Bearing.named("6202"), rpm=1500, sample_rate_hz=48_128)
    for error_um in (0, 1, -1, 2, -2, 3, -3):
        part, seeds = Part("ball_mixing", size_error_um=error_um), UNSEEN_SEEDS[: 100 if error_um else None]
        print_counts(
            f"{error_um:+} um",
            count_simulated_verdicts(model, (simulate(rig, part, duration_s=5, seed=s) for s in seeds)),
        )


def get_data_directory(rigs: Protocols) -> Path:
    return next(protocol.manifest.parents[1] for protocol in rigs if protocol.rig == "cwru")


EXPERIMENTS: dict[str, Callable[[Protocols], None]] = {
    "as_recorded": run_as_recorded,
    "three_axes": run_three_axes,
    "speed_stated_wrongly": run_wrong_speed,
    "drift": run_speed_drift,
    "speed": run_speed_estimation,
    "mixed_in": run_mixed_in_faults,
    "one_rig_left_out": run_leave_one_rig_out,
    "special_cases": run_special_cases,
    "simulated_false_rejects": run_simulated_false_rejects,
    "machines": lambda rigs: learned_limits.print_machine_outcomes(get_data_directory(rigs)),
    "one_machine_left_out": lambda rigs: learned_limits.print_machines_left_out(get_data_directory(rigs)),
    "false_reject_targets": lambda rigs: learned_limits.print_simulated_false_rejects(),
    "simulated_ball_mixing": run_simulated_ball_mixing,
}
DIRECTORY = click.Path(exists=True, path_type=Path)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(EXPERIMENTS)))
@click.option("--data", type=DIRECTORY, required=True, help="The real recordings, with the directory `rigs` beside it.")
@click.option("--models", type=click.Path(path_type=Path), help="Keep the models here, and use those that are there.")
@click.option("--seed", type=int, default=0, help="Of the real rigs' models.")
def main(names: tuple[str, ...], data: Path, models: Path | None, seed: int) -> None:
    with ExitStack() as stack:
        models = models or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        rigs = [replace(protocol, seed=seed) for protocol in list_protocols(data.resolve(), models)]
        for name in names or EXPERIMENTS:
            print(name.replace("_", " "), flush=True)
            EXPERIMENTS[name](rigs)


if __name__ == "__main__":
    main()
