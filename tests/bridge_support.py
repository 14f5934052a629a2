"""Helpers for the bridge's tests and benchmarks."""

import json
import re
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlencode

import numpy as np

from mskacnn.bridge.client import Client
from mskacnn.bridge.server import ANY_FREE_PORT, Server
from mskacnn.errors import MskacnnError
from mskacnn.journal.database import Journal
from mskacnn.journal.queries import Selection, YieldSummary
from toy import RATE_HZ

HTTP_ENDPOINT = "http://127.0.0.1:0"
ONE_CHANNEL = (Client.channel("de", sample_rate_hz=RATE_HZ),)


@contextmanager
def expect_error(code, text=""):
    """Assert that the block raises an `MskacnnError` with `code` whose message contains `text`."""
    try:
        yield
    except MskacnnError as error:
        assert (error.code, text in str(error)) == (code, True), error
    else:
        raise AssertionError(f"error {code} was not raised")


def send_http_request(endpoint, target, body=None, headers=None):
    """Return the response's status and body, decoded if it is JSON. A request with a `body` is a POST."""
    with closing(HTTPConnection(endpoint.removeprefix("http://"), timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", target, body, headers or {})
        response = connection.getresponse()
        is_json = "json" in response.headers["Content-Type"]
        return response.status, (json.loads if is_json else bytes.decode)(response.read())


def post_part(endpoint, body, headers=None, **query):
    query_text = urlencode({"station": "L1", "serial": "SN1"} | query, doseq=True)
    return send_http_request(endpoint, f"/parts?{query_text}", body, headers)


def flatten_array(rows, dtype=">f4"):
    """Return `rows` as LabVIEW's Flatten To String encodes a 2-D array."""
    rows = np.atleast_2d(rows)
    return np.array(rows.shape, ">i4").tobytes() + rows.astype(dtype).tobytes()


def read_yield(journal_directory, selection=None):
    with closing(Journal(journal_directory, read_only=True)) as journal:
        return YieldSummary.from_journal(journal, selection or Selection())


def wait_until(condition):
    deadline_s = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline_s
        time.sleep(0.01)


@contextmanager
def spawn_server(model, *arguments, **options):
    """Run `mskacnn serve` on free loopback ports, and yield its process and its endpoints."""
    binds = [argument for endpoint in ANY_FREE_PORT for argument in ("--bind", endpoint)]
    command = [sys.executable, "-m", "mskacnn", "serve", "--model", str(model), *binds, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8", **options) as process:
        try:
            ready_line = next(line for line in process.stdout if "Ready on" in line)
            yield process, re.findall(r"\w+://\S+", ready_line)
        finally:
            process.kill()


def serve_until_killed(model, journal, pipe):
    """Send the endpoints through `pipe`, and serve. This is the target of a child process."""
    server = Server([model], ANY_FREE_PORT, journal=journal)
    pipe.send(server.endpoints)
    server.run()


def read_record(endpoint, serial):
    return send_http_request(endpoint, f"/parts?{urlencode({'serial': serial})}")[1]


def read_operator_view(endpoint, station="L1"):
    """Return the state that the Operator view shows, and the view's HTML."""
    html = send_http_request(endpoint, f"/operator?station={station}")[1].split("<main>")[1].split("</main>")[0]
    return re.search(r'class="sign (\w+)', html)[1], html


def confirm_serial(endpoint, serial, truth, **members):
    body = json.dumps({"serial": serial, "truth": truth, "by": "Anna"} | members)
    status, record = send_http_request(endpoint, "/confirmations", body)
    assert status == 200, record
    return record
