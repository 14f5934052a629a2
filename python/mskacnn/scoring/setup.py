"""The description of a part's signals before their samples arrive, and each point's resolved settings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec import Struct
from numpy.typing import ArrayLike

from mskacnn.analysis.lines import SPEED_TOLERANCE, compute_span_samples
from mskacnn.analysis.values import Band
from mskacnn.analysis.values.meter import USABLE_BAND_FRACTION
from mskacnn.decision.limits import SetLimits
from mskacnn.errors import SignalError
from mskacnn.frozen import ModelMetadata
from mskacnn.recordings.recording import PULSES_PER_MINUTE, RPM
from mskacnn.signals import VOLTAGE_UNITS, get_unit_factor, normalize_unit

UNTRIMMED_STOP_S = 1e12  # a `stop_s` that trims nothing, and that JSON can hold
MAX_SAMPLE_RATE_HZ = 10e6
MAX_UPSAMPLING = 32
_MIN_RPM, _MAX_RPM = 0.1, 1e7
_DAQMX_DEVICE = re.compile(r"dev\d+|.*mod\d+|pxi\d*slot\d+", re.IGNORECASE)


class Signal(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One channel: vibration, or the shaft's speed if its unit is `rpm`."""

    name: str
    sample_rate_hz: float
    step: str = ""  # `name` may have it as a prefix, as in cw/DE
    unit: str | None = None
    sensitivity_mv_per_g: float | None = None
    rpm: float | None = None
    simulated: bool = False
    doubt: str = ""  # the reason that it cannot pass
    is_disputed: bool = False  # it may not be vibration, so it cannot fail either
    error: str = ""  # the reason that it cannot be scored at all

    @property
    def sensor(self) -> str:
        return self.name.removeprefix(f"{self.step}/") if self.step else self.name

    @property
    def full_name(self) -> str:
        return f"{self.step}/{self.sensor}" if self.step else self.name

    @property
    def is_speed(self) -> bool:
        return (self.unit or "").casefold() in (RPM, PULSES_PER_MINUTE)


class PartSetup(Struct, frozen=True, omit_defaults=True):
    """A part's signals and its trim, which defaults to the plan's and then the model's. 0 and inf trim nothing."""

    signals: tuple[Signal, ...]
    serial: str = ""
    start_s: float | None = None
    stop_s: float | None = None


def recover_sample_rate(dt: float) -> float:
    """Return the rate in Hz whose interval is `dt`. 1 / (1 / rate) can be one bit off, which may shift a window."""
    return next((hz for digits in range(6, 18) if 1 / (hz := float(f"{1 / dt:.{digits}g}")) == dt), 1 / dt)


def parse_step(streamed_name: str) -> str:
    """Return the step in a channel name (`cw` in `cw/DE`), or "" if there is none or it is a DAQmx device."""
    step, slash, _ = streamed_name.partition("/")
    return step if slash and not _DAQMX_DEVICE.fullmatch(step) else ""


def decode_trim(start_s: float, stop_s: float) -> tuple[float | None, float | None]:
    """Convert a trim from a VI's encoding, in which 0 selects the model's default and -1 trims nothing."""
    return (0.0 if start_s < 0 else start_s or None), (UNTRIMMED_STOP_S if stop_s < 0 else stop_s or None)


@dataclass(kw_only=True)
class Conditions:
    """One point's signal properties and settings, with the model's defaults filled in. Raises `SignalError`."""

    metadata: ModelMetadata
    sample_rate_hz: float
    unit: str | None  # of the incoming samples; it becomes g for volts if the model has no unit
    sensitivity_mv_per_g: float | None
    rpm: float | None  # as stated
    rpm_range: tuple[float, float] | None  # the speeds that are valid for the test
    simulated: bool
    limits: SetLimits
    bands: Sequence[Band]
    has_model: bool  # false if the model only runs the signal checks for a point of set limits

    def __post_init__(self) -> None:
        self.sample_rate_hz, self.rpm = float(self.sample_rate_hz), self.rpm and float(self.rpm)
        metadata, rate_hz = self.metadata, self.sample_rate_hz
        if not metadata.sample_rate_hz / MAX_UPSAMPLING <= rate_hz <= MAX_SAMPLE_RATE_HZ:
            raise SignalError(
                f"A sample rate of {rate_hz:g} Hz is outside the {metadata.sample_rate_hz / MAX_UPSAMPLING:g} to "
                f"{MAX_SAMPLE_RATE_HZ:.0f} Hz that this model takes. Check the rate, or record at "
                f"{metadata.sample_rate_hz:g} Hz."
            )
        self.sensitivity_mv_per_g = self.sensitivity_mv_per_g or metadata.sensitivity_mv_per_g
        self.rpm_range = self.rpm_range or metadata.rpm_range
        input_unit = self.unit
        if not metadata.unit and self.sensitivity_mv_per_g and normalize_unit(input_unit) in VOLTAGE_UNITS:
            self.unit = "g"  # as in training
        with np.errstate(over="ignore"):  # the window checks report overflow
            self._gain = np.float32(get_unit_factor(input_unit, metadata.unit or self.unit, self.sensitivity_mv_per_g))

    @property
    def can_pass(self) -> bool:
        """Whether the limits stand for good parts of this signal's kind: real, or simulated like it."""
        reference, has_good_class = self.metadata.reference, self.metadata.good_class is not None
        return not self.has_model or bool(has_good_class and reference and (self.simulated or not reference.simulated))

    @property
    def mismatch_reason(self) -> str | None:
        """The reason that the model does not apply at this sample rate and stated speed, or None."""
        rate_hz, band_hz = self.sample_rate_hz, self.metadata.band_hz
        if rate_hz * USABLE_BAND_FRACTION >= band_hz:
            return self.get_speed_error(self.rpm, "The speed")
        return (
            f"A sample rate of {rate_hz:g} Hz is too low for the model's band of {band_hz:g} Hz. "
            f"Record at {self.metadata.sample_rate_hz:g} Hz or more."
        )

    @property
    def search_range_rpm(self) -> tuple[float, float] | None:
        """The range in which the shaft's speed is searched: the stated speed, or else `rpm_range`, if plausible."""
        if self.rpm and is_shaft_speed(self.rpm):
            return self.rpm, self.rpm
        return self.rpm_range if all(map(is_shaft_speed, self.rpm_range or ())) else None

    @property
    def expected_rpm(self) -> float | None:
        return sum(self.search_range_rpm) / 2 if self.search_range_rpm else None

    @property
    def span_samples(self) -> int:
        return compute_span_samples(self.sample_rate_hz, self.search_range_rpm[0] if self.search_range_rpm else None)

    @property
    def allowed_range_rpm(self) -> tuple[float, float]:
        if self.rpm_range is None:
            return _MIN_RPM, _MAX_RPM
        return self.rpm_range[0] * (1 - SPEED_TOLERANCE), self.rpm_range[1] * (1 + SPEED_TOLERANCE)

    def get_speed_error(self, rpm: float | None, subject: str) -> str | None:
        """Return a message that begins with `subject` if `rpm` is outside `allowed_range_rpm`, or else None."""
        if rpm is None or self.rpm_range is None or self.allowed_range_rpm[0] <= rpm <= self.allowed_range_rpm[1]:
            return None
        min_rpm, max_rpm = self.rpm_range
        speeds = f"{min_rpm:g}" if min_rpm == max_rpm else f"{min_rpm:g} to {max_rpm:g}"
        return f"{subject} is {rpm:.0f} rpm, and the model is for {speeds} rpm. Correct the speed or the model."

    def to_model_unit(self, chunk: np.ndarray) -> np.ndarray:
        if self._gain == 1:
            return chunk
        with np.errstate(over="ignore", invalid="ignore"):  # the window checks report overflow
            return chunk * self._gain


def is_shaft_speed(rpm: float) -> bool:
    return _MIN_RPM <= rpm <= _MAX_RPM


def to_float32(samples: ArrayLike) -> np.ndarray:
    """Return `samples` as a contiguous float32 array. Raise `SignalError` unless they are 1-D and real."""
    try:
        array = np.asarray(samples)
    except ValueError as error:
        raise SignalError(f"Samples must be one row of real numbers ({error}).") from error
    if array.ndim != 1 or array.dtype.kind not in "fiu":
        raise SignalError(f"Samples must be one row of real numbers, not {array.dtype} of shape {array.shape}.")
    if array.dtype == np.float32:
        return np.ascontiguousarray(array)
    with np.errstate(over="ignore", invalid="ignore"):  # the window checks report overflow
        return array.astype(np.float32)
