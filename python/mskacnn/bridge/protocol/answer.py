"""The JSON replies, which are the same on every route. They have fixed keys, and no null or NaN."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from mskacnn.bridge.protocol.messages import ErrorCluster
from mskacnn.decision.rules import Cause
from mskacnn.errors import MskacnnError
from mskacnn.frozen.checks import VerdictWord
from mskacnn.journal.records import PRODUCTION, AttemptDetails, Purpose, Record
from mskacnn.reports.rows import PointRow, build_point_row, parse_point_row, round_for_output
from mskacnn.scoring import PartResult, PlanMetadata

_ATTEMPT_FIELDS = ("part_id", "serial", "station", "lot", "operator", "purpose", "started_utc", "ended_utc")


class Answer(Struct, kw_only=True):
    """The result of one attempt at one part, or the error that prevented it."""

    verdict: Annotated[VerdictWord, Meta(description="Accept the part only if this is `pass`.")]
    reason: Annotated[str, Meta(description="The verdict in words, for an operator.")]
    fault: Annotated[str, Meta(description="A class, or `unknown`. Empty if no fault was found.")] = ""
    error: ErrorCluster = ErrorCluster()
    part_id: str = ""
    serial: str = ""
    attempt: Annotated[int, Meta(description="This attempt's number for its serial and purpose, from 1.")] = 0
    station: str = ""
    lot: str = ""
    operator: str = ""
    purpose: Purpose = PRODUCTION
    started_utc: str = ""
    ended_utc: str = ""
    model: str = ""
    model_sha256: str = ""
    part_number: str = ""
    skipped_channels: Annotated[tuple[str, ...], Meta(description="Of an uploaded file, each with the reason.")] = ()
    points: tuple[PointRow, ...] = ()
    decided_by: Annotated[str, Meta(description="The name of the rule that decided.")] = ""
    cause: Annotated[Cause, Meta(description="Whether a stop is about the part or the rig. Empty for a pass.")] = ""
    limit_ratio: Annotated[float, Meta(description="The largest of any value: 0 is typical, and 1 the limit.")] = 0.0
    grade: Annotated[str, Meta(description="The best grade whose limits the part meets, or empty.")] = ""
    software_version: str = ""

    @staticmethod
    def from_result(result: PartResult, plan: PlanMetadata, **fields: Any) -> Answer:
        return Answer(
            verdict=result.verdict.word,
            reason=result.reason,
            fault=result.fault,
            model=plan.name,
            model_sha256=plan.sha256,
            part_number=plan.part_number,
            points=tuple(build_point_row(point, plan) for point in result.points if point.name),
            decided_by=result.decided_by,
            cause=result.cause,
            limit_ratio=round_for_output(result.limit_ratio),
            grade=result.grade,
            software_version=result.software_version,
            **fields,
        )

    @staticmethod
    def from_record(record: Record, result: PartResult, details: AttemptDetails) -> Answer:
        return Answer.from_result(
            result,
            details.plan,
            error=ErrorCluster(True, details.error_code, result.reason) if details.error_code else ErrorCluster(),
            attempt=record.read_outcome().attempt,
            skipped_channels=details.upload.skipped_channels if details.upload else (),
            **{name: getattr(record, name) for name in _ATTEMPT_FIELDS},
        )

    @staticmethod
    def from_error(error: MskacnnError) -> Answer:
        cluster, no_plan = ErrorCluster(True, error.code, str(error)), PlanMetadata(name="", sha256="")
        return Answer.from_result(PartResult.from_error("", str(error)), no_plan, error=cluster)

    @property
    def result(self) -> PartResult:
        """The `PartResult`, with its numbers rounded as in rows."""
        if not self.points:
            return PartResult.from_error(self.serial, self.reason)
        return PartResult(self.serial, tuple(map(parse_point_row, self.points)))


class PartRecord(Struct, kw_only=True):
    """The combined verdict and the attempts of one serial."""

    serial: str
    verdict: Annotated[
        VerdictWord,
        Meta(
            description="The part's record, from all its attempts and confirmations. "
            "It is never `pass` while `confirmed` is bad or a fault."
        ),
    ] = "error"
    reason: str
    fault: str = ""
    is_final: Annotated[bool, Meta(description="True if only a rework or a confirmation can change the fail.")] = False
    confirmed: Annotated[str, Meta(description="What the part was last confirmed to be, or empty.")] = ""
    attempts: Annotated[tuple[Answer, ...], Meta(description="The latest, oldest first, of every purpose.")] = ()


class ServerInfo(Struct):
    """The served plans and the server's string encoding."""

    plans: tuple[PlanMetadata, ...]
    encoding: Annotated[str, Meta(description="Of the strings that stations send.")]
