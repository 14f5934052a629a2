"""A plan: the points of one part number, each with its model, and the master parts that check a station."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from mskacnn.analysis.values import Band
from mskacnn.bearings import NORMAL
from mskacnn.decision.limits import SetLimits
from mskacnn.engine import Model
from mskacnn.errors import UsageError
from mskacnn.frozen import FrontEnd, ModelMetadata, Verdict
from mskacnn.frozen.references import Limit
from mskacnn.frozen.trained import LIMITS_ONLY, build_limits_only_model
from mskacnn.recordings import ReadOptions
from mskacnn.recordings.channel_selection import is_point
from mskacnn.scoring.capture import Tachometer
from mskacnn.scoring.results import PartResult, PlanMetadata, PointResult
from mskacnn.scoring.scorer import Scorer
from mskacnn.scoring.setup import MAX_SAMPLE_RATE_HZ, Signal
from mskacnn.text_format import normalize_serial

_log = logging.getLogger(__name__)


class Nominal(Struct, frozen=True, forbid_unknown_fields=True):
    """The expected value of a master part and its tolerance, both in the value's unit."""

    nominal: float
    tolerance: Annotated[float, Meta(gt=0)]

    def __post_init__(self) -> None:
        if not math.isfinite(self.nominal + self.tolerance):
            raise ValueError(f"nominal and tolerance must be finite numbers, not {self.nominal} and {self.tolerance}")


class Master(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A part with a known verdict and known values, which is run to prove that a station measures correctly."""

    serial: Annotated[str, Meta(pattern=r"\S", max_length=500)]
    verdict: Literal["pass", "fail"]
    fault: str = ""  # any, if empty
    every_h: Annotated[float, Meta(gt=0, lt=1e6)]
    values: dict[str, dict[str, Nominal]]  # by the names of the point and the value

    def verify_result(self, result: PartResult, point_names: Sequence[str]) -> PartResult:
        """Return `result` if it matches this master, or else a retest. `point_names` are from the plan."""
        if not (deviation := next(self._find_deviations(result, point_names), "")):
            return result
        doubt = f"The master check failed: {deviation.rstrip('.')}. Check the sensor, its cable and the mounting."
        return result.with_flag("disputed_samples", doubt)

    def _find_deviations(self, result: PartResult, point_names: Sequence[str]) -> Iterator[str]:
        for point in result.points:
            if point.verdict == Verdict.ERROR or point.doubt or point.signal_fault:
                yield f"{point.name}: {point.doubt or point.signal_fault or point.reason}"
        for point_name, point in zip(point_names, result.points, strict=False):
            for name, expected in self.values.get(point_name, {}).items():
                if (value := point.value(name)) is None:
                    yield f"{name} at {point.name} could not be measured"
                elif not abs(value - expected.nominal) <= expected.tolerance:
                    yield f"{name} at {point.name} is {value:.4g}, not {expected.nominal:g} +/- {expected.tolerance:g}"
        if result.verdict.word != self.verdict or self.fault not in ("", result.fault):
            yield f"it must {self.verdict}{self.fault and f' with {self.fault}'}, and the result was: {result.reason}"


class RetestRule(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How often a part may be tested again after a rejection, which is a stop with the cause `part`."""

    passes: Annotated[int, Meta(ge=1, le=100)] = 2  # in a row, after a rejection
    max_rejections: Annotated[int, Meta(ge=1, le=100)] = 3  # this one is a final fail


DEFAULT_RETEST_RULE = RetestRule()


class Grade(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A class of parts that pass, such as a noise class."""

    name: Annotated[str, Meta(pattern=r"\S", max_length=500)]
    limits: dict[str, Limit] = {}  # for every point, by the value's name
    point_limits: dict[str, dict[str, Limit]] = {}  # by the names of the point and the value; they come first

    def is_met(self, point: PointResult, point_name: str) -> bool:
        """Return whether `point` meets this grade. A value that could not be measured does not."""
        limits = self.limits | self.point_limits.get(point_name, {})
        return all((number := point.value(name)) is not None and limits[name].contains(number) for name in limits)


@lru_cache(maxsize=16)
def build_checks_model(unit: str, sample_rate_hz: float = 25_600.0) -> Model:
    """Return the model that runs the signal checks for a point without one, on windows of 0.1 s or more."""
    metadata = ModelMetadata(
        architecture=LIMITS_ONLY,
        classes=(NORMAL,),
        good_class=NORMAL,
        sample_rate_hz=sample_rate_hz,
        window_samples=4096 if sample_rate_hz >= 10_000 else 1024 if sample_rate_hz >= 2500 else 256,
        unit=unit,
        band_hz=sample_rate_hz / 4,
    )
    return Model.from_trained(build_limits_only_model(metadata, FrontEnd()))


@dataclass(frozen=True, kw_only=True)
class Point:
    """One sensor in one step. Each setting defaults to the model's."""

    model: Model  # from `build_checks_model` if the plan names none
    unit: str | None = None  # of the limits; only a point that names no model has one
    channel: str = ""  # empty for every channel that is offered
    step: str = ""
    sensitivity_mv_per_g: float | None = None
    rpm: float | None = None
    start_s: float | None = None
    stop_s: float | None = None
    tachometer: str | None = None  # by default every speed channel of its step; empty for none
    limits: SetLimits = field(default_factory=dict)
    bands: Sequence[Band] = ()

    @property
    def name(self) -> str:
        return f"{self.step}/{self.channel}" if self.step else self.channel

    @property
    def has_model(self) -> bool:
        return self.unit is None

    def create_scorer(
        self, signal: Signal, start_s: float | None, stop_s: float | None, tachometers: Sequence[Tachometer] = ()
    ) -> Scorer:
        """Return a scorer for `signal`. Its settings and the trim `start_s`, `stop_s` override those of this point."""
        is_usable_rate = 0 < signal.sample_rate_hz <= MAX_SAMPLE_RATE_HZ  # or else `Scorer` refuses it
        return Scorer(
            build_checks_model(self.unit, float(signal.sample_rate_hz)) if self.unit and is_usable_rate else self.model,
            sample_rate_hz=signal.sample_rate_hz,
            unit=signal.unit,
            sensitivity_mv_per_g=signal.sensitivity_mv_per_g or self.sensitivity_mv_per_g,
            rpm=signal.rpm,
            simulated=signal.simulated,
            start_s=self.start_s if start_s is None else start_s,
            stop_s=self.stop_s if stop_s is None else stop_s,
            rpm_range=(self.rpm, self.rpm) if self.rpm else None,
            limits=self.limits,
            bands=self.bands,
            tachometers=tachometers,
            has_model=self.has_model,
        )


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The points of one part number, from `load_plan`. A single model is a plan whose one point takes every channel."""

    name: str
    sha256: str  # covers the settings and the models
    points: tuple[Point, ...]
    part_number: str = ""
    masters: tuple[Master, ...] = ()
    grades: tuple[Grade, ...] = ()  # the best first
    retest: RetestRule | Literal["off"] = DEFAULT_RETEST_RULE  # "off" makes each attempt a new part
    path: Path | None = None  # of the plan's file

    @staticmethod
    def from_model(model: Model) -> Plan:
        return Plan(name=model.name, sha256=model.sha256, points=(Point(model=model),))

    def describe_unfit(self) -> list[str]:
        """Return a sentence for each model that is marked as unfit."""
        causes = {model.name: model.metadata.validation.get("unfit") for model in self.models}
        return [f"Model {name} is marked as unfit: {cause}" for name, cause in causes.items() if cause]

    def warn_if_unfit(self) -> None:
        for text in self.describe_unfit():
            _log.warning(text)

    @cached_property
    def models(self) -> list[Model]:
        return list(dict.fromkeys(point.model for point in self.points))

    @property
    def has_model_directories(self) -> bool:
        """Whether each model that the plan names was loaded from a directory."""
        return all(point.model.directory for point in self.points if point.has_model)

    @cached_property
    def metadata(self) -> PlanMetadata:
        metadata = self.models[0].metadata
        return PlanMetadata(
            name=self.name,
            sha256=self.sha256,
            part_number=self.part_number,
            points=tuple(point.name for point in self.points if point.channel),
            bands=tuple(dict.fromkeys(band.name for point in self.points for band in point.bands)),
            classes=tuple(dict.fromkeys(name for model in self.models for name in model.classes)),
            good_class=metadata.good_class or "",
            sample_rate_hz=metadata.sample_rate_hz,
            window_samples=metadata.window_samples,
            unit=metadata.unit or "",
        )

    def find_point(self, signal: Signal) -> Point | None:
        """Return the point that scores `signal`, or None. Of two matching points, the one with the longer name wins."""
        if signal.is_speed and not self.metadata.points:
            return None
        matches = [point for point in self.points if not point.channel or is_point(signal.full_name, point.name)]
        return max(matches, key=lambda point: len(point.name), default=None)

    def find_master(self, serial: str) -> Master | None:
        key = normalize_serial(serial)
        return next((master for master in self.masters if normalize_serial(master.serial) == key), None)

    def assign_grade(self, result: PartResult, point_names: Sequence[str]) -> PartResult:
        """Return `result` with the best grade that it meets, if it passes. `point_names` are from the plan."""
        for grade in self.grades if result.verdict == Verdict.PASS else ():
            if all(map(grade.is_met, result.points, point_names, strict=True)):
                points = tuple(msgspec.structs.replace(point, grade=grade.name) for point in result.points)
                return PartResult(result.serial, points)
        return result

    def map_models(self, transform: Callable[[Model], Model]) -> Plan:
        new_models = {model: transform(model) for model in self.models}
        return replace(self, points=tuple(replace(point, model=new_models[point.model]) for point in self.points))

    def check_options(self, options: ReadOptions) -> None:
        """Raise `UsageError` if `options` conflict with the plan, so that this is one error and not one per file."""
        check_channel_option(self.metadata, options)
        for point in self.points:
            signal = Signal(name="", sample_rate_hz=point.model.sample_rate_hz, unit=point.model.metadata.unit or "g")
            point.create_scorer(signal, options.start_s, options.stop_s)


def check_channel_option(plan: PlanMetadata, options: ReadOptions) -> None:
    if plan.points and options.channels:
        raise UsageError(
            f"The plan {plan.name} names its channels, and every one is required. Remove --channel, "
            "or give --model the directory of one point's model."
        )
