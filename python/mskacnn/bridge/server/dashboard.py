"""The dashboard's pages, which the browser polls as complete HTML. Slow queries are cached and yield to scoring."""

import asyncio
import time
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from aiohttp import web

from mskacnn.bridge.server.handler import TESTING, AttemptStatus, Handler, StationStatus, StationTable
from mskacnn.bridge.server.routes import is_local_request, run_in_executor
from mskacnn.bridge.server.sessions import scoring_lock
from mskacnn.errors import JournalError, MskacnnError
from mskacnn.frozen import Verdict
from mskacnn.journal.database import Journal
from mskacnn.journal.part_record import read_record_state
from mskacnn.journal.queries import Attempt, Selection, YieldSummary, find_attempts
from mskacnn.journal.records import PRODUCTION
from mskacnn.quality.confirmations import list_truths
from mskacnn.quality.drift import find_drift
from mskacnn.quality.drift.report import format_warnings, render_alarms, render_charts, render_style
from mskacnn.reports.pages import get_template_environment

VERDICT_DISPLAY_S = 30.0  # an older verdict could be mistaken for the next part's
_PERIOD_LABELS_BY_HOURS = {1: "Last hour", 8: "Last 8 hours", 24: "Last 24 hours", 168: "Last 7 days", 0: "All"}
_SHIFT_HOURS = 8
_MAX_TABLE_ROWS = 50
_MAX_SEARCH_WORDS = 8
_MAX_CACHED_PLOTS = 64
_MAX_CACHE_ENTRIES = 32
_TTL_FACTOR = 20  # a result's time to live, as a multiple of its computation time
_MAX_TTL_S = 60.0
_UNCHANGED_EXTRA_TTL_S = 3.0  # finite, because the clock and other processes change results too
_REFRESH_TIMEOUT_S = 0.1  # the wait for a new result before a stale one is returned
_DRIFT_PAGE_TIMEOUT_S = 0.7
_SHIFT_PAGE_TIMEOUT_S = 0.1
_SCORING_WAIT_TIMEOUT_S = 0.2
_WORK_SLICE_S, _YIELD_SLEEP_S = 0.001, 0.004  # without the sleep, drift analysis triples the verdict latency
_LINE_ACTIVE_S = 10.0  # how long the line counts as running after a verdict


@dataclass
class _CacheEntry:
    submitted: Future[Any] | None = None
    completed: Future[Any] | None = None
    version: Hashable = None
    expires_s: float = 0.0


class AsyncResultCache:
    """A cache that computes on its own thread, for use from the event loop.

    An entry expires `_UNCHANGED_EXTRA_TTL_S` later if `get_version()` has not changed since it was computed.
    """

    def __init__(self, get_version: Callable[[], Hashable]) -> None:
        self._get_version, self._executor = get_version, ThreadPoolExecutor(1)
        self._entries: dict[Hashable, _CacheEntry] = {}

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    async def get(self, key: Hashable, compute: Callable[[], Any], initial_timeout_s: float | None = None) -> Any:
        """Return the latest result of `compute` for `key`, or raise its error. An expired result is recomputed.

        Returns None if there is no result yet after `initial_timeout_s`.
        """
        entry = self._entries[key] = self._entries.pop(key, _CacheEntry())
        if len(self._entries) > _MAX_CACHE_ENTRIES:
            del self._entries[next(iter(self._entries))]
        version = self._get_version()
        is_expired = time.monotonic() >= entry.expires_s + (_UNCHANGED_EXTRA_TTL_S if version == entry.version else 0)
        if entry.submitted and entry.submitted.done():
            entry.completed = entry.submitted
        if is_new := entry.submitted is None or (entry.submitted.done() and is_expired):
            entry.version, entry.submitted = version, self._executor.submit(_compute_entry, entry, compute)
        if entry.submitted and (is_new or (entry.completed is None and initial_timeout_s is None)):
            future = asyncio.wrap_future(entry.submitted)
            future.add_done_callback(lambda _: future.cancelled() or future.exception())  # retrieved; raised below
            await asyncio.wait([future], timeout=_REFRESH_TIMEOUT_S if entry.completed else initial_timeout_s)
        if entry.submitted and entry.submitted.done():
            entry.completed = entry.submitted
        return entry.completed and entry.completed.result()


def _compute_entry(entry: _CacheEntry, compute: Callable[[], Any]) -> Any:
    """Return `compute()`, and set the expiry of `entry` in proportion to the computation time."""
    started_s = time.monotonic()
    try:
        return compute()
    finally:
        entry.expires_s = time.monotonic() + min(_TTL_FACTOR * (time.monotonic() - started_s), _MAX_TTL_S)


class _RenderedDrift(NamedTuple):
    """A drift report, pre-rendered as HTML because each open page polls several times a second."""

    message: str
    alarms: tuple[tuple[str, str], ...] = ()  # station and HTML
    stations: tuple[str, ...] = ()
    charts: str = ""
    has_failed: bool = False


class _DriftRenderer:
    """Cached drift reports, which are computed in the background."""

    def __init__(self, journal: Journal, stations: StationTable) -> None:
        self._journal, self._stations = journal, stations
        self._cache = AsyncResultCache(lambda: journal.write_count)
        self._next_yield_s, self._is_closing = 0.0, False

    def close(self) -> None:
        self._is_closing = True
        self._cache.close()

    async def get_latest(self, station: str | None, timeout_s: float) -> _RenderedDrift:
        """Return the drift report of `station` (None for all), or a placeholder if none exists after `timeout_s`."""
        try:
            drift = await self._cache.get(station, lambda: self._render_drift(station), timeout_s)
            return drift or _RenderedDrift("The journal is being read.")
        except Exception as error:  # the shift page must still show its verdicts
            cause = error if isinstance(error, MskacnnError) else f"This is a bug in mskacnn: {error!r}"
            return _RenderedDrift(f"Drift is not watched. {cause}", has_failed=True)

    def _yield_to_scoring(self) -> None:
        """Sleep once per `_WORK_SLICE_S` while any station is active, which releases the GIL."""
        if time.perf_counter() < self._next_yield_s or self._is_closing:
            return
        latest = (station.latest for station in self._stations.get_statuses().values())
        if any(status.state == TESTING or status.age_s < _LINE_ACTIVE_S for status in latest):
            time.sleep(_YIELD_SLEEP_S)
        self._next_yield_s = time.perf_counter() + _WORK_SLICE_S

    def _render_drift(self, station: str | None) -> _RenderedDrift:
        # A snapshot of a temporary journal holds its lock, which would block every verdict.
        with self._journal.open_snapshot() if self._journal.directory else nullcontext(self._journal) as journal:
            report = find_drift(journal, Selection(station=station), self._yield_to_scoring)
        stations = tuple(dict.fromkeys(chart.station for chart in report.charts))
        return _RenderedDrift(
            " ".join(format_warnings(report)),
            tuple((alarm.lead.station, render_alarms([alarm], with_links=True)) for alarm in report.alarms),
            stations,
            render_charts(report, self._yield_to_scoring) if len(stations) == 1 else "",
        )


class Dashboard:
    """The HTML routes, which are listed in `table`."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._templates = get_template_environment(Path(__file__).with_name("templates"))
        # One thread each, so that plots block no list, and no number of open pages starves a station.
        self._state_executor, self._list_executor, self._plot_executor = (ThreadPoolExecutor(1) for _ in range(3))
        self._totals_cache, self._search_cache = (
            AsyncResultCache(lambda: (handler.journal.write_count, self._get_open_ids())) for _ in range(2)
        )
        self._get_evidence = lru_cache(_MAX_CACHED_PLOTS)(self._collect_evidence)
        self._drift = _DriftRenderer(handler.journal, handler.stations)
        self._drift_style = render_style()
        self.table = [
            web.get("/", self._get_shift_page),
            web.get("/operator", self._get_operator_page),
            web.get("/drift", self._get_drift_page),
            web.get("/part", self._get_part_page),
            web.get("/part/plots", self._get_plots),
        ]

    def close(self) -> None:
        for cache in (self._drift, self._totals_cache, self._search_cache):
            cache.close()
        for executor in (self._state_executor, self._list_executor, self._plot_executor):
            executor.shutdown(cancel_futures=True)

    async def _get_operator_page(self, request: web.Request) -> web.Response:
        """Render a station's state, and its latest verdict as the part's record now has it."""
        stations = self._handler.stations.get_statuses()
        name = request.query.get("station") or (next(iter(stations)) if len(stations) == 1 else "")
        plans = self._handler.registry.plans
        model = stations[name].latest.model if name in stations else ""
        plan = next((plan for plan in plans if len(plans) == 1 or plan.name == model), None)
        state = await run_in_executor(self._state_executor, self._handler.read_station_state, name, plan)
        stations = await run_in_executor(self._state_executor, self._read_stations, name)
        return self._render_page(
            "operator.html", name=name, station=stations.get(name), station_state=state, stations=stations
        )

    def _read_stations(self, only_name: str = "") -> dict[str, StationStatus]:
        """Return the stations' statuses. A verdict on display gives way to a record that has become worse since."""
        stations = self._handler.stations.get_statuses()
        with suppress(JournalError), self._handler.journal.open_snapshot() as journal:  # the station's state reports it
            for name, station in stations.items():
                status = station.latest
                is_open_verdict = _get_display_state(status) in ("pass", "retest") and status.purpose == PRODUCTION
                if not is_open_verdict or only_name not in ("", name):
                    continue
                record = read_record_state(journal, status.serial)
                is_withdrawn = status.state == "pass" and record.is_tested and record.verdict != Verdict.PASS
                if is_withdrawn or record.is_final:
                    status = status._replace(state=record.verdict.word, reason=record.reason, fault=record.fault)
                    stations[name] = station._replace(latest=status)
        return stations

    async def _get_drift_page(self, request: web.Request) -> web.Response:
        station = request.query.get("station") or None
        drift = await self._drift.get_latest(station, _DRIFT_PAGE_TIMEOUT_S)
        return self._render_page("drift.html", station=station, drift=drift)

    async def _get_shift_page(self, request: web.Request) -> web.Response:
        query = request.query
        hours = next((period for period in _PERIOD_LABELS_BY_HOURS if str(period) == query.get("hours")), _SHIFT_HOURS)
        words = " ".join(query.get("words", "").split()[:_MAX_SEARCH_WORDS])
        selection = Selection(station=query.get("station") or None, words=words)
        await self._wait_for_scoring()
        totals = await self._totals_cache.get((selection.station, hours), lambda: self._read_totals(selection, hours))
        if selection == Selection():
            attempts = await run_in_executor(self._list_executor, self._read_latest_attempts, selection)
        else:
            attempts = await self._search_cache.get(selection, lambda: self._read_latest_attempts(selection))
        drift = await self._drift.get_latest(None, _SHIFT_PAGE_TIMEOUT_S)
        alarms = [alarm for station, alarm in drift.alarms if selection.station in (None, station)]
        filters: dict[str, Any] = {"periods": _PERIOD_LABELS_BY_HOURS, "hours": hours, "selection": selection}
        filters["stations"] = await run_in_executor(self._state_executor, self._read_stations)
        return self._render_page("shift.html", totals=totals, attempts=attempts, drift=drift, alarms=alarms, **filters)

    def _read_totals(self, selection: Selection, hours: int) -> YieldSummary:
        """Read the yield of the last `hours` (0 for all), excluding open parts and ignoring the search words."""
        since = datetime.now(UTC) - timedelta(hours=hours) if hours else None
        with self._handler.journal.open_snapshot() as journal:
            selection = replace(selection, words="", since=since, excluded_ids=self._get_open_ids())
            return YieldSummary.from_journal(journal, selection)

    def _read_latest_attempts(self, selection: Selection) -> list[Attempt]:
        open_ids = self._get_open_ids()
        with self._handler.journal.open_snapshot() as journal:
            return self._find_attempts(journal, selection, open_ids)

    def _find_attempts(self, snapshot: Journal, selection: Selection, earlier_ids: tuple[str, ...]) -> list[Attempt]:
        """Return the latest attempts, with `testing` in place of the `error` that the journal holds for open parts.

        `earlier_ids` were open before `snapshot` was taken, and cover parts that have ended since.
        """
        attempts = find_attempts(snapshot, selection, _MAX_TABLE_ROWS)
        open_ids = {*earlier_ids, *self._get_open_ids()}
        for index, attempt in enumerate(attempts):
            if not attempt.ended_utc and attempt.part_id in open_ids:
                attempts[index] = attempt._replace(verdict=TESTING, part_verdict=TESTING, reason="")
        return attempts

    async def _get_part_page(self, request: web.Request) -> web.Response:
        await self._wait_for_scoring()
        part_id, serial = request.query.get("id"), request.query.get("serial")
        context = await run_in_executor(self._list_executor, self._read_part_context, part_id, serial)
        status = 200 if context["attempts"] else 404
        return self._render_page("part.html", status=status, needs_token=not is_local_request(request), **context)

    def _read_part_context(self, part_id: str | None, serial: str | None) -> dict[str, Any]:
        """Read the variables of `part.html` for the attempt `part_id`, or else for the latest attempt at `serial`."""
        open_ids = self._get_open_ids()
        with self._handler.journal.open_snapshot() as journal:
            record = journal.find_record(part_id) if part_id else None
            serial = record.serial if record else serial
            selection = Selection(exact_serial=serial) if serial else Selection(part_id=part_id or "")
            attempts = self._find_attempts(journal, selection, open_ids)
            record = record or (journal.find_record(attempts[-1].part_id) if attempts else None)
            confirmations = journal.read_confirmations([record.part_id]) if record else []
            record_state = read_record_state(journal, serial or "")
        return {
            "attempts": attempts,
            "record_state": record_state,
            "record": record,
            "is_testing": record and not record.ended_utc and record.part_id in {*open_ids, *self._get_open_ids()},
            "confirmations": confirmations,
            "truths": list_truths(record.read_details().plan.faults) if record else [],
        }

    async def _get_plots(self, request: web.Request) -> web.Response:
        try:
            points = await run_in_executor(self._plot_executor, self._get_evidence, request.query.get("id", ""))
        except MskacnnError as error:
            return web.json_response({"points": {}, "why_not": f"No plots. {error}"})
        return web.json_response({"points": points})

    def _collect_evidence(self, part_id: str) -> dict[str, dict[str, Any]]:
        """Rescore the stored samples of `part_id`, and return the plot data by point name."""
        from mskacnn.journal.rescoring import Rescorer  # npTDMS is needed only here

        with self._handler.journal.open_snapshot() as journal:
            record = journal.find_record(part_id)
            plans = (plan for plan in self._handler.registry.plans if record and plan.sha256 == record.model_sha256)
            return Rescorer(journal, next(plans, None)).collect_evidence(part_id)

    def _get_open_ids(self) -> tuple[str, ...]:
        return tuple(session.id for session in self._handler.sessions.open_sessions)

    async def _wait_for_scoring(self) -> None:
        """Wait briefly while verdicts are being computed, so that a page does not delay parts that end together."""
        deadline_s = time.monotonic() + _SCORING_WAIT_TIMEOUT_S
        while scoring_lock.is_busy and time.monotonic() < deadline_s:
            await asyncio.sleep(0.01)

    def _render_page(self, template: str, *, status: int = 200, **values: Any) -> web.Response:
        text = self._templates.get_template(template).render(
            get_display_state=_get_display_state,
            warning=self._handler.journal.warning,
            is_temporary=self._handler.journal.directory is None,
            drift_style=self._drift_style,
            **values,
        )
        return web.Response(text=text, status=status, content_type="text/html")


def _get_display_state(status: AttemptStatus | None) -> str:
    """Return the state of `status`, or "waiting" if there is none or its verdict has expired."""
    return status.state if status and (status.state == TESTING or status.age_s < VERDICT_DISPLAY_S) else "waiting"
