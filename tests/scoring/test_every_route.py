"""One plan gives one verdict, on every route by which a part is scored."""

import json

import numpy as np
import pytest

import mskacnn
from bridge_support import HTTP_ENDPOINT, expect_error, post_part, wait_until
from mskacnn import Client, Server, Verdict
from mskacnn.bridge.replay.run import replay_locally
from mskacnn.bridge.server import ANY_FREE_PORT
from mskacnn.journal.audit import read_attempts, rescore_attempts
from mskacnn.recordings import write_manifest
from support import run_cli
from toy import RATE_HZ, make_faulty_signal, make_good_signal, write_part, write_toy_model


def make_motor_channels(seed=0, **changes):
    channels = {
        "cw/DE": (make_good_signal(2, seed), {"rpm": 1790}),
        "cw/NDE": (make_good_signal(2, seed + 1) / 10, {"unit": "V", "rpm": 1790}),
        "cw/spare": make_faulty_signal(2, seed + 2),
        "ccw/DE": (np.r_[np.zeros(6000, "f4"), make_good_signal(3, seed + 3)], {"rpm": 900}),
    }
    return {name: content for name, content in (channels | changes).items() if content is not None}


CASES = {
    "good": ({}, "pass"),
    "faulty": ({"ccw/DE": make_faulty_signal(3)}, "fail"),
    "missing": ({"cw/NDE": None}, "error"),
    "no step": ({"ccw/DE": None}, "error"),
    "nothing": ({"cw/DE": None, "cw/NDE": None, "ccw/DE": None}, "error"),
    "empty": ({"cw/NDE": make_good_signal(0)}, "error"),
    "wrong speed": ({"ccw/DE": (make_good_signal(3, 9), {"rpm": 1790})}, "retest"),
    "missing and faulty": ({"cw/NDE": None, "cw/DE": make_faulty_signal(2)}, "fail"),
}


def test_score_replay_evaluate_and_the_journal_agree(plan, tmp_path):
    directory, journal = tmp_path / "parts", tmp_path / "journal"
    for name, (changes, _) in CASES.items():
        write_part(directory / f"{name}.tdms", make_motor_channels(**changes), properties={"serial": f"SN {name}"})
    expected = {f"SN {name}": verdict for name, (_, verdict) in CASES.items()}

    rows = json.loads(run_cli("score", directory, "--model", plan, "--format", "json", status=1).stdout)
    assert {row["serial"]: row["part_verdict"] for row in rows} == expected
    assert len(rows) == 3 * len(CASES)
    assert {(row["model_sha256"], row["part_number"]) for row in rows} == {(mskacnn.load_plan(plan).sha256, "M-4711")}
    for transport in ("plain", "http"):
        assert replay_locally([directory], plan / "plan.toml", transport=transport).rows == rows
    with Server([plan], ANY_FREE_PORT, journal=journal) as server:
        replayed = run_cli("replay", directory, "--connect", server.endpoints[0], "--format", "json", status=1)
    assert json.loads(replayed.stdout) == rows

    (plan / "plan.toml").rename(plan / "moved.toml")
    rescored = rescore_attempts(journal, read_attempts(journal))
    assert {row["serial"]: row["verdict"] for row in rescored} == expected
    assert {row["serial"]: row["new_verdict"] for row in rescored} == expected

    labels = {"good": "normal", "faulty": "outer_race", "missing": "normal"}
    write_manifest(tmp_path / "m.csv", [{"path": directory / f"{n}.tdms", "label": c} for n, c in labels.items()])
    process = run_cli("evaluate", tmp_path / "m.csv", "--model", plan / "moved.toml", "--format", "json", status=1)
    assert [row["verdict"] for row in json.loads(process.stdout)["recordings"]] == ["pass", "fail", "error"]


def test_every_route_takes_lot_operator_and_purpose_and_gives_the_fault_and_the_values(toy_directory, node, tmp_path):
    samples, attributes = make_faulty_signal(2), {"lot": "L 7", "operator": "Jürgen", "purpose": "master"}
    path = write_part(tmp_path / "part.tdms", {"channel 0": samples})
    (row,) = json.loads(run_cli("score", path, "--model", toy_directory, "--format", "json").stdout)
    with Server([toy_directory], [*ANY_FREE_PORT, HTTP_ENDPOINT], journal=tmp_path / "journal") as server:
        answers = [post_part(server.endpoints[2], path.read_bytes(), **attributes)[1]]
        for endpoint in server.endpoints[:2]:
            with Client(endpoint) as client:
                channels = [client.channel("channel 0", sample_rate_hz=RATE_HZ, unit="g")]
                answers.append(client.score("SN1", channels, samples, **attributes).answer)
    inputs = (1 / RATE_HZ, "g", 0.0, 0.0, False, "SN1", *attributes.values())
    answers.append(json.loads(node.score_json(str(toy_directory), samples, *inputs)[2]))
    part_id = node.start_part(str(toy_directory), 1, *inputs)[1]
    node.push(part_id, 0, samples, 1 / RATE_HZ)
    answers.append(json.loads(node.end_part_json(part_id, len(samples))[2]))
    assert row["values"]
    for answer in answers:
        assert answer.items() >= (attributes | {"serial": "SN1", "verdict": "fail", "fault": "outer_race"}).items()
        assert answer["points"][0].items() <= row.items()
    stored = json.loads(run_cli("audit", tmp_path / "journal", "--lot", "L 7", "--format", "json").stdout)
    assert [attributes.items() <= attempt.items() for attempt in stored] == [True] * 3


def test_no_option_takes_a_point_out_of_a_plan(plan, tmp_path):
    path = write_part(tmp_path / "part.tdms", make_motor_channels())
    for command in ("score", "replay"):
        assert "every one is required" in run_cli(command, path, "--model", plan, "--channel", "DE", status=2).stderr


def test_a_station_streams_its_steps_in_turn_and_must_name_every_point(plan):
    names = {"cw/DE": "g", "cw/NDE": "V", "cw/current": "A", "ccw/DE": "g"}
    channels = [Client.channel(name, sample_rate_hz=RATE_HZ, unit=unit) for name, unit in names.items()]
    with Server([plan], ANY_FREE_PORT) as server, Client(server.endpoints[1]) as client:
        for seed, (last, verdict) in enumerate(
            [(make_good_signal(3), "pass"), (make_faulty_signal(3), "fail"), (make_good_signal(0), "retest")]
        ):
            part = client.start(f"SN{seed}", channels)
            part.push([make_good_signal(2, seed + 10), make_good_signal(2, seed + 20) / 10, np.ones(24_000)])
            part.push(last, first_channel=3)
            reply = part.end()
            assert (reply.verdict_word, [c.name for c in reply.channels]) == (verdict, ["cw/DE", "cw/NDE", "ccw/DE"])
        with expect_error(5012, "ccw/DE: The plan motor requires this point"):
            client.start("SN4", channels[:3])


def test_the_node_takes_a_row_for_each_point(plan, node):
    model, dt = str(plan), 1 / RATE_HZ
    assert node.points(model)[1] == ["cw/DE", "cw/NDE", "ccw/DE"]
    assert (
        node.score(model, [make_good_signal(3), make_good_signal(3, 1), make_good_signal(3, 2)], dt, unit="g")[1]
        == Verdict.PASS
    )
    assert (
        node.score(model, [make_good_signal(3), make_good_signal(3, 1), make_faulty_signal(3, 2)], dt, unit="g")[1]
        == Verdict.FAIL
    )
    assert node.score(model, [make_good_signal(3), make_good_signal(3, 1)], dt, unit="g")[1] == Verdict.ERROR
    part_id = node.start_part(model, 3, dt, unit="g")[1]
    node.push(part_id, 0, [make_good_signal(2), make_good_signal(2, 1)], dt)
    node.push(part_id, 0, make_good_signal(3, 2), dt, 2)
    assert node.end_part(part_id, [24_000, 24_000, 36_000])[1] == Verdict.PASS


@pytest.mark.parametrize("successor", ["another part number", "a bare model"])
def test_a_served_name_keeps_its_part_number(plan, caplog, successor):
    file = plan / "plan.toml"
    with Server([plan], ANY_FREE_PORT) as server, Client(server.endpoints[1]) as client:
        write_toy_model(plan / "slow", rpm_range=(900.0, 905.0))
        expected_sha256 = mskacnn.load_plan(plan).sha256
        wait_until(lambda: client.status()[0].sha256 == expected_sha256)
        if successor == "a bare model":
            for path in (plan / "slow").iterdir():
                (plan / path.name).write_bytes(path.read_bytes())
            file.unlink()
        else:
            file.write_text(file.read_text().replace("M-4711", "M-0815"))
        wait_until(lambda: "it is for part number M-4711" in caplog.text)
        assert client.status()[0].sha256 == expected_sha256


def test_evaluate_counts_the_rows_of_one_file_as_one_part(toy_directory, tmp_path):
    path = write_part(tmp_path / "part.tdms", {"DE": make_good_signal(2), "NDE": make_faulty_signal(2, 1)})
    rows = [{"path": path, "channel": "DE", "label": "normal"}, {"path": path, "channel": "NDE", "label": "outer_race"}]
    write_manifest(tmp_path / "m.csv", rows)
    result = mskacnn.evaluate(tmp_path / "m.csv", toy_directory)
    assert [(row["verdict"], row["part_verdict"]) for row in result["recordings"]] == [
        ("pass", "fail"),
        ("fail", "fail"),
    ]
    assert (result["parts"]["escapes"]["parts"], result["parts"]["false_rejects"]["parts"]) == (1, 0)


def test_evaluate_has_the_options_that_its_errors_advise(toy_directory, tmp_path):
    np.savez(
        tmp_path / "part.npz", a=np.r_[np.zeros(6000), make_good_signal(2) / 10], b=make_faulty_signal(2), unit="V"
    )
    write_manifest(manifest := tmp_path / "m.csv", [{"path": "part.npz", "label": "normal"}])
    options = ["--channel", "a", "--sample-rate", 12_000, "--sensitivity-mv-per-g", 100, "--start-s", 0.5]
    process = run_cli("evaluate", manifest, "--model", toy_directory, *options, "--format", "json")
    assert json.loads(process.stdout)["recordings"][0]["verdict"] == "pass"


def test_a_model_stores_its_sensitivity(tmp_path):
    model = write_toy_model(tmp_path / "model", sensitivity_mv_per_g=100.0)
    path = write_part(tmp_path / "part.tdms", {"DE": make_good_signal(2) / 10}, unit="V")
    assert mskacnn.score_part(path, model).verdict == Verdict.PASS
    assert mskacnn.score_part(path, model, mskacnn.ReadOptions(sensitivity_mv_per_g=10)).verdict == Verdict.FAIL
