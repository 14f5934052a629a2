"""The dashboard, in a real browser."""

import re
import shutil
from contextlib import closing

import psutil
import pytest

from bridge_support import HTTP_ENDPOINT, ONE_CHANNEL, expect_error, flatten_array, post_part, spawn_server
from mskacnn import Client, Server
from mskacnn.bridge.server import ANY_FREE_PORT, dashboard
from support import run_cli, skip_outside_ci
from toy import RATE_HZ, make_faulty_signal, make_good_signal, write_part

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect

MARKUP = '<img src=x onerror="window.ran=1"></script>&amp;\'"'
ONE_SECOND_MS = 1000


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (executable := shutil.which("chromium") or shutil.which("google-chrome")):
        skip_outside_ci("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def page(browser):
    """A page that fails the test on any script error, or on a request to another host."""
    page, errors = browser.new_page(viewport={"width": 1366, "height": 768}), []
    page.on("pageerror", errors.append)
    page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or errors.append(request.url))
    yield page
    page.close()
    assert not errors


@pytest.fixture
def live_server(toy_directory, tmp_path):
    with (
        Server([toy_directory], [ANY_FREE_PORT[1], HTTP_ENDPOINT], journal=tmp_path) as server,
        Client(server.endpoints[0], station="L1") as client,
    ):
        yield client, server.endpoints[1]


def test_a_streamed_part_appears_within_a_second_and_opens_with_its_values_and_plots(page, live_server):
    client, url = live_server
    page.goto(url)
    part = client.start("SN-1", ONE_CHANNEL, lot="L7")
    part.push(make_faulty_signal(3))
    expect(page.locator("#latest")).to_contain_text("testing")
    expect(page.locator("#totals .error b")).to_have_text("0")
    part.end()
    page.locator("#latest .fail").wait_for(timeout=ONE_SECOND_MS)
    client.score("SN-1", ONE_CHANNEL, make_good_signal(2, 3), rework=True)
    client.score("SN-2", ONE_CHANNEL, make_good_signal(2, 1))
    client.score("M", ONE_CHANNEL, make_faulty_signal(2, 2), purpose="master")
    expect(page.locator("#totals")).to_contain_text(
        re.compile(r"2parts\s+50.0%first.*100.0%final.*master checks: 1", re.S)
    )
    expect(page.locator(".bar")).to_have_text("outer_race1")

    page.get_by_label("Search").fill("l7 OUTER")
    expect(page.locator("#latest a")).to_have_text(["SN-1"])
    page.locator("#latest a").click()
    expect(page.locator("#attempts .mark")).to_contain_text(["pass", "fail"])
    expect(page.locator("#attempt")).to_contain_text("outer_race")
    expect(page.locator(".values")).to_contain_text("kurtosis")
    expect(page.locator(".plots strong")).to_contain_text(["Waveform", "Probabilities", "Envelope spectrum"])


def test_the_report_draws_the_same_plots_from_a_file(browser, toy_directory, tmp_path):
    path = write_part(tmp_path / "part.tdms", {"DE": make_faulty_signal(3)})
    run_cli("score", path, "--model", toy_directory, "-o", tmp_path / "report.html")
    with closing(browser.new_page()) as page:
        page.goto((tmp_path / "report.html").as_uri())
        expect(page.locator(".plots strong")).to_contain_text(["Waveform", "Probabilities", "Envelope spectrum"])
        expect(page.locator(".values")).to_contain_text("kurtosis")


def test_a_part_is_confirmed_on_its_page(page, live_server):
    client, url = live_server
    client.score("SN-1", ONE_CHANNEL, make_good_signal(1))
    page.goto(f"{url}/part?serial=SN-1")
    page.get_by_label("The part really was").select_option("good")
    page.get_by_label("Your name").fill(MARKUP)
    page.get_by_role("button", name="Confirm").click()
    expect(page.locator(".confirmation")).to_contain_text(f"Confirmed as good by {MARKUP} at")
    expect(page.locator("#attempts td").nth(2)).to_contain_text(re.compile(r"retest\s+was good"))


def test_markup_is_escaped_in_every_view(page, live_server):
    _, url = live_server
    query = dict.fromkeys(("station", "serial", "lot", "operator", "channel"), MARKUP)
    post_part(url, flatten_array(make_faulty_signal(2)), sample_rate_hz=RATE_HZ, **query)
    page.goto(url)
    page.get_by_label("Search").fill(MARKUP)
    page.reload()
    expect(page.get_by_label("Search")).to_have_value(MARKUP)
    for link in ("#stations a", ".serial a"):
        expect(page.locator(link)).to_contain_text(MARKUP)
        assert (page.locator("img").count(), page.evaluate("window.ran")) == (0, None)
        page.locator(link).click()
    expect(page.locator("h1")).to_have_text(f"Part {MARKUP}")
    expect(page.locator(".plots svg")).to_have_count(3)
    assert (page.locator("img").count(), page.evaluate("window.ran")) == (0, None)


def test_a_pass_is_cleared_by_any_later_event(page, live_server, monkeypatch):
    client, url = live_server
    page.goto(f"{url}/operator?station=L1")
    sign, seeds = page.locator(".sign"), iter(range(99))
    expect(sign).to_contain_text("waiting")

    def assert_pass_is_cleared(event, expected_text):
        client.score(f"SN{(seed := next(seeds))}", ONE_CHANNEL, make_good_signal(2, seed))
        expect(sign).to_contain_text(re.compile(rf"pass\s+Accept the part.\s+SN{seed}"))
        event()
        expect(sign).to_contain_text(expected_text)
        assert "pass" not in sign.inner_text().lower()

    def send_refused_start():
        with expect_error(5104):
            client.start("next", ONE_CHANNEL, model="none")

    assert_pass_is_cleared(lambda: client.start("next", ONE_CHANNEL), "Wait for the verdict")
    assert_pass_is_cleared(send_refused_start, "no model named")
    assert_pass_is_cleared(lambda: post_part(url, b"no TDMS"), "neither a TDMS file")
    assert_pass_is_cleared(lambda: post_part(url, b"", serial=""), "no `serial`")
    assert_pass_is_cleared(lambda: client.score("bad", ONE_CHANNEL, make_faulty_signal(2)), "Reject the part")
    assert_pass_is_cleared(lambda: monkeypatch.setattr(dashboard, "VERDICT_DISPLAY_S", 0), "Test the next part")


def test_a_master_part_shows_do_not_ship(page, live_server):
    client, url = live_server
    client.score("M1", ONE_CHANNEL, make_good_signal(2), purpose="master")
    page.goto(f"{url}/operator")
    expect(page.locator(".sign")).to_contain_text(re.compile(r"master check.*pass.*Do not ship", re.S))


@pytest.mark.parametrize("process_method", ["kill", "suspend"])
def test_the_page_goes_stale_when_the_server_dies_or_hangs(page, toy_directory, process_method):
    with spawn_server(toy_directory, "--bind", HTTP_ENDPOINT) as (process, (_, _, url)):
        post_part(url, flatten_array(make_good_signal(2)), sample_rate_hz=RATE_HZ)
        page.goto(f"{url}/operator?station=L1")
        page.wait_for_timeout(4000)  # longer than the content stays visible without a response
        expect(page.get_by_text("Accept the part")).to_be_visible()
        getattr(psutil.Process(process.pid), process_method)()
        expect(page.get_by_text("No connection")).to_be_visible()
        assert "pass" not in page.inner_text("body").lower()
    with spawn_server(toy_directory, "--bind", url):
        expect(page.locator(".sign")).to_contain_text("waiting")
        expect(page.get_by_text("No connection")).to_be_hidden()


def test_a_pass_is_hidden_even_if_the_script_stops(page, live_server):
    client, url = live_server
    client.score("SN1", ONE_CHANNEL, make_good_signal(2))
    page.goto(f"{url}/operator")
    expect(page.get_by_text("Accept the part")).to_be_visible()
    page.evaluate("""
        refreshPage = async () => {};
        updateStaleOverlay = () => {};
        for (let id = 0; id < 999; id++) clearTimeout(id)
    """)
    expect(page.get_by_text("Accept the part")).to_be_hidden()


def test_no_view_is_wider_than_a_phone(page, live_server):
    client, url = live_server
    client.score("SN-" + "1234567890" * 5, ONE_CHANNEL, make_good_signal(1))
    page.set_viewport_size({"width": 360, "height": 740})
    for target in ("/", "/operator", f"/part?serial=SN-{'1234567890' * 5}"):
        page.goto(url + target)
        expect(page.locator("main")).to_contain_text("retest")
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
