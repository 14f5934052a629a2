"""Drift: the method on simulated parts, its rules on synthetic journals, the command, and the live page."""

import csv
import json
import re
import runpy
import shutil
import sqlite3
from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from bridge_support import HTTP_ENDPOINT, flatten_array, post_part, send_http_request, wait_until
from mskacnn import Server, Verdict
from mskacnn.decision.values import Value
from mskacnn.frozen.references import Limit
from mskacnn.journal.database import DATABASE_NAME, Journal
from mskacnn.journal.queries import Selection
from mskacnn.journal.records import AttemptDetails, encode_json, format_utc
from mskacnn.quality.drift import accept_level, find_drift
from mskacnn.quality.drift.report import (
    COLUMNS,
    build_chart_row,
    describe_alarm,
    format_warnings,
    render_charts,
    write_drift_page,
)
from mskacnn.scoring import PartSetup, PlanMetadata, PointResult
from support import REPOSITORY, run_cli, skip_outside_ci
from toy import RATE_HZ, build_toy_model, make_good_signal

benchmark = SimpleNamespace(**runpy.run_path(str(REPOSITORY / "benchmarks" / "drift.py")))

MARKUP = '<img src=x onerror="window.ran=1"></script>&amp;\'"'
DETAILS = encode_json(AttemptDetails(format_version=2, setup=PartSetup(()), plan=PlanMetadata(name="m", sha256="a")))
ALARM_STATUS = 3


def get_start_time(number):
    return benchmark.START + timedelta(minutes=number)


class FakeProductionLine:
    """A journal writer for attempts whose level scatters by 3 dB either way around 0.1 g, as the simulator's does."""

    def __init__(self, directory):
        self.directory, self.attempt_count, self.rng = directory, 0, np.random.default_rng(0)
        self.journal = Journal(directory)

    def add_parts(self, parts, gain_db=0.0, *, over_db=0.0, unit="g", limit=None, learned=False, point=(), **columns):
        columns = {"limits": '{"start_s":null}', "details": DETAILS} | columns
        records = []
        for level_db in (gain_db + self.rng.uniform(-3, 3, parts)).tolist():
            rms = 0.1 * 10 ** (level_db / 20) * (9.80665 if unit == "m/s^2" else 1)
            values = Value("rms", rms, unit, limit, learned), Value("tone_over_good_db", level_db + over_db, "dB")
            result = PointResult(name="DE", verdict=Verdict.PASS, reason="", rms=rms, values=values)
            verdict = Verdict.PASS if values[0].met else Verdict.RETEST if learned else Verdict.FAIL
            result = replace(result, **{"verdict": verdict} | dict(point))
            records.append(benchmark.build_record(self.attempt_count, [result], **columns))
            self.attempt_count += 1
        names = records[0].__struct_fields__
        with closing(sqlite3.connect(self.directory / DATABASE_NAME)) as database, database:
            database.executemany(
                f"INSERT INTO parts ({', '.join(names)}) VALUES ({', '.join('?' * len(names))})",
                ([getattr(record, name) for name in names] for record in records),
            )
        return self

    def build_report(self, **selection):
        return find_drift(self.journal, Selection(**selection))

    def find_alarms(self, **selection):
        return {chart.name: chart.direction for chart in self.build_report(**selection).charts if chart.since}


BOTH_FELL = {"rms": "down", "tone_over_good_db": "down"}


@pytest.fixture
def line(tmp_path):
    line = FakeProductionLine(tmp_path / "journal")
    yield line
    line.journal.close()


def test_simulated_parts_show_a_loss_of_3_db_quickly_with_few_false_alarms(tmp_path):
    parts = benchmark.score_simulated_parts(tmp_path, benchmark.RigSetting("6205", 1800, 0.5, 201), 300, 80)
    rng = np.random.default_rng(201)
    assert np.mean(benchmark.simulate_delays(parts, 200, 40, rng) <= 20) >= 0.95
    assert benchmark.simulate_journal_delay(parts, 200, rng)[0] <= 20
    assert 3 * benchmark.simulate_false_alarms(parts, 45, rng).mean() <= 1


@pytest.mark.parametrize(("before", "after"), [(35, 25), (70, 500), (400, 25), (1017, 3000)])
@pytest.mark.parametrize(("gain_db", "verb"), [(-6, "fell"), (6, "rose")])
def test_an_alarm_names_the_value_the_change_and_the_onset(line, before, after, gain_db, verb):
    assert not line.add_parts(before).find_alarms()
    (alarm,) = line.add_parts(after, gain_db).build_report().alarms
    first = int(alarm.since.serial.removeprefix("SN"))
    assert abs(first - before) <= 2 and alarm.lead.change_db == pytest.approx(gain_db, abs=1)
    message = describe_alarm(alarm)
    assert message.startswith(f"Station L1, model m, point DE: rms {verb} by ")
    assert message.endswith(
        f"{format_utc(get_start_time(first))} (serial SN{first}). These {verb} with it: tone_over_good_db."
    )


def test_an_alarm_closes_when_the_level_is_back(line):
    assert line.add_parts(200).add_parts(300, -4).find_alarms() == BOTH_FELL
    assert not line.add_parts(30).find_alarms()


def test_a_slow_drift_is_not_absorbed(line):
    for step in range(40):
        line.add_parts(100, -0.1 * step)
    assert line.find_alarms() == BOTH_FELL


@pytest.mark.parametrize(
    ("parts", "options"),
    [
        (1, {}),
        (400, {"serial": "again"}),
        (400, {"point": {"verdict": Verdict.FAIL, "fault": "ball"}}),
        (400, {"point": {"verdict": Verdict.FAIL}}),
        (400, {"point": {"verdict": Verdict.RETEST, "doubt": "The speed is wrong."}}),
        (400, {"point": {"verdict": Verdict.RETEST}, "doubt": "The buffer overflowed."}),
        (400, {"purpose": "replay"}),
        (400, {"purpose": "master"}),
        (400, {"station": "L2"}),
        (400, {"model": "other"}),
    ],
)
def test_excluded_attempts_neither_raise_nor_hide_an_alarm(line, parts, options):
    assert not line.add_parts(200).add_parts(parts, 40, **options).find_alarms()
    assert line.add_parts(25, -5).add_parts(parts, 40, **options).find_alarms() == BOTH_FELL


def test_the_baseline_stays_at_the_start_where_few_parts_count(line):
    for _ in range(60):
        line.add_parts(2).add_parts(5, point={"verdict": Verdict.FAIL})
    chart = line.add_parts(500).build_report().charts[0]
    assert chart.cusum.baseline_parts == 100 and chart.positions[99] < 420


def test_testing_the_rejects_again_raises_no_alarm(line):
    line.add_parts(200)
    for point in ({"verdict": Verdict.FAIL, "fault": "ball"}, {"verdict": Verdict.RETEST}):
        for number in range(15):
            line.add_parts(1, 12, serial=f"reject{number}", point=point)
    assert not line.find_alarms()


@pytest.mark.parametrize("gain_db", [-30, -np.inf])
def test_a_sensor_that_turns_every_part_into_retest_raises_an_alarm(line, gain_db):
    flat = {"values": (Value("rms", 0.0, "g"),)} if np.isinf(gain_db) else {}
    report = line.add_parts(200).add_parts(8, gain_db, point={"verdict": Verdict.RETEST, **flat}).build_report()
    assert (report.alarms[0].lead.name, report.alarms[0].since.serial) == ("rms", "SN200")
    assert "nan" not in render_charts(report) and "rms fell" in describe_alarm(report.alarms[0])


def test_parts_without_a_serial_count_and_so_does_each_check_of_a_master(line):
    line.add_parts(100, serial="").add_parts(20, -5, serial="")
    line.add_parts(100, serial="M", purpose="master").add_parts(20, 5, serial="M", purpose="master")
    assert (line.find_alarms()["rms"], line.find_alarms(purpose="master")["rms"]) == ("down", "up")


def test_replays_count_where_there_is_no_production(line):
    report = line.add_parts(100, purpose="replay").add_parts(20, -5, purpose="replay").build_report()
    assert report.alarms and "These are replays, not production." in format_warnings(report)


def test_a_long_pause_changes_nothing(line):
    line.add_parts(200).attempt_count += 100_000
    assert not line.add_parts(50).find_alarms()
    line.attempt_count += 100_000
    assert line.add_parts(20, -4).find_alarms() == BOTH_FELL


@pytest.mark.parametrize("unit", ["g", "m/s^2"])
def test_a_new_model_restarts_only_the_values_that_depend_on_it(line, unit):
    new = {"model_sha256": "b", "over_db": 9, "unit": unit}
    assert not line.add_parts(333).add_parts(20, **new).find_alarms()
    assert line.add_parts(20, -5, **new | {"model_sha256": "c"}).find_alarms() == {"rms": "down"}
    assert not line.add_parts(1000, **new | {"model_sha256": "d"}).find_alarms()
    assert line.add_parts(1000, -5, **new | {"model_sha256": "d"}).find_alarms() == BOTH_FELL


def build_limits_json(part_number="A", **point):
    return json.dumps({"part_number": part_number, "points": {"de": {"rpm_range": [1800, 1800]} | point}})


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"limits": build_limits_json(start_s=-1.0, rpm_range=[1790, 1810])}, {"rms": "up"}),
        ({"limits": build_limits_json(start_s=0.5)}, {}),
        ({"limits": build_limits_json(rpm_range=[3000, 3000])}, {}),
        ({"limits": build_limits_json("B")}, {}),
        ({"limits": build_limits_json(), "unit": "V"}, {}),
        ({"limits": "{}"}, {}),
    ],
)
def test_a_plan_with_other_settings_restarts_the_charts(line, change, expected):
    assert (
        line.add_parts(200, limits=build_limits_json()).add_parts(60, 10, model_sha256="b", **change).find_alarms()
        == expected
    )


def test_a_tiny_change_in_a_very_steady_value_is_no_alarm(line):
    for parts, rms in ((200, 0.1), (200, 0.102)):
        line.add_parts(parts, point={"values": (Value("rms", rms, "g", Limit(max=1)),)})
    (chart,) = line.build_report().charts
    assert (chart.state, chart.capability) == ("steady", None)


@pytest.mark.parametrize(
    ("limit", "learned", "bounds"),
    [
        (Limit(0.02, 0.13), False, (0.02, 0.13)),
        (Limit(max=0.2), False, (-np.inf, 0.2)),
        (Limit(min=0.05), False, (0.05, np.inf)),
        (Limit(0.01, 0.15), True, (0.01, np.inf)),
        (Limit(max=0.15), True, None),
    ],
)
def test_capability_is_against_set_limits_and_includes_the_parts_past_them(line, limit, learned, bounds):
    row = build_chart_row(line.add_parts(120, limit=limit, learned=learned).build_report().charts[0], "production")
    assert row["has_capability"] == bool(bounds)
    if bounds:
        rms = np.array([record.read_result().points[0].rms for record in line.journal.read_latest(120)])
        margin = min(rms.mean() - bounds[0], bounds[1] - rms.mean())
        expected = margin / (3 * np.abs(np.diff(rms)).mean() / 1.128), margin / (3 * rms.std(ddof=1)), 120
        assert (row["cpk"], row["ppk"], row["capability_parts"]) == pytest.approx(expected, abs=0.001)


def test_few_rows_of_a_long_journal_are_read(line):
    assert len(line.add_parts(5000).build_report().charts[0].positions) < 400


def test_an_accepted_level_lasts_for_its_station_and_can_be_reverted(line):
    for station in ("L1", "L2"):
        line.add_parts(200, station=station).add_parts(200, -5, station=station)
    assert not line.find_alarms(station="L1", since=get_start_time(200))
    assert "--station" in run_cli("drift", line.directory, "--accept", status=2).stderr
    accept_level(line.directory, Selection(station="L1", since=get_start_time(200)))
    assert [alarm.lead.station for alarm in line.build_report().alarms] == ["L2"]
    assert line.find_alarms(station="L1", since=get_start_time(0)) == BOTH_FELL
    assert line.add_parts(30).find_alarms(station="L1")["rms"] == "up"
    accept_level(line.directory, Selection(station="L1", since=get_start_time(0)))
    assert not line.find_alarms(station="L1")


def test_the_command_in_every_format(line, tmp_path):
    assert "No part counts yet" in run_cli("drift", line.directory).stdout
    line.add_parts(200, limit=Limit(max=0.2)).add_parts(40, -5, limit=Limit(max=0.2))
    assert "rms fell by" in run_cli("drift", line.directory, "-o", tmp_path / "page.html", status=ALARM_STATUS).stdout
    assert (tmp_path / "page.html").read_text("utf-8").count("<svg") == 2
    process = run_cli("drift", line.directory, "--format", "json", "-o", tmp_path / "page.html", status=ALARM_STATUS)
    rows = json.loads(process.stdout, parse_constant=pytest.fail)
    assert all(tuple(row) == COLUMNS and None not in row.values() for row in rows)
    assert [(row["alarm"], row["has_capability"]) for row in rows] == [(True, True), (True, False)]
    lines = run_cli("drift", line.directory, "--format", "csv", "--station", "none").stdout.splitlines()
    assert list(csv.reader(lines)) == [list(COLUMNS)]
    assert (
        "Accepted: station L1" in run_cli("drift", line.directory, "--accept", "--since", rows[0]["since_utc"]).stderr
    )
    assert "No alarm is open" in run_cli("drift", line.directory).stdout


def test_bad_input_is_explained(line, tmp_path):
    directory, foreign_page = line.add_parts(5).directory, tmp_path / "own.html"
    foreign_page.write_text("<html>mine")
    for arguments, status, message in (
        ([tmp_path], 1, "holds no journal.sqlite"),
        ([directory, "-o", foreign_page], 1, "is not overwritten"),
        ([directory, "-o", tmp_path / "rows.csv"], 2, "must end in .html"),
        ([directory, "--accept", "--lot", "7"], 2, "takes only"),
        ([directory, "--accept", "--station", "L9"], 2, "nothing was accepted"),
        ([directory, "--accept", "--since", "2999-01-01"], 2, "in the future"),
    ):
        assert message in run_cli("drift", *arguments, status=status).stderr
    assert foreign_page.read_text() == "<html>mine"
    line.journal.query("UPDATE parts SET channels = '[{' WHERE number = 3", {})
    assert "the attempt id2 is damaged" in run_cli("drift", directory, status=1).stderr
    (directory / "accepted-levels.json").write_text("{")
    assert "accepted-levels.json: cannot be read" in run_cli("drift", directory, status=1).stderr


def test_a_journal_of_the_first_release_has_charts_of_rms(tmp_path):
    shutil.copyfile(REPOSITORY / "tests/released/0.1.0/journal" / DATABASE_NAME, tmp_path / DATABASE_NAME)
    rows = json.loads(run_cli("drift", tmp_path, "--format", "json").stdout)
    assert {(row["name"], row["state"]) for row in rows} == {("rms", "learning")}
    assert rows[0]["baseline"] == pytest.approx(0.068, rel=0.05)


def test_the_level_that_the_first_release_stored_is_monitored_and_is_not_mixed_with_values(line):
    assert line.add_parts(200, point={"values": ()}).add_parts(20, -5, point={"values": ()}).find_alarms() == {
        "rms": "down"
    }
    assert not line.add_parts(60, 9).find_alarms()


def test_a_server_without_a_journal_has_charts_too():
    with Server([build_toy_model()], [HTTP_ENDPOINT]) as server:
        post_part(url := server.endpoints[0], flatten_array(make_good_signal(2)), sample_rate_hz=RATE_HZ)
        wait_until(lambda: "Control chart of kurtosis" in send_http_request(url, "/drift")[1])
        assert "has no journal" in send_http_request(url, "/drift")[1]


def test_the_shift_view_warns_when_drift_is_not_monitored(line):
    (line.directory / "accepted-levels.json").write_text("{")
    with Server([build_toy_model()], [HTTP_ENDPOINT], journal=line.directory) as server:
        wait_until(lambda: "Drift is not watched" in send_http_request(server.endpoints[0], "/")[1])
        assert "accepted-levels.json: cannot be read" in send_http_request(server.endpoints[0], "/drift")[1]


@pytest.mark.browser
def test_the_live_page_shows_an_alarm_until_it_is_accepted(line, tmp_path):
    api = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        skip_outside_ci("needs Chromium on the PATH")
    columns = {"station": MARKUP, "model": MARKUP, "point": {"name": MARKUP}}
    line.add_parts(40).add_parts(200, **columns)
    with (
        api.sync_playwright() as playwright,
        Server([build_toy_model()], [HTTP_ENDPOINT], journal=line.directory) as server,
    ):
        page = playwright.chromium.launch(executable_path=program).new_page(viewport={"width": 360, "height": 740})
        url, errors = server.endpoints[0], []
        page.on("pageerror", errors.append)
        page.on("request", lambda request: request.url.startswith((url, "file:")) or errors.append(request.url))

        def check_alarm(charts):
            api.expect(page.locator(".drift-alarm")).to_contain_text(re.compile(f"{re.escape(MARKUP)}.*rms fell", re.S))
            api.expect(page.locator(".alarm svg")).to_have_count(charts)
            assert (page.locator("img").count(), page.evaluate("window.ran")) == (0, None)
            assert page.evaluate("document.documentElement.scrollWidth") <= 360

        page.goto(url)
        line.add_parts(1, -9, serial=MARKUP, **columns).add_parts(30, -9, **columns)
        check_alarm(charts=0)
        write_drift_page(tmp_path / "page.html", line.build_report(), MARKUP)
        page.get_by_role("link", name="Drift", exact=True).click()
        check_alarm(charts=0)
        page.locator(".stations").get_by_text(MARKUP).click()
        check_alarm(charts=2)
        accept_level(line.directory, Selection(since=get_start_time(240), station=MARKUP))
        api.expect(page.locator("main")).to_contain_text("No alarm is open")
        page.goto((tmp_path / "page.html").as_uri())
        check_alarm(charts=2)
        assert not errors
