"""A real server, driven by seeded sequences of operations and compared with an independent model of the rules."""

import random
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count

import pytest

from bridge_support import (
    HTTP_ENDPOINT,
    confirm_serial,
    flatten_array,
    post_part,
    read_operator_view,
    read_record,
    read_yield,
    send_http_request,
)
from mskacnn import Server
from toy import RATE_HZ, make_faulty_signal, make_good_signal

PLAN = """\
part_number = 1
[[point]]
channel = "de"
model = '{model}'
[[master]]
serial = "GOLD"
verdict = "pass"
every_h = 8
values.de.rms = {{ nominal = {nominal}, tolerance = 0.02 }}
"""
STEP_COUNT = 100


@dataclass
class ExpectedPart:
    measured: str = "error"
    is_first_pass: bool | None = None
    rejection_count: int = 0
    passes_needed: int = 0
    is_bad: bool = False
    is_tested_since_confirmation: bool = False

    @property
    def record(self):
        if self.rejection_count >= 3 or (self.is_bad and not self.is_tested_since_confirmation):
            return "fail"
        return "retest" if self.measured == "pass" and (self.passes_needed or self.is_bad) else self.measured

    def add_attempt(self, measured, rework):
        """Return the new record. In this test, a measured retest always has the cause `rig`."""
        if rework:
            self.rejection_count, self.passes_needed, self.is_bad = 0, 0, False
        if self.is_first_pass is None:
            self.is_first_pass = measured == "pass"
        self.rejection_count += measured == "fail" or (measured == "pass" and self.is_bad)
        self.passes_needed = {"fail": 2, "pass": max(self.passes_needed - 1, 0), "retest": self.passes_needed}[measured]
        self.measured, self.is_tested_since_confirmation = measured, True
        return self.record

    def add_confirmation(self, truth):
        self.is_bad, self.is_tested_since_confirmation = truth == "bad", False
        if truth == "good":
            self.rejection_count = self.passes_needed = 0


class Line:
    """The server with its stations, and what the model expects of them."""

    def __init__(self, directory, model, rng):
        self.plan, self.journal, self.model, self.rng = directory / "plan.toml", directory / "journal", model, rng
        self.stack, self.seeds, self.nominals = ExitStack(), count(), count()
        self.parts, self.checks, self.uploads, self.shown = {}, {"L1": "due", "L2": "due"}, [], {}
        self.write_plan()
        self.restart()

    def write_plan(self):
        self.plan.write_text(PLAN.format(model=self.model, nominal=0.069 + next(self.nominals) / 1e5))

    def post(self, body, **query):
        return post_part(self.url, body, sample_rate_hz=RATE_HZ, **query)[1]

    def restart(self):
        self.stack.close()
        self.url = self.stack.enter_context(Server([self.plan], [HTTP_ENDPOINT], journal=self.journal)).endpoints[0]
        self.shown = {}

    def reload(self):
        self.write_plan()
        assert send_http_request(self.url, "/reload", b"")[0] == 200
        self.checks = {station: "due" if check == "met" else check for station, check in self.checks.items()}
        self.uploads = [(body, query, None) for body, query, _ in self.uploads]  # they are no longer retries

    def run_master(self):
        station, is_weak = self.rng.choice(list(self.checks)), self.rng.random() < 0.15
        body = flatten_array(make_good_signal(2, next(self.seeds)) * (0.5 if is_weak else 1))
        verdict = self.post(body, station=station, serial="gold")["verdict"]
        assert verdict == ("retest" if is_weak else "pass")
        self.checks[station], self.shown[station] = "failed" if is_weak else "met", (None, verdict)

    def attempt(self):
        station, serial = self.rng.choice(list(self.checks)), self.rng.choice("abcd")
        measured, rework = self.rng.choices(["pass", "fail", "retest"], [6, 3, 1])[0], self.rng.random() < 0.1
        make_signal = make_faulty_signal if measured == "fail" else make_good_signal
        body = flatten_array(make_signal(1 if measured == "retest" else 2, next(self.seeds)))
        query = {"station": station, "serial": self.rng.choice([serial, serial.upper()]), "rework": str(rework).lower()}
        if self.checks[station] == "failed" or (self.checks[station], measured) == ("due", "pass"):
            measured = "retest"
        answer = self.post(body, **query)
        record = self.parts.setdefault(serial, ExpectedPart()).add_attempt(measured, rework)
        # A station whose check failed can fail no part, not even one whose record is final.
        assert answer["verdict"] == ("retest" if self.checks[station] == "failed" else record)
        self.uploads.append((body, query, answer))
        self.shown[station] = serial, answer["verdict"]

    def retry(self):
        if uploads := [upload for upload in self.uploads if upload[2]]:
            body, query, first_answer = self.rng.choice(uploads)
            part, answer = self.parts[serial := query["serial"].lower()], self.post(body, **query)
            if first_answer["verdict"] == "pass" != part.record:
                assert answer["verdict"] == ("fail" if part.rejection_count >= 3 else "retest")
            else:
                assert answer == first_answer
            self.shown[query["station"]] = serial, answer["verdict"]

    def resend_old_pass(self):
        """Post a file that did not fail again, as a new attempt. It must change no record."""
        uploads = [(body, query) for body, query, answer in self.uploads if answer and answer["verdict"] == "pass"]
        if uploads := [(body, query) for body, query in uploads if not self.parts[query["serial"].lower()].is_bad]:
            body, query = self.rng.choice(uploads)
            part, station = self.parts[serial := query["serial"].lower()], query["station"]
            verdict = self.post(body, **query, request_id=next(self.seeds))["verdict"]
            assert (verdict == "pass") == (part.record == "pass" and self.checks[station] == "met")
            self.shown[station] = serial, verdict

    def confirm(self):
        if self.parts:
            serial, truth = self.rng.choice(list(self.parts)), self.rng.choice(["good", "bad"])
            confirm_serial(self.url, serial, truth)
            self.parts[serial].add_confirmation(truth)

    def check_views(self):
        assert {serial: read_record(self.url, serial)["verdict"] for serial in self.parts} == {
            serial: part.record for serial, part in self.parts.items()
        }
        for station, check in self.checks.items():
            serial, expected = self.shown.get(station, (None, "waiting"))
            if (part := self.parts.get(serial)) and (expected == "pass" or part.rejection_count >= 3):
                expected = part.record
            state, html = read_operator_view(self.url, station)
            assert (state, "No part can pass" in html) == (expected, check != "met")
        parts = self.parts.values()
        expected_yield = len(parts), sum(p.is_first_pass for p in parts), sum(p.record == "pass" for p in parts)
        assert read_yield(self.journal)[1:4] == expected_yield


@pytest.mark.parametrize("seed", range(3))
def test_the_reply_the_record_the_operator_view_and_the_yield_follow_the_model(
    tmp_path, toy_directory, seed, monkeypatch
):
    monkeypatch.setattr("mskacnn.bridge.server.dashboard.VERDICT_DISPLAY_S", 3600)
    line = Line(tmp_path, toy_directory, rng := random.Random(seed))
    weight_by_step = {line.attempt: 40, line.run_master: 12, line.retry: 8, line.confirm: 8}
    weight_by_step |= {line.resend_old_pass: 6, line.reload: 2, line.restart: 2}
    with line.stack:
        for step in rng.choices(list(weight_by_step), list(weight_by_step.values()), k=STEP_COUNT):
            step()
            line.check_views()
