"""The journal's row types, and the JSON stored in them."""

import os
import time
from datetime import UTC, datetime
from typing import Literal

import msgspec
from msgspec import Struct

from mskacnn.decision.values import Value
from mskacnn.frozen import Reason, Verdict
from mskacnn.recordings.channel_selection import is_point
from mskacnn.scoring import PartResult, PartSetup, PlanMetadata, PointResult
from mskacnn.text_format import normalize_serial

FORMAT_VERSION = 3
DETAILS_VERSION = 2  # of the JSON in the column `details`
UNFINISHED_REASON = "the part was not ended: it is in progress, or the server stopped"

Purpose = Literal["production", "master", "replay"]
PRODUCTION: Purpose = "production"
MASTER: Purpose = "master"  # a known part, run to check the station
REPLAY: Purpose = "replay"
LABEL_BY_PURPOSE: dict[str, str] = {PRODUCTION: "production attempts", MASTER: "master checks", REPLAY: "replays"}
GOOD, BAD = "good", "bad"
UNKNOWN_POINTS = ""  # in `point_verdicts` of an attempt that was refused before its points were known

# A channel's index and its `WindowResult`. JSON has null for NaN.
StoredWindow = tuple[int, int, int, Verdict, Reason, float | None, tuple[float | None, ...]]


def format_utc(timestamp: datetime) -> str:
    """Return ISO 8601 of fixed width, so that SQL can compare it as text. A naive `timestamp` is UTC."""
    timestamp = timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=UTC)
    return timestamp.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def get_utc_timestamp() -> str:
    return format_utc(datetime.now(UTC))


def generate_part_id() -> str:
    """Return the time, which sorts the files, and a random suffix, which keeps ids unique if the clock is set back."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{os.urandom(6).hex()}"


def describe_gap(position: int, count: int) -> str:
    return f"{count} samples from position {position} never arrived"


def build_upload_digest(model_sha256: str, upload_sha256: str) -> str:
    """Return the key in the table `digests` of an upload that a plan has scored."""
    return f"{model_sha256[:16]}/{upload_sha256[:32]}"


def encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


class EndRequest(Struct, frozen=True):
    """The identity of the request that ended a part. Only an identical request is a retry."""

    request_id: int
    sample_counts: tuple[int, ...]
    doubt: str


class UploadInfo(Struct, frozen=True, omit_defaults=True):
    """The identity of the upload of a part. Only an identical upload is a retry."""

    sha256: str  # of the query and the body
    skipped_channels: tuple[str, ...] = ()


class AttemptDetails(Struct, kw_only=True, omit_defaults=True):
    """The column `details`: the data needed to rescore a part, and to answer a retry after a restart."""

    format_version: int
    setup: PartSetup
    plan: PlanMetadata
    first_sample: int = 0  # the position that the station counted from
    sample_counts: tuple[int, ...] = ()  # of each channel, with its gaps
    checksums: dict[int, str] = {}  # of each scored channel's samples
    ending: EndRequest | None = None
    upload: UploadInfo | None = None
    last_windows: tuple[StoredWindow, ...] = ()
    error_code: int = 0
    hold: str = ""  # the reason for the station's hold at that time, if any
    is_master_met: bool = False

    def build_error_verdicts(self) -> dict[str, Verdict]:
        """Return `error` for each point to be tested, which supersedes earlier attempts' verdicts at those points."""
        signals = [signal for signal in self.setup.signals if not signal.is_speed]
        planned = [signal for signal in signals if any(is_point(signal.full_name, name) for name in self.plan.points)]
        return {signal.name: Verdict.ERROR for signal in planned or signals}


class Outcome(Struct, kw_only=True, omit_defaults=True, gc=False):
    """The column `outcome`: what an attempt measured before its part's record was applied, and under which rule."""

    points: dict[str, Verdict] = {}
    rejected: tuple[str, ...] = ()  # the points that did not pass, with the cause `part`
    repeated: tuple[str, ...] = ()  # the points whose samples an earlier attempt at this serial had
    is_rejection: bool = False
    starts_again: bool = False  # the earlier attempts no longer count: the part was reworked, or `is_new_part`
    is_new_part: bool = False  # the plan's retest rule is off, so the serial may be reused
    passes: int = 1  # the retest rule. The defaults are those of attempts from before it existed
    max_rejections: int = 0  # 0 for no limit
    attempt: int = 1  # counts this serial's attempts of this purpose
    latest_number: int = 0  # the row number of the serial's latest attempt when this one ended
    flag: tuple[str, str] | None = None  # the flag and reason that then went into the rule table
    monotonic_s: float | None = None  # `time.monotonic` at the start of a master check


class Confirmation(Struct, frozen=True):
    """A row of the table `confirmations`: the true condition of one attempt's part. The one found last counts."""

    part_id: str
    truth: str  # GOOD, BAD or a fault's name
    confirmed_by: str
    confirmed_utc: str
    note: str = ""


class PointValues(Struct, gc=False):
    """The fields of a `PointResult` that statistics need."""

    name: str
    values: tuple[Value, ...] = ()


class Record(Struct, kw_only=True):
    """A row of the table `parts`."""

    part_id: str
    serial: str
    station: str
    lot: str = ""
    operator: str = ""
    purpose: Purpose = PRODUCTION
    started_utc: str
    ended_utc: str = ""
    verdict: str = Verdict.ERROR.word
    fault: str = ""
    point_verdicts: str = "{}"  # JSON, by name
    label: str = ""
    reason: str = UNFINISHED_REASON
    model: str
    model_sha256: str
    samples_file: str = ""  # relative to the journal; empty if the samples were not kept
    limits: str = "{}"  # JSON: the reference, the rule and the trim that applied
    channels: str = "[]"  # JSON: each point's result
    gaps: str = "[]"  # JSON: for each channel, the [position, count] of its lost samples
    doubt: str = UNFINISHED_REASON  # the reason that rules out a pass, with any model
    details: str = ""  # JSON
    serial_key: str = ""  # the part's identity, where `serial` is the station's spelling
    master_sha256: str = ""  # of the master's definition, if this attempt is a check of the station
    outcome: str = "{}"  # JSON

    def __post_init__(self) -> None:
        self.serial_key = self.serial_key or normalize_serial(self.serial)

    def read_outcome(self) -> Outcome:
        return msgspec.json.decode(self.outcome, type=Outcome)

    def read_details(self) -> AttemptDetails:
        return msgspec.json.decode(self.details, type=AttemptDetails)

    def read_result(self) -> PartResult:
        classes, points = self.read_details().plan.classes, msgspec.json.decode(self.channels)
        for point in points:
            point["probabilities"] = dict(zip(classes, point["probabilities"], strict=False))
        if not points:
            return PartResult.from_error(self.serial, self.reason)
        return PartResult(self.serial, msgspec.convert(points, tuple[PointResult, ...]))

    def set_result(self, result: PartResult) -> None:
        """Store `result` in the columns, and set `ended_utc` to the current time."""
        self.verdict, self.label, self.reason = result.verdict.word, result.deciding_point.label, result.reason
        self.fault, self.ended_utc = result.fault, get_utc_timestamp()
        points = [point for point in result.points if point.name]
        if points:
            self.point_verdicts = encode_json({point.name: point.verdict for point in points})
        self.channels = encode_json(
            [msgspec.structs.asdict(point) | {"probabilities": list(point.probabilities.values())} for point in points]
        )
