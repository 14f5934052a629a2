"""The request and reply clusters, with their members in the order of `labview_bridge/protocol.md`."""

import json
import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Struct

from mskacnn.bridge.protocol import flatten
from mskacnn.bridge.protocol.errors import LimitError, MessageError, VersionError
from mskacnn.bridge.protocol.flatten import Codec, MaxLength
from mskacnn.bridge.protocol.limits import MAX_CHANNELS, MAX_EXTRAS_BYTES, MAX_MESSAGE_BYTES, MAX_TEXT_BYTES
from mskacnn.errors import MskacnnError
from mskacnn.frozen import Reason, Verdict
from mskacnn.journal.records import PRODUCTION, Purpose

VERSION = 1
PENDING = 5  # on the wire, where Python has None: no verdict is due yet
NO_TRIM = -1.0  # for `start_s` and `stop_s`, where 0 leaves the choice to the model
HEADER = struct.Struct(">iq")  # version and request id, which begin the messages of every version
UNDECODABLE = "\N{REPLACEMENT CHARACTER}"  # in a request's text, for bytes that are not valid in the server's encoding
ENCODING_REMEDY = "The station's text is not in the server's encoding. For Western Windows, serve --encoding cp1252."
LENGTH_PREFIX = struct.Struct(">I")  # before each message over plain TCP

_JsonText = Annotated[str, msgspec.Meta(max_length=MAX_TEXT_BYTES)]


class ChannelExtras(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The members of a `Signal` that the Channel cluster lacks."""

    step: str | None = None  # by default the text before the name's first slash
    rpm: Annotated[float, msgspec.Meta(ge=0)] = 0.0
    simulated: bool = False
    doubt: str = ""
    is_disputed: bool = False
    error: str = ""


class Extras(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The JSON in a request's optional last member: the settings added after the clusters were fixed."""

    lot: _JsonText = ""
    operator: _JsonText = ""
    purpose: Purpose = PRODUCTION
    rework: bool = False  # the part was repaired, so its record starts again
    from_file: bool = False  # a point that is missing or does not fit then gets `error` by itself
    channels: tuple[ChannelExtras, ...] = ()

    @staticmethod
    def parse(text: str | None) -> Extras:
        try:
            return msgspec.json.decode(text or "{}", type=Extras)
        except msgspec.DecodeError as error:
            raise MessageError(f"`extras` cannot be read ({error}). Compare its JSON with protocol.md.") from None


def check_decodable(texts: Iterable[str]) -> None:
    """Raise `MessageError` if one of `texts` had undecodable bytes. Such a serial would be taken for another part."""
    for text in texts:
        if UNDECODABLE in text:
            raise MessageError(f"{text[:100]!r} cannot be decoded. {ENCODING_REMEDY}")


def encode_ascii_json(value: Struct) -> str:
    """Return `value` as compact ASCII JSON, which is the same in every code page."""
    return json.dumps(msgspec.to_builtins(value), separators=(",", ":"))


class Command(IntEnum):
    STATUS = 1
    START = 2
    SAMPLES = 3
    END = 4
    SCORE = 5
    MONITOR = 6


I32 = Annotated[int, flatten.build_scalar_codec("i")]
I64 = Annotated[int, flatten.build_scalar_codec("q")]
Text = Annotated[str, MaxLength(MAX_TEXT_BYTES)]
_VERDICT_BY_NUMBER: dict[int, Any] = {verdict.value: verdict for verdict in Verdict}
FlatCommand = Annotated[Command, flatten.build_enum_codec({command.value: command for command in Command})]
FlatVerdict = Annotated[Verdict, flatten.build_enum_codec(_VERDICT_BY_NUMBER)]


class Channel(Struct, frozen=True):
    name: Text
    dt: float
    unit: Text = ""
    sensitivity_mv_per_g: float = 0.0


class Request(Struct, frozen=True):
    """The request cluster. Each command reads the members that it needs, and ignores the others."""

    version: I32 = VERSION
    request_id: I64 = 0
    command: FlatCommand = Command.STATUS
    part_id: Text = ""
    station: Text = ""
    serial: Text = ""
    model: Text = ""
    channels: Annotated[tuple[Channel, ...], MaxLength(MAX_CHANNELS)] = ()
    rpm: float = 0.0
    start_s: float = 0.0
    stop_s: float = 0.0
    simulated: bool = False
    doubt: Text = ""
    sample_counts: Annotated[tuple[I64, ...], MaxLength(MAX_CHANNELS)] = ()
    first_channel: I32 = 0
    first_sample: I64 = 0
    dt: float = 0.0
    samples_sgl: Annotated[np.ndarray | None, flatten.build_matrix_codec("f4")] = None
    samples_dbl: Annotated[np.ndarray | None, flatten.build_matrix_codec("f8")] = None
    extras: Annotated[str | None, MaxLength(MAX_EXTRAS_BYTES)] = None  # JSON, and optional

    @property
    def samples(self) -> np.ndarray | None:
        if self.samples_sgl is not None and self.samples_dbl is not None:
            raise MessageError("Both `samples_sgl` and `samples_dbl` hold samples. Leave one of them empty.")
        return self.samples_dbl if self.samples_sgl is None else self.samples_sgl


class ErrorCluster(Struct, frozen=True):
    """LabVIEW's standard error cluster. A code without `status` is a warning."""

    status: bool = False
    code: I32 = 0
    source: str = ""


class ChannelReport(Struct, frozen=True):
    name: str
    verdict: FlatVerdict
    reason: str
    label: str
    confidence: float
    windows: I64
    fault_windows: I64
    rms: float
    duration_s: float
    probabilities: tuple[float, ...]


class WindowReport(Struct, frozen=True):
    channel: I32
    start_sample: I64
    stop_sample: I64
    verdict: FlatVerdict
    reason: Annotated[Reason, flatten.build_enum_codec({reason.value: reason for reason in Reason})]
    rms: float
    probabilities: tuple[float, ...]


class ModelInfo(Struct, frozen=True):
    name: str
    sha256: str
    sample_rate_hz: float
    window_samples: I32
    unit: str
    good_class: str
    classes: tuple[str, ...]


class Reply(Struct, frozen=True):
    version: I32 = VERSION
    request_id: I64 = 0
    error: ErrorCluster = ErrorCluster()
    part_id: str = ""
    verdict: Annotated[Verdict | None, flatten.build_enum_codec(_VERDICT_BY_NUMBER | {PENDING: None})] = None
    reason: str = ""
    channels: tuple[ChannelReport, ...] = ()
    windows: tuple[WindowReport, ...] = ()
    models: tuple[ModelInfo, ...] = ()
    extras: str | None = None  # only if the request had it

    @property
    def verdict_word(self) -> str:
        return "pending" if self.verdict is None else self.verdict.word

    @property
    def decisive_channel(self) -> ChannelReport | None:
        return next((channel for channel in self.channels if channel.verdict == self.verdict), None)

    @property
    def answer(self) -> dict[str, Any]:
        """The decoded `extras`. In a reply with a verdict, it has the fault and each point's values."""
        return json.loads(self.extras or "{}")

    @property
    def label(self) -> str:
        return channel.label if (channel := self.decisive_channel) else ""


def build_samples_member(rows: np.ndarray) -> dict[str, Any]:
    """Return the `Request` keyword for `rows[channel, time]`: SGL for float32, and otherwise DBL."""
    if rows.dtype.kind == "f" and rows.itemsize == 4:
        return {"samples_sgl": rows}
    return {"samples_dbl": rows.astype(np.float64, copy=False)}


def build_error_reply(error: MskacnnError, request_id: int = 0, part_id: str = "") -> Reply:
    message = str(error)
    return Reply(VERSION, request_id, ErrorCluster(True, error.code, message), part_id, Verdict.ERROR, message)


def read_request_id(message: bytes) -> int:
    """Return the id for the reply to echo, even if the rest of `message` is malformed; 0 if it is too short."""
    return HEADER.unpack_from(message)[1] if len(message) >= HEADER.size else 0


def build_oversize_error(message_bytes: int) -> LimitError:
    return LimitError(
        f"A message of {message_bytes:,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}. "
        "Send the samples in smaller chunks. Over plain TCP, put the length first, as a big-endian I32."
    )


class MessageCodec:
    """Serializes messages, with strings in `encoding`. Invalid bytes raise `MessageError` or `VersionError`."""

    def __init__(self, encoding: str = "utf-8") -> None:
        self._request, self._reply = flatten.build_codec(Request, encoding), flatten.build_codec(Reply, encoding)
        self.flatten_request, self.flatten_reply = self._request.write, self._reply.write

    def unflatten_request(self, message: bytes) -> Request:
        if len(message) > MAX_MESSAGE_BYTES:
            raise build_oversize_error(len(message))
        return _unflatten_message(self._request, message)

    def unflatten_reply(self, message: bytes) -> Reply:
        return _unflatten_message(self._reply, message)


def _unflatten_message(codec: Codec, message: bytes) -> Any:
    if len(message) >= HEADER.size and (version := HEADER.unpack_from(message)[0]) != VERSION:
        raise VersionError(
            f"The message is of protocol version {version}, and this release uses version {VERSION}. "
            "Check that `version` is an I32, comes first and is big-endian, or upgrade the older side."
        )
    try:
        value, offset = codec.read(message, 0)
        if offset != len(message):
            raise MessageError(f"{len(message) - offset} bytes are left over")
    except MessageError as error:
        raise MessageError(
            f"The message does not fit the cluster: {error}. "
            "Compare the order and the types of its members with protocol.md."
        ) from None
    return value
