"""The JSON routes: stations upload whole parts, an MES reads a serial's record, and inspectors confirm parts."""

import asyncio
import codecs
import hashlib
import logging
import secrets
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import numpy as np
from aiohttp import web
from aiohttp.http import HttpProcessingError
from msgspec.structs import replace

from mskacnn.bridge.protocol import limits
from mskacnn.bridge.protocol.answer import Answer, PartRecord, ServerInfo
from mskacnn.bridge.protocol.errors import ForbiddenError, LimitError, MessageError, TooLargeError
from mskacnn.bridge.protocol.flatten import MATRIX_SHAPE
from mskacnn.bridge.protocol.http_api import (
    DEFAULT_ERROR_STATUS,
    HTTP_STATUS_BY_CODE,
    UploadQuery,
    build_openapi_document,
    parse_query_pairs,
)
from mskacnn.bridge.protocol.messages import (
    UNDECODABLE,
    Command,
    Extras,
    Request,
    build_samples_member,
    encode_ascii_json,
)
from mskacnn.bridge.protocol.translation import build_start_request, get_row_names, to_sendable_signal
from mskacnn.bridge.server.attempts import record_refusal
from mskacnn.bridge.server.handler import AttemptStatus, Handler, wrap_error
from mskacnn.errors import MskacnnError, RecordingError, UsageError
from mskacnn.files import exists, write_secret
from mskacnn.journal.database import Journal, build_write_error
from mskacnn.journal.part_record import read_record_state
from mskacnn.journal.records import MASTER, PRODUCTION, REPLAY, UploadInfo
from mskacnn.quality.confirmations import Inspection, confirm_parts
from mskacnn.recordings.recording import CHUNK_SAMPLES
from mskacnn.reports.rows import format_skipped
from mskacnn.scoring import PartSetup, PlanMetadata, Signal
from mskacnn.scoring.plan import check_channel_option
from mskacnn.scoring.recorded_parts import build_part_setup, open_part, read_part_chunks
from mskacnn.scoring.setup import parse_step
from mskacnn.text_format import normalize_serial

_log = logging.getLogger(__name__)

TOKEN_FILE = "confirmation-token.txt"  # in the journal's directory; authorizes confirmations and reloads from other PCs
_LATEST_ATTEMPTS_SQL = "WHERE serial_key = :key AND serial_key != '' ORDER BY number DESC LIMIT :count"
_TRUNCATION_ERRORS = (ConnectionError, HttpProcessingError, web.RequestPayloadError)

type _Chunks = Iterator[tuple[int, np.ndarray]]  # channel index and samples


class Routes:
    """The JSON routes, which are listed in `table`. Creates the confirmation token file if it is missing."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._executor = ThreadPoolExecutor(limits.MAX_UPLOADS)
        self._upload_count = 0
        self._latest_starts: dict[tuple[str, str], Request] = {}  # of uploads in progress, by serial and model
        if (directory := handler.journal.directory) and not exists(directory / TOKEN_FILE):
            write_secret(directory / TOKEN_FILE, f"{secrets.token_urlsafe(18)}\n")
        self.table = [
            web.post("/parts", self._post_part),
            web.get("/parts", self._get_record),
            web.post("/confirmations", self._post_confirmation),
            web.get("/models", self._get_models),
            web.get("/state", self._get_station_state),
            web.post("/reload", self._post_reload),
            web.get("/openapi.json", self._get_openapi_document),
        ]

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    async def _post_part(self, request: web.Request) -> web.Response:
        """Score an upload and update its station's status. A refusal is journalled and returned as an `Answer`."""
        query_text, handler = request.rel_url.raw_query_string, self._handler
        start = _parse_query_leniently(query_text, handler.encoding)
        status = AttemptStatus(time.monotonic(), start.serial, model=start.model)
        self._upload_count += 1
        self._latest_starts[key := (normalize_serial(start.serial), start.model)] = start
        try:
            query = UploadQuery.parse(query_text, handler.encoding)
            handler.stations.update_status(start.station, status := status._replace(purpose=query.purpose))
            answer_text = await self._process_upload(request, query)
        except Exception as error:
            answer_text = encode_ascii_json(Answer.from_error(refusal := wrap_error(error)))
            if self._latest_starts.get(key) is start:  # a stalled upload must not supersede its retry's verdict
                await run_in_executor(self._executor, record_refusal, handler.journal, handler.registry, start, refusal)
            _log.warning(f"error   {start.station or '-'}  {start.serial or '-'}  -  {refusal}")
        finally:
            self._upload_count -= 1
            if self._latest_starts.get(key) is start:
                del self._latest_starts[key]
        answer = msgspec.json.decode(answer_text, type=Answer)
        if start.station:
            identity = {name: getattr(answer, name) for name in ("part_id", "purpose", "model") if answer.part_id}
            status = status._replace(state=answer.verdict, reason=answer.reason, fault=answer.fault, **identity)
            handler.stations.update_status(start.station, status)
        return _build_json_response(answer_text, _get_http_status(answer.error.code) if answer.error.status else 200)

    async def _process_upload(self, request: web.Request, query: UploadQuery) -> str:
        if self._upload_count > limits.MAX_UPLOADS:
            raise LimitError(f"The server is at its limit of {limits.MAX_UPLOADS} concurrent uploads. Post it again.")
        _check_upload_size(request.content_length or 0)
        self._handler.registry.get(query.model)  # refuses an unknown model before the body is read
        with TemporaryDirectory(prefix="mskacnn-upload-", ignore_cleanup_errors=True) as directory:
            sha256 = await self._receive_body(request, query, path := Path(directory, "upload.tdms"))
            return await run_in_executor(self._executor, _score_upload_file, self._handler, query, path, sha256)

    async def _receive_body(self, request: web.Request, query: UploadQuery, path: Path) -> str:
        """Write the body to `path`, and return the SHA-256 of the query and the body, which identifies a retry."""
        digest, deadline_s = hashlib.sha256(msgspec.json.encode(query)), time.monotonic() + limits.MAX_UPLOAD_S

        def write_block(block: bytes) -> None:
            digest.update(block)
            try:
                with path.open("ab") as file:
                    file.write(block)
            except OSError as error:
                raise build_write_error(path, error) from error

        path.touch()
        idle_s, size_bytes = self._handler.idle_s, 0
        try:
            while block := await asyncio.wait_for(
                request.content.readany(), min(idle_s, deadline_s - time.monotonic())
            ):
                _check_upload_size(size_bytes := size_bytes + len(block))
                await run_in_executor(self._executor, write_block, block)
        except TimeoutError:
            raise LimitError(
                f"The upload stalled for {idle_s:g} s, or took over {limits.MAX_UPLOAD_S} s. Post it again."
            ) from None
        except _TRUNCATION_ERRORS as error:
            raise MessageError("The upload was cut before its end, so it was not scored. Post it again.") from error
        return digest.hexdigest()

    async def _get_record(self, request: web.Request) -> web.Response:
        if list(request.query) != ["serial"] or not (serial := request.query["serial"].strip()):
            raise MessageError("Ask for one serial's record, as /parts?serial=NUMBER.")
        if UNDECODABLE in serial:
            raise MessageError("The serial is not UTF-8. A GET is read as UTF-8, whatever `serve --encoding` is.")
        record = await run_in_executor(self._executor, _read_part_record, self._handler.journal, serial)
        return _build_json_response(encode_ascii_json(record), 200 if record.attempts else 404)

    async def _post_confirmation(self, request: web.Request) -> web.Response:
        """Journal an inspector's finding, and return the part's updated record. Remote clients need the token."""
        if (directory := self._handler.journal.directory) is None:
            raise UsageError("This server has no journal directory to hold a confirmation. Give `Server` a `journal`.")
        self._check_authorized(request, "a confirmation")
        try:
            body = await asyncio.wait_for(request.read(), self._handler.idle_s)
            inspection = msgspec.json.decode(body, type=Inspection)
        except (TimeoutError, msgspec.DecodeError, UnicodeError, web.HTTPException, *_TRUNCATION_ERRORS) as error:
            raise MessageError(f"The confirmation cannot be read ({error}). Compare it with /openapi.json.") from None

        def record_confirmation() -> PartRecord:
            with closing(Journal(directory, read_only=True, may_confirm=True)) as journal:
                confirm_parts(journal, [("The confirmation", inspection)])
                attempt = journal.find_record(inspection.part_id.strip())
            return _read_part_record(self._handler.journal, attempt.serial if attempt else inspection.serial.strip())

        return _build_json_response(encode_ascii_json(await run_in_executor(self._executor, record_confirmation)))

    async def _get_models(self, request: web.Request) -> web.Response:
        info = ServerInfo(self._handler.registry.metadata, self._handler.encoding)
        return _build_json_response(encode_ascii_json(info))

    async def _get_station_state(self, request: web.Request) -> web.Response:
        if not (station := request.query.get("station", "").strip()) or request.query.keys() - {"station", "model"}:
            raise MessageError("Ask for one station's state, as /state?station=NAME&model=NAME.")
        plan = self._handler.registry.get(request.query.get("model", "").strip())
        state = await run_in_executor(self._executor, self._handler.read_station_state, station, plan)
        return _build_json_response(encode_ascii_json(state))

    async def _post_reload(self, request: web.Request) -> web.Response:
        self._check_authorized(request, "a reload")
        await run_in_executor(self._executor, self._handler.registry.reload)
        return await self._get_models(request)

    def _check_authorized(self, request: web.Request, action: str) -> None:
        """Raise `ForbiddenError` for a request from another PC that lacks the journal's token."""
        token, directory = (
            request.headers.get("Authorization", "").removeprefix("Bearer "),
            self._handler.journal.directory,
        )
        if not (is_local_request(request) or (directory and _is_valid_token(directory, token.strip()))):
            raise ForbiddenError(f"From another PC, {action} needs the token in the journal's {TOKEN_FILE}.")

    async def _get_openapi_document(self, request: web.Request) -> web.Response:
        return web.json_response(build_openapi_document())


def _is_valid_token(directory: Path, token: str) -> bool:
    """Compare `token` with the token file, which is read on each call so that a new token needs no restart."""
    try:
        expected = (directory / TOKEN_FILE).read_text("utf-8-sig").strip()
    except OSError, UnicodeError:
        return False
    return bool(expected) and secrets.compare_digest(expected.encode(), token.encode(errors="replace"))


def _read_part_record(journal: Journal, serial: str) -> PartRecord:
    """Return the record of `serial`, with its latest attempts, for an MES."""
    with journal.open_snapshot() as snapshot:
        parameters = {"key": normalize_serial(serial), "count": limits.MAX_RECORD_ATTEMPTS}
        records = snapshot.read_records(_LATEST_ATTEMPTS_SQL, parameters)[::-1]
        state = read_record_state(snapshot, serial)
        source = snapshot.find_record(state.source_id)
    return PartRecord(
        serial=serial,
        verdict=state.verdict.word,
        reason=source.reason if source else state.reason,
        fault=state.fault,
        is_final=state.is_final,
        confirmed=state.confirmed,
        attempts=tuple(Answer.from_record(record, record.read_result(), record.read_details()) for record in records),
    )


def _score_upload_file(handler: Handler, query: UploadQuery, path: Path, sha256: str) -> str:
    """Score the TDMS file or flattened 2-D array at `path`, which ends in .tdms, and return the `Answer` as JSON."""
    plan = handler.registry.get(query.model).metadata
    if not query.encoding and codecs.lookup(handler.encoding).name != "utf-8":
        query = replace(query, encoding=handler.encoding)
    with path.open("rb") as file:
        open_upload = _open_tdms_upload if file.read(3) == b"TDS" else _open_array_upload
    try:
        setup, chunks, skipped = open_upload(path, query, plan)
    except RecordingError as error:
        raise _hide_upload_path(error, path) from error
    _check_channel_count(len(setup.signals))
    extras = Extras(query.lot, query.operator, query.purpose, rework=query.rework)
    start = build_start_request(replace(setup, serial=query.serial), extras)
    start = replace(start, command=Command.SCORE, station=query.station, model=query.model, doubt=query.doubt)
    return handler.score_upload(start, UploadInfo(sha256, tuple(skipped)), _iter_chunk_requests(path, setup, chunks))


def _check_channel_count(count: int) -> None:
    if count > limits.MAX_CHANNELS:
        raise TooLargeError(
            f"The upload has {count:,} channels, and a part may have {limits.MAX_CHANNELS}. "
            "Post one part at a time. An array needs a row for each channel, and a column for each sample."
        )


def _hide_upload_path(error: RecordingError, path: Path) -> RecordingError:
    """Return `error` without the temporary `path`, which is meaningless to a station."""
    return RecordingError(str(error).replace(f"{path}:", "The upload"))


def _iter_chunk_requests(path: Path, setup: PartSetup, chunks: _Chunks) -> Iterator[Request]:
    """Yield a request for each of `chunks`, skipping empty chunks and channels with an error."""
    positions = [0] * len(setup.signals)
    try:
        for index, samples in chunks:
            if len(samples) and not (signal := to_sendable_signal(setup.signals[index])).error:
                dt, row = 1 / signal.sample_rate_hz, build_samples_member(samples[None])
                yield Request(first_channel=index, first_sample=positions[index], dt=dt, **row)
                positions[index] += len(samples)
    except RecordingError as error:
        raise _hide_upload_path(error, path) from error


def _open_tdms_upload(path: Path, query: UploadQuery, plan: PlanMetadata) -> tuple[PartSetup, _Chunks, list[str]]:
    """Open a TDMS file, and return its setup, its chunks and the descriptions of its skipped channels."""
    check_channel_option(plan, query.options)
    file = open_part(path, query.options, plan)
    return build_part_setup(file), read_part_chunks(file), format_skipped(file.skipped)


def _open_array_upload(path: Path, query: UploadQuery, plan: PlanMetadata) -> tuple[PartSetup, _Chunks, list[str]]:
    """Open a flattened big-endian SGL or DBL array of shape [channel, sample]. No channel is skipped."""
    with path.open("rb") as file:
        row_count, column_count = MATRIX_SHAPE.unpack(file.read(MATRIX_SHAPE.size).ljust(MATRIX_SHAPE.size, b"\0"))
    size_bytes, item_count = path.stat().st_size, row_count * column_count
    item_bytes = (size_bytes - MATRIX_SHAPE.size) / item_count if item_count else 0
    if item_bytes not in (4, 8):
        raise MessageError(
            f"The body of {size_bytes:,} bytes is neither a TDMS file nor a whole 2-D array of SGL or DBL. "
            "Post the file itself and no form, or the array from Flatten To String."
        )
    _check_channel_count(row_count)
    options, names = query.options, query.channel or get_row_names(plan, row_count)
    units = query.unit if len(query.unit) > 1 else (options.unit,) * len(names)
    if not row_count == len(names) == len(units):
        raise MessageError(
            f"The array has {row_count} rows. Give one `channel` per row, and one `unit` or one per row."
        )
    if not options.sample_rate_hz:
        raise MessageError("An array needs `sample_rate_hz` in the query. Give the task's actual rate.")
    signals = tuple(
        Signal(
            name=name,
            step=parse_step(name),
            sample_rate_hz=options.sample_rate_hz,
            unit=unit,
            sensitivity_mv_per_g=options.sensitivity_mv_per_g,
            rpm=options.rpm,
            simulated=query.simulated,
        )
        for name, unit in zip(names, units, strict=True)
    )

    def read_chunks() -> _Chunks:
        dtype = np.dtype(f">f{item_bytes:.0f}")
        with path.open("rb") as file:
            file.seek(MATRIX_SHAPE.size)
            for row in range(row_count):
                for first in range(0, column_count, CHUNK_SAMPLES):
                    yield row, np.fromfile(file, dtype, min(CHUNK_SAMPLES, column_count - first))

    return PartSetup(signals, "", options.start_s, options.stop_s), read_chunks(), []


def _parse_query_leniently(query_text: str, encoding: str) -> Request:
    """Extract the station and the part from a query that may be invalid, so that its refusal can be recorded."""
    values = dict(reversed([(name, value) for name, value in parse_query_pairs(query_text, encoding) if value]))
    station, serial, model, lot, operator = (
        values.get(name, "")[: limits.MAX_TEXT_BYTES] for name in ("station", "serial", "model", "lot", "operator")
    )
    requested_purpose = values.get("purpose", "").lower()
    purpose = next((purpose for purpose in (MASTER, REPLAY) if purpose == requested_purpose), PRODUCTION)
    extras = encode_ascii_json(Extras(lot, operator, purpose))
    return Request(station=station, serial=serial, model=model, extras=extras)


async def run_in_executor[T](executor: ThreadPoolExecutor, function: Callable[..., T], *arguments: Any) -> T:
    return await asyncio.get_running_loop().run_in_executor(executor, function, *arguments)


def is_local_request(request: web.Request) -> bool:
    """Return whether `request` comes from the server's own address."""
    return request.remote == request.get_extra_info("sockname")[0]


def build_refusal_response(error: MskacnnError, status: int | None = None) -> web.Response:
    return _build_json_response(encode_ascii_json(Answer.from_error(error)), status or _get_http_status(error.code))


def _get_http_status(code: int) -> int:
    return HTTP_STATUS_BY_CODE.get(code, DEFAULT_ERROR_STATUS)


def _build_json_response(text: str, status: int = 200) -> web.Response:
    return web.Response(text=text, status=status, content_type="application/json")


def _check_upload_size(size_bytes: int) -> None:
    if size_bytes > limits.MAX_UPLOAD_BYTES:
        raise TooLargeError(
            f"The body has at least {size_bytes:,} bytes, and the limit is {limits.MAX_UPLOAD_BYTES:,}. "
            "Stream a part this long over TCP."
        )
