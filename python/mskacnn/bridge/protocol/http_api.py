"""The HTTP API: the query of an upload, the status codes, and the OpenAPI document derived from the types."""

import json
from collections.abc import Iterator
from importlib.metadata import version
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode

import msgspec
from msgspec import Meta, Struct

from mskacnn.bridge.protocol import errors
from mskacnn.bridge.protocol.answer import Answer, PartRecord, ServerInfo
from mskacnn.bridge.protocol.errors import MessageError
from mskacnn.bridge.protocol.limits import MAX_TEXT_BYTES, MAX_UPLOAD_BYTES
from mskacnn.bridge.protocol.messages import check_decodable
from mskacnn.errors import JournalError, UsageError
from mskacnn.journal.records import PRODUCTION, Purpose
from mskacnn.journal.station_state import StationState
from mskacnn.quality.confirmations import Inspection
from mskacnn.recordings import ReadOptions
from mskacnn.recordings.numbers import is_ambiguous, parse_number
from mskacnn.recordings.options import WESTERN_CODE_PAGE
from mskacnn.scoring import PlanMetadata

HTTP_STATUS_BY_CODE = {
    UsageError.code: 400,
    errors.MessageError.code: 400,
    errors.ForbiddenError.code: 403,
    errors.UnknownModelError.code: 404,
    errors.TooLargeError.code: 413,
    errors.BridgeError.code: 500,
    errors.LimitError.code: 503,
    errors.ClosedPartError.code: 503,
    JournalError.code: 503,
}
DEFAULT_ERROR_STATUS = 422  # for any other code
_REPEATABLE_KEYS = ("channel", "unit")
_NUMERIC_KEYS = ("sample_rate_hz", "rpm", "sensitivity_mv_per_g", "start_s", "stop_s")
# Clients are generated from the document, so its schemas keep their released names.
_SCHEMA_NAME_BY_TYPE = {ServerInfo: "Offer", PlanMetadata: "PlanFacts"}


def _describe_text(description: str) -> Meta:
    return Meta(description=description, max_length=MAX_TEXT_BYTES)


def _describe_number(description: str) -> Meta:
    return Meta(description=description, ge=0)


class UploadQuery(Struct, frozen=True, kw_only=True, omit_defaults=True):
    station: Annotated[str, _describe_text("Different for each station.")]
    serial: Annotated[str, _describe_text("The part's serial number. It comes before one that the file states.")]
    model: Annotated[str, _describe_text("A served name. Needed if the server has several.")] = ""
    lot: Annotated[str, _describe_text("Stored with the attempt.")] = ""
    operator: Annotated[str, _describe_text("Stored with the attempt.")] = ""
    purpose: Annotated[Purpose, Meta(description="Only `production` counts in the yield.")] = PRODUCTION
    rework: Annotated[bool, Meta(description="True if the part was repaired. Its record then starts again.")] = False
    doubt: Annotated[str, _describe_text("Any text, such as that of a DAQmx error, rules out a pass.")] = ""
    request_id: Annotated[str, _describe_text("Any text. With another one, the same upload is a new attempt.")] = ""
    channel: Annotated[tuple[str, ...], Meta(description="Chooses a file's channels, or names an array's rows.")] = ()
    unit: Annotated[tuple[str, ...], Meta(description="For channels that state none, or one for each row.")] = ()
    sample_rate_hz: Annotated[float, _describe_number("Needed for an array, and for a file that states none.")] = 0.0
    rpm: Annotated[float, _describe_number("The shaft's speed, where the file states none.")] = 0.0
    sensitivity_mv_per_g: Annotated[float, _describe_number("For samples in volts. By default the model's.")] = 0.0
    start_s: Annotated[float, _describe_number("End of the run-up to omit. By default the model's.")] | None = None
    stop_s: Annotated[float, _describe_number("Start of the coast-down to omit. By default the model's.")] = 0.0
    encoding: Annotated[str, _describe_text("Code page of a file's non-UTF-8 names. By default the server's.")] = ""
    simulated: Annotated[bool, Meta(description="True only for an array of simulated samples.")] = False

    @property
    def options(self) -> ReadOptions:
        return ReadOptions(
            channels=self.channel,
            sample_rate_hz=self.sample_rate_hz or None,
            unit=next(iter(self.unit), None),
            rpm=self.rpm or None,
            sensitivity_mv_per_g=self.sensitivity_mv_per_g or None,
            start_s=self.start_s,
            stop_s=self.stop_s or None,
            encoding=self.encoding or WESTERN_CODE_PAGE,
        )

    def to_query_string(self, encoding: str) -> str:
        return urlencode(msgspec.to_builtins(self), doseq=True, encoding=encoding, errors="backslashreplace")

    @staticmethod
    def parse(text: str, encoding: str) -> UploadQuery:
        """Parse a query, or raise `MessageError`. Empty values are ignored: a VI builds one URL for all parts."""
        fields: dict[str, Any] = {}
        for name, value in parse_query_pairs(text, encoding):
            if name not in UploadQuery.__struct_fields__:
                raise MessageError(
                    f"The query has the unknown key {name!r}. Write an & in a value as %26. "
                    f"The keys are: {', '.join(UploadQuery.__struct_fields__)}."
                )
            check_decodable([] if name == "doubt" else [value])
            if value and name in _REPEATABLE_KEYS:
                fields.setdefault(name, []).append(value)
            elif value and fields.setdefault(name, parsed := _parse_value(name, value)) != parsed:
                raise MessageError(f"The query gives `{name}` twice. Give it once.")
        for name in ("station", "serial"):
            if name not in fields:
                raise MessageError(f"The query has no `{name}`. Post to /parts?station=NAME&serial=NUMBER.")
        try:
            return msgspec.convert(fields, UploadQuery, strict=False)
        except msgspec.ValidationError as error:
            raise MessageError(f"The query cannot be read ({error}). Compare it with /openapi.json.") from None


def parse_query_pairs(text: str, encoding: str) -> Iterator[tuple[str, str]]:
    """Yield each lower-case key and its value, stripped because a scanner ends a serial with a line break."""
    for name, value in parse_qsl(text, keep_blank_values=True, encoding=encoding, errors="replace"):
        yield name.lower(), value.strip()


def _parse_value(name: str, value: str) -> str | float:
    """Convert the `value` of the key `name`. Accept a decimal comma, since LabVIEW formats numbers by locale."""
    if name not in _NUMERIC_KEYS:
        return value.lower() if name == "purpose" else value
    if (number := parse_number(value)) is None or ("," in value and is_ambiguous(value)):
        raise MessageError(
            f"`{name}` is {value!r}, which is not a number, or can be read in two ways. Write it like 1797.5."
        )
    return number


def build_openapi_document() -> dict[str, Any]:
    (answer, record, server_info, state), schemas = msgspec.json.schema_components(
        [Answer, PartRecord, ServerInfo, StationState], ref_template="#/components/schemas/{name}"
    )
    for schema in schemas.values():
        schema["required"] = list(schema["properties"])  # a reply has every key
        for member in schema["properties"].values():
            member.pop("default", None)
    query = _build_schema(UploadQuery)
    parameters = {
        name: {"name": name, "in": "query", "required": name in query["required"], "schema": schema}
        for name, schema in query["properties"].items()
    }
    error_response = _build_response("The request is refused. The verdict is `error`, and `error` says why.", answer)
    body = {
        "required": True,
        "description": "A TDMS file, or a 2-D array of SGL or DBL from Flatten To String with a row for each channel. "
        f"At most {MAX_UPLOAD_BYTES:,} bytes, under any Content-Type.",
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
    post_part = {
        "operationId": "scorePart",
        "summary": "Score one part. The same query and body again is a retry, and counts once.",
        "parameters": list(parameters.values()),
        "requestBody": body,
        "responses": {
            "200": _build_response("The part was scored. Read `verdict`.", answer),
            "default": error_response,
        },
    }
    get_record = {
        "operationId": "getRecord",
        "summary": "The record of one serial.",
        "parameters": [{"name": "serial", "in": "query", "required": True, "schema": {"type": "string"}}],
        "responses": {
            "200": _build_response("Its verdict and its attempts.", record),
            "404": _build_response("No attempt has this serial. The verdict is `error`.", record),
            "default": error_response,
        },
    }
    inspection = {"required": True, "content": {"application/json": {"schema": _build_schema(Inspection)}}}
    post_confirmation = {
        "operationId": "confirm",
        "summary": "Record what a part really was. From another PC this needs the journal's token.",
        "security": [{}, {"token": []}],
        "requestBody": inspection,
        "responses": {"200": _build_response("The serial's record.", record), "default": error_response},
    }
    get_models = {
        "operationId": "getModels",
        "summary": "The served plans and models.",
        "responses": {"200": _build_response("The server is ready.", server_info), "default": error_response},
    }
    get_state = {
        "operationId": "getStationState",
        "summary": "Whether a station may pass parts now.",
        "parameters": [parameters["station"], parameters["model"]],
        "responses": {"200": _build_response("Its state.", state), "default": error_response},
    }
    post_reload = {
        "operationId": "reload",
        "summary": "Serve the changed plans and models that wait. From another PC this needs the journal's token.",
        "security": [{}, {"token": []}],
        "responses": {"200": _build_response("The plans that are now served.", server_info), "default": error_response},
    }
    document = {
        "openapi": "3.1.0",
        "info": {"title": "mskacnn", "version": version("mskacnn")},
        "paths": {
            "/parts": {"post": post_part, "get": get_record},
            "/confirmations": {"post": post_confirmation},
            "/models": {"get": get_models},
            "/state": {"get": get_state},
            "/reload": {"post": post_reload},
        },
        "components": {"schemas": schemas, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }
    text = json.dumps(document)
    for struct_type, name in _SCHEMA_NAME_BY_TYPE.items():
        text = text.replace(f'{struct_type.__name__}"', f'{name}"')
    return json.loads(text)


def _build_schema(struct_type: type) -> dict[str, Any]:
    return msgspec.json.schema(struct_type)["$defs"][struct_type.__name__]


def _build_response(description: str, schema: dict[str, Any]) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": schema}}}
