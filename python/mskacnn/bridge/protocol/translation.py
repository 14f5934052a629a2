"""Conversions between the protocol's clusters and the scorer's `PartSetup` and `PartResult`."""

import math
from collections.abc import Iterable

from msgspec.structs import replace

from mskacnn.bridge.protocol.errors import LimitError, MessageError
from mskacnn.bridge.protocol.limits import MAX_CHANNELS, MAX_RATE_HZ, MIN_RATE_HZ
from mskacnn.bridge.protocol.messages import (
    NO_TRIM,
    Channel,
    ChannelExtras,
    ChannelReport,
    Extras,
    ModelInfo,
    Reply,
    Request,
    WindowReport,
    encode_ascii_json,
)
from mskacnn.errors import SignalError
from mskacnn.scoring import PartResult, PartSetup, PlanMetadata, Signal, WindowResult
from mskacnn.scoring.setup import decode_trim, parse_step, recover_sample_rate

_MAX_POSITION = 2**62
# Sent if a file has none of a plan's points, since a start request must name a channel.
_PLACEHOLDER_SIGNAL = Signal(name="no point of the plan", sample_rate_hz=MIN_RATE_HZ)


def build_start_request(setup: PartSetup, extras: Extras) -> Request:
    """Return the start request of a recorded part. The caller sets its `command`, `station` and `model`."""
    channels, channel_extras = [], []
    for signal in map(to_sendable_signal, setup.signals or [_PLACEHOLDER_SIGNAL]):
        sensitivity, rpm = signal.sensitivity_mv_per_g or 0.0, signal.rpm or 0.0
        channels.append(Channel(signal.name, 1 / signal.sample_rate_hz, signal.unit or "", sensitivity))
        channel_extras.append(
            ChannelExtras(signal.step, rpm, signal.simulated, signal.doubt, signal.is_disputed, signal.error)
        )
    return Request(
        serial=setup.serial,
        channels=tuple(channels),
        start_s=encode_trim(setup.start_s),
        stop_s=encode_trim(setup.stop_s),
        extras=encode_ascii_json(replace(extras, from_file=True, channels=tuple(channel_extras))),
    )


def to_sendable_signal(signal: Signal) -> Signal:
    """Give `signal` a valid name and rate. An invalid rate sets its `error`, so that the journal shows no pass."""
    rate_hz = signal.sample_rate_hz
    if MIN_RATE_HZ <= rate_hz <= MAX_RATE_HZ:
        return replace(signal, name=signal.name or "vibration")
    reason = f"A sample rate of {rate_hz:g} Hz is outside the {MIN_RATE_HZ} to {MAX_RATE_HZ} Hz that a server takes."
    return replace(signal, sample_rate_hz=MIN_RATE_HZ, error=signal.error or reason)


def get_row_names(plan: PlanMetadata, row_count: int) -> tuple[str, ...]:
    """Return channel names for an array's rows. Raise `LimitError` or `MessageError` for a wrong `row_count`."""
    if row_count > MAX_CHANNELS:
        raise LimitError(f"{row_count} channels are over {MAX_CHANNELS}. A 2-D array needs a row for each channel.")
    if plan.points and row_count != len(plan.points):
        points = ", ".join(plan.points)
        raise MessageError(f"The plan has the points {points}, and {row_count} rows came. Send a row for each.")
    return plan.points or tuple(f"channel {index}" for index in range(row_count))


def encode_trim(time_s: float | None) -> float:
    """Convert a scorer's `start_s` or `stop_s` to a request's: None to 0, and 0 or infinity to `NO_TRIM`."""
    if time_s is not None and not time_s >= 0:
        raise SignalError(f"start_s and stop_s cannot be {time_s}.")
    return 0.0 if time_s is None else NO_TRIM if time_s in (0, math.inf) else time_s


def parse_start_request(start: Request, extras: Extras) -> PartSetup:
    """Return the setup that `start` and its `extras` describe. Raise `MessageError` for an invalid member."""
    _check_start_request(start, extras)
    channel_extras = extras.channels or [ChannelExtras()] * len(start.channels)
    signals = tuple(
        Signal(
            name=channel.name,
            sample_rate_hz=recover_sample_rate(channel.dt),
            step=parse_step(channel.name) if extra.step is None else extra.step,
            unit=channel.unit or None,
            sensitivity_mv_per_g=channel.sensitivity_mv_per_g or None,
            rpm=extra.rpm or start.rpm or None,
            simulated=extra.simulated or start.simulated,
            doubt=extra.doubt,
            is_disputed=extra.is_disputed,
            error=extra.error,
        )
        for channel, extra in zip(start.channels, channel_extras, strict=True)
    )
    serial = start.serial.strip()  # a scanner ends it with a line break, and an MES asks without one
    return PartSetup(signals, serial, *decode_trim(start.start_s, start.stop_s))


def build_model_info(plan: PlanMetadata) -> ModelInfo:
    return ModelInfo(
        plan.name, plan.sha256, plan.sample_rate_hz, plan.window_samples, plan.unit, plan.good_class, plan.classes
    )


def build_window_reports(channel: int, origin: int, windows: Iterable[WindowResult]) -> list[WindowReport]:
    """Convert the `windows` of one `channel`, adding `origin` to their sample positions."""
    return [WindowReport(channel, origin + start, origin + stop, *rest) for start, stop, *rest in windows]  # type: ignore[arg-type]


def build_verdict_reply(part_id: str, result: PartResult) -> Reply:
    reports = tuple(
        ChannelReport(
            point.name,
            point.verdict,
            point.reason,
            point.label,
            point.confidence,
            point.windows,
            point.fault_windows,
            point.rms,
            point.duration_s,
            tuple(point.probabilities.values()),
        )
        for point in result.points
    )
    return Reply(part_id=part_id, verdict=result.verdict, reason=result.reason, channels=reports)


def check_position(first_sample: int) -> None:
    if not 0 <= first_sample <= _MAX_POSITION:
        raise MessageError(f"`first_sample` is {first_sample}, and must be from 0 to 2^62.")


def _check_start_request(start: Request, extras: Extras) -> None:
    names = {channel.name for channel in start.channels}
    if not start.station:
        raise MessageError("`station` is empty. Give each station a name of its own.")
    if not names or "" in names or len(names) < len(start.channels):
        raise MessageError("`channels` must list at least one channel, each with a name of its own.")
    if len(extras.channels) not in (0, len(names)):
        raise MessageError(f"`extras` describes {len(extras.channels)} channels of {len(names)}. Describe all or none.")
    for channel in start.channels:
        if not 1 / MAX_RATE_HZ <= channel.dt <= 1 / MIN_RATE_HZ:
            raise MessageError(
                f"{channel.name}: `dt` is {channel.dt:g}. It is the time between samples in seconds, "
                f"for a rate from {MIN_RATE_HZ:,} to {MAX_RATE_HZ:,} Hz."
            )
        if not 0 <= (value := channel.sensitivity_mv_per_g) < math.inf:
            raise MessageError(f"{channel.name}: `sensitivity_mv_per_g` must be positive, or 0 for none, not {value}.")
    if not 0 <= start.rpm < math.inf:
        raise MessageError(f"`rpm` must be positive, or 0 if it is unknown, not {start.rpm:g}.")
    if not math.isfinite(start.start_s + start.stop_s):
        times = f"{start.start_s:g} and {start.stop_s:g}"
        raise MessageError(f"`start_s` and `stop_s` must be times, 0 for the model's, or -1 for no trim, not {times}.")
    check_position(start.first_sample)
