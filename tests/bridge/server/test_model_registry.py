import pytest

from bridge_support import HTTP_ENDPOINT, read_operator_view, send_http_request, wait_until
from mskacnn import Server, load_plan
from mskacnn.bridge.server import model_registry
from mskacnn.bridge.server.model_registry import ModelRegistry
from toy import write_toy_model

PLAN = """\
part_number = 1
[[point]]
channel = "DE"
model = "toy"
limits.rms.max = 0.25
limits.rms.min = 0.01
[[point]]
channel = "NDE"
model = "toy"
start_s = 0.5
limits.peak = { max = 2 }
[[master]]
serial = "GOLD"
verdict = "pass"
every_h = 8
values.DE.rms = { nominal = 0.069, tolerance = 0.01 }
values.NDE.rms = { nominal = 0.069, tolerance = 0.01 }
values.NDE.peak = { nominal = 0.3, tolerance = 0.1 }
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(model_registry, "_SETTLE_S", 0)
    write_toy_model(tmp_path / "toy")
    (tmp_path / "plan.toml").write_text(PLAN)
    return tmp_path / "plan.toml"


def test_a_plan_goes_live_only_when_it_is_complete(path):
    def save(text):
        path.write_text(text)
        registry.refresh()
        assert registry.get("").sha256 == served_sha256  # it has not settled yet
        registry.refresh()
        return registry.get("").sha256 != served_sha256, bool(registry.waiting_changes)

    registry, served_sha256 = ModelRegistry([path]), load_plan(path).sha256
    lines = PLAN.replace("0.25", "0.2").splitlines(keepends=True)
    assert {save("".join(lines[:count])) for count in range(len(lines))} == {(False, True)}
    for old, new in [
        ("{ max = 2 }", '"off"'),
        ("start_s", 'limits.kurtosis = "off"\nstart_s'),
        ("= 1\n", '= 1\nretest = "off"\n'),
    ]:
        assert save(PLAN.replace(old, new)) == (False, True)
        assert "removes" in registry.waiting_changes[0]
    last_line = "values.NDE.peak.nominal = 0.3\nvalues.NDE.peak.tolerance = 0.15\n"
    assert save("".join([*lines[:-1], last_line])[:-2]) == (False, True)
    assert save("".join(lines)) == (True, False)


def test_the_state_names_a_waiting_change_until_the_reload_and_an_unfit_model(path):
    def read_notices():
        return " ".join(send_http_request(url, "/state?station=L1")[1]["notices"])

    with Server([path], [HTTP_ENDPOINT]) as server:
        url = server.endpoints[0]
        path.write_text(PLAN.partition("[[master]]")[0])
        wait_until(lambda: "removes master GOLD" in read_notices())
        assert "A change is waiting" in read_operator_view(url)[1]
        assert send_http_request(url, "/reload", b"")[1]["plans"][0]["sha256"] == load_plan(path).sha256
        assert read_notices() == ""
        write_toy_model(path.parent / "toy", validation={"unfit": "it passed bad parts"})
        wait_until(lambda: "unfit: it passed bad parts" in read_notices())
        path.write_text("part_number =")
        assert "is not TOML" in send_http_request(url, "/reload", b"")[1]["reason"]
