"""Values, limits and the speed, through the commands that users call. All signals are simulated."""

import csv
import io
import json
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import resample_poly

import mskacnn
from mskacnn import Bearing, Client, MskacnnError, Scorer, Server, Verdict
from mskacnn.bridge.server import ANY_FREE_PORT
from mskacnn.scoring import PartScorer, PartSetup, Signal
from mskacnn.simulation import Part, Rig, simulate
from support import run_cli
from toy import RATE_HZ, make_faulty_signal, make_good_signal, write_part

BEARING = Bearing.named("6205")
RIG = Rig.draw(BEARING, rpm=1800, sample_rate_hz=25_600, seed=3)
WITHOUT_TENSORFLOW = "import sys; sys.modules['tensorflow'] = None; from mskacnn.cli import main; main()"


def make_sine(hz, rms, seconds, rate_hz=RATE_HZ):
    return np.float32(rms * np.sqrt(2) * np.sin(2 * np.pi * hz * np.arange(round(seconds * rate_hz)) / rate_hz))


def score_samples(model, samples, chunk=10**9, **options):
    scorer = Scorer(model, **options)
    for start in range(0, len(samples), chunk):
        scorer.push(samples[start : start + chunk])
    return scorer.finish()[1]


@pytest.fixture
def write_plan(tmp_path, toy_directory):
    def write_plan(text):
        head = f'part_number = "P"\n[[point]]\nchannel = "de"\nmodel = "{toy_directory.as_posix()}"\n'
        (tmp_path / "p.toml").write_text(head + text)
        return tmp_path / "p.toml"

    return write_plan


@pytest.mark.parametrize(
    ("text", "verdict", "expected_text"),
    [
        ("limits.rms = { max = 0.08 }", "pass", "Like the good parts"),
        ("limits.rms = { max = 0.05 }", "fail", "over the set limit of 0.05 g"),
        ("limits.kurtosis = { min = 4 }", "fail", "under the set limit of 4"),
        ("limits.speed_rpm = { min = 1700 }", "retest", "could not be measured"),
        ("limits.velocity_high_um_s = { max = 1e6 }", "retest", "Record at a higher sample rate"),
        ('bands = [{ name = "whine", hz = [900, 1100] }]\nlimits.whine = { max = 0.001 }', "fail", "whine"),
    ],
)
def test_set_limits(write_plan, tmp_path, text, verdict, expected_text):
    result = mskacnn.score_part(write_part(tmp_path / "a.tdms", {"de": make_good_signal(2)}), write_plan(text))
    assert (result.verdict.word, expected_text in result.reason, result.fault) == (verdict, True, "")


def test_a_dead_sensor_does_not_fail_a_set_limit(write_plan, tmp_path):
    path = write_part(tmp_path / "a.tdms", {"de": make_good_signal(2) / 1000})
    assert mskacnn.score_part(path, write_plan("limits.rms = { min = 0.01 }")).verdict == Verdict.RETEST


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("limits.rms = { max = 1 }\nlimits.velocity = { max = 1 }", "line 6 (point 1): no value is named 'velocity'"),
        ("limits.rms = { max = 1 }\nlimits.peak = { min = 2, max = 1 }", "line 6 (point 1): peak cannot"),
        ("limits.rms = { mx = 1 }", "line 5 (point 1): the key 'mx' is not known. Use min, max"),
        ("limits.rms = { max = nan }", "line 5 (point 1): rms cannot"),
        ("limits.rms = 3", "line 5 (point 1): rms cannot"),
        ('bands = [{ name = "a", hz = [9, 3] }]', "line 5 (point 1): bands cannot"),
        ('bands = [{ name = "speed_rpm", order = 3 }]', "line 5 (point 1): a value is named speed_rpm already"),
    ],
)
def test_a_wrong_limit_is_refused_with_its_location(write_plan, text, expected_text):
    with pytest.raises(MskacnnError) as raised:
        mskacnn.load_plan(write_plan(text))
    assert expected_text in str(raised.value)


def test_rows_the_report_and_the_journal_show_each_value_with_its_limit(write_plan, tmp_path):
    plan = write_plan('bands = [{ name = "third", order = 3, quantity = "velocity" }]\nlimits.third = { max = 110 }')
    path = write_part(tmp_path / "a.tdms", {"de": make_good_signal(2) + make_sine(89.5, 0.05, 2)}, rpm=1790)
    process = run_cli("score", path, "--model", plan, "--format", "json", "-o", tmp_path / "r.html")
    (row,) = json.loads(process.stdout, parse_constant=pytest.fail)
    values = {value.pop("name"): value for value in row["values"]}
    velocity_um_s = 0.05 * 9.80665e6 / (2 * np.pi * 89.5)
    limit = {"unit": "um/s", "has_min": False, "min": 0, "has_max": True, "max": 110, "met": False, "learned": False}
    assert values["third"] == limit | {
        "value": pytest.approx(velocity_um_s, rel=0.1),
        "limit_ratio": pytest.approx(velocity_um_s / 110, rel=0.1),
    }
    assert (row["verdict"], "null" in process.stdout, values["peak"]["learned"]) == ("fail", False, True)
    assert "not met: max 110 (set)" in (tmp_path / "r.html").read_text()
    (line,) = csv.DictReader(io.StringIO(run_cli("score", path, "--model", plan, "--format", "csv").stdout))
    assert (float(line["value_third"]), line["value_velocity_high_um_s"]) == (values["third"]["value"], "")

    with Server([plan], ANY_FREE_PORT, journal=tmp_path / "j") as server:
        run_cli("replay", path, "--connect", server.endpoints[1])
    (attempt,) = json.loads(run_cli("audit", tmp_path / "j", "--format", "json").stdout)
    assert {value.pop("name"): value for value in attempt["values"]}["third"] == values["third"] | {"channel": "de"}
    assert "set, not met" in run_cli("audit", tmp_path / "j", "--serial", "a").stdout


@pytest.mark.parametrize(("unit", "per_g"), [("g", 1), ("m/s^2", 9.80665), ("V", 0.1)])
def test_any_model_gives_the_velocity_bands(cwru_model, unit, per_g):
    tones = {"velocity_low_um_s": 130, "velocity_mid_um_s": 1010, "velocity_high_um_s": 4100}
    samples = sum(make_sine(hz, 0.1 * per_g, 2, 25_600) for hz in tones.values())
    result = score_samples(cwru_model, samples, sample_rate_hz=25_600, unit=unit, sensitivity_mv_per_g=100, rpm=1800)
    for name, hz in tones.items():
        assert result.value(name) == pytest.approx(0.1 * 9.80665e6 / (2 * np.pi * hz), rel=0.02)


@pytest.fixture(scope="module")
def limits_only(tmp_path_factory):
    """Commissioned by a process in which TensorFlow cannot be imported."""
    directory = tmp_path_factory.mktemp("limits")
    for seed in range(12):
        write_part(directory / "good" / f"{seed}.tdms", {"de": simulate(RIG, Part(), duration_s=4, seed=seed)}, 25_600)
    rig = ["--faults", "none", "--fault-orders", "3.585,5.415,2.357", "--rpm", "1800", "--sample-rate", "25600"]
    command = [sys.executable, "-c", WITHOUT_TENSORFLOW, "commission", *rig, "--healthy", "good", "-o", "model"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "limits from the other parts: 0 of 12 do not pass" in process.stdout
    assert "a test must last" in process.stdout
    assert "UNFIT" not in process.stdout
    return mskacnn.load_model(directory / "model")


def test_limits_alone_pass_good_parts_and_name_faults_by_their_lines(limits_only, node):
    results = [score_samples(limits_only, simulate(RIG, Part(), duration_s=4, seed=seed)) for seed in range(100, 120)]
    assert {result.verdict for result in results} == {Verdict.PASS}
    for fault in ("inner_race", "outer_race"):
        result = score_samples(limits_only, simulate(RIG, Part(fault), duration_s=4, seed=7))
        assert (result.verdict, result.fault) == (Verdict.FAIL, fault)
        assert "dB over good parts" in result.reason
    assert node.self_test(str(limits_only.directory))[0][0] is False


def make_loud_signals():
    base, bad = (simulate(RIG, Part(label, fault_db=20), duration_s=4, seed=50) for label in ("normal", "outer_race"))
    index, level = np.arange(len(base)), base.std()
    knock = base.copy()
    knock[50_000:50_004] += np.float32([500, -400, 200, -80]) * level
    fast = resample_poly(base, 2, 1).astype(np.float32)
    return {
        "a knock": (knock, 25_600),
        "a fault in the last 0.4 s": (np.where(index >= 3.6 * 25_600, bad, base), 25_600),
        "a fault in 2 windows of 20": (np.where(index // 4096 % 20 // 2 == 3, bad, base), 25_600),
        "a squeal above the band": (fast + make_sine(17_000, 3 * level, 4, 51_200), 51_200),
    }


@pytest.mark.parametrize("name", make_loud_signals())
def test_nothing_loud_passes(limits_only, name):
    samples, rate_hz = make_loud_signals()[name]
    assert score_samples(limits_only, samples, sample_rate_hz=rate_hz).verdict != Verdict.PASS


def test_a_tone_that_lifts_the_low_band_fivefold_fails_without_a_fault(limits_only):
    base = simulate(RIG, Part(), duration_s=4, seed=50)
    added_um_s = np.sqrt(24) * score_samples(limits_only, base).value("velocity_low_um_s")
    result = score_samples(limits_only, base + make_sine(70, added_um_s * 2 * np.pi * 70 / 9.80665e6, 4, 25_600))
    assert (result.verdict, result.fault, result.decided_by) == (Verdict.FAIL, "", "far_past_limit")


@pytest.mark.parametrize(("true_rpm", "verdict"), [(1690, "fail"), (1920, "fail"), (1630, "retest"), (1958, "retest")])
def test_the_measured_speed_is_checked_against_the_model(limits_only, true_rpm, verdict):
    rig = Rig.draw(BEARING, rpm=true_rpm, sample_rate_hz=25_600, seed=3)
    result = score_samples(limits_only, simulate(rig, Part("inner_race"), duration_s=4, seed=1), rpm=1800)
    assert result.value("speed_rpm") == pytest.approx(true_rpm, rel=0.01)
    assert (result.verdict.word, result.fault) == (verdict, "inner_race" * (verdict == "fail"))
    assert ("The measured speed is" in result.reason) == (verdict == "retest")


def test_a_weak_fault_in_a_bearing_with_another_number_of_balls_does_not_pass(limits_only):
    rig = replace(RIG, bearing=Bearing(7, 7.94, 39.04))
    parts = (simulate(rig, Part("outer_race", fault_db=-3), duration_s=4, seed=seed) for seed in range(12))
    results = [score_samples(limits_only, samples) for samples in parts]
    assert Verdict.PASS not in [result.verdict for result in results]
    # About half do not show their speed, and the wider search may take the lines for those of another fault.
    doubts = [result.reason for result in results if result.verdict == Verdict.RETEST]
    assert any("There are regular impacts at 2.7" in reason for reason in doubts)


def test_a_speed_channel_gives_the_speed_and_the_reports_marks(toy_directory, tmp_path):
    path = write_part(
        tmp_path / "a.tdms", {"de": make_good_signal(2), "n": (np.full(24_000, 1720.0), {"unit": "rpm"})}, rpm=1800
    )
    (row,) = mskacnn.score_files(path, toy_directory, output=tmp_path / "r.html")
    assert (row["values"][0]["name"], row["values"][0]["value"]) == ("speed_rpm", pytest.approx(1720, rel=0.005))
    assert "could not be measured" not in row["reason"]
    assert '"rpm": [1720.0, 1720.0]' in (tmp_path / "r.html").read_text()
    assert "speed could not be measured" in score_samples(mskacnn.load_model(toy_directory), make_good_signal(2)).reason


def test_a_velocity_pickup_needs_no_bearing_and_no_speed(tmp_path):
    for seed in range(4):
        write_part(tmp_path / "good" / f"{seed}.tdms", {"de": 10 * make_good_signal(2, seed)}, unit="mm/s")
    plan = mskacnn.commission(tmp_path / "model", sample_rate_hz=RATE_HZ, healthy=tmp_path / "good", faults=())
    path = write_part(tmp_path / "a.tdms", {"de": 10_000 * make_good_signal(2, 9)}, unit="µm/s")
    (point,) = mskacnn.score_part(path, plan).points
    assert (point.verdict, point.value("rms")) == (
        Verdict.PASS,
        pytest.approx(10 * make_good_signal(2, 9).std(), rel=0.01),
    )
    assert point.value("velocity_low_um_s") > 100


def test_a_model_that_rejects_its_good_parts_is_written_and_marked(tmp_path):
    for seed, gain in enumerate([0.02, 0.1, 0.5, 1, 1, 2, 10, 50]):
        write_part(tmp_path / "good" / f"{seed}.tdms", {"de": gain * make_good_signal(2, seed)})
    process = run_cli(
        "commission", "--faults", "none", "--sample-rate", 12_000, "--healthy", "good", "-o", "m", cwd=tmp_path
    )
    cause = mskacnn.load_model(tmp_path / "m").metadata.validation["unfit"]
    assert f"UNFIT for a line. {cause}" in process.stdout
    assert cause in run_cli("score", "good", "--model", "m", cwd=tmp_path).stderr
    assert "of its 8 good parts" in cause
    assert cause in run_cli("inspect", tmp_path / "m").stdout


@settings(max_examples=8)
@given(seconds=st.floats(5, 20), chunk=st.integers(500, 300_000))
def test_a_capture_of_several_spans_does_not_depend_on_its_chunks(toy_directory, seconds, chunk):
    model, samples = mskacnn.load_model(toy_directory), np.r_[make_good_signal(seconds), make_faulty_signal(1)]
    whole = score_samples(model, samples, start_s=0.3)
    assert score_samples(model, samples, chunk, start_s=0.3) == whole
    assert whole.value("peak") == pytest.approx(np.abs(samples - samples.mean()).max(), rel=0.01)


def test_threads_change_no_result():
    plan, rig = mskacnn.load_plan("6202-simulated"), Rig.draw(Bearing.named("6202"), rpm=1500, sample_rate_hz=25_600)
    sensors = [simulate(rig, Part(label), duration_s=4) for label in ("normal", "ball", "inner_race", "outer_race")]
    setup, results = PartSetup(tuple(Signal(name=name, sample_rate_hz=25_600) for name in "abcd"), "SN1"), []
    with ThreadPoolExecutor(1) as executor:
        for scorer, threads in ((PartScorer(plan, setup), 1), (PartScorer(plan, setup, executor), 3)):
            results.append(([scorer.push(*channel) for channel in enumerate(sensors)], scorer.finish(threads)))
    assert results[0] == results[1]
    assert all(any(value.name == "ball_line_db" for value in point.values) for point in results[0][1][1].points)


def test_memory_does_not_grow_with_the_capture(toy_directory):
    scorer, traced_bytes = Scorer(mskacnn.load_model(toy_directory)), []
    tracemalloc.start()
    for seed in range(300):
        scorer.push(make_good_signal(1, seed))
        traced_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(traced_bytes[200:]) - max(traced_bytes[100:200]) < 100_000  # the samples between them are 5 MB
    assert scorer.finish()[1].verdict == Verdict.PASS


def test_a_monitor_names_a_fault_and_notices_a_knock_in_its_sliding_span(limits_only):
    channels = [Client.channel("de", sample_rate_hz=25_600)]
    steady, bad = (simulate(RIG, Part(label), duration_s=30, seed=5) for label in ("normal", "inner_race"))
    steady[10 * 25_600] += 500 * steady.std()
    with Server([limits_only], ANY_FREE_PORT) as server, Client(server.endpoints[1]) as client:
        stream = client.monitor(channels)
        replies = [stream.push(second) for second in np.r_[steady[: 22 * 25_600], bad[: 8 * 25_600]].reshape(30, -1)]
    initials = "".join(reply.verdict_word[0] for reply in replies)
    assert (initials[3:10], initials[12:16], initials[19:22], initials[-2:]) == ("r" + "p" * 6, "rrrr", "ppp", "ff")
    assert replies[-1].reason.startswith("Inner race")


@pytest.mark.parametrize("rpm", [5e-324, 1e-300, 1e-9, 0.5, 1e7, 1e300, 1.7e308])
def test_an_absurd_speed_gives_a_verdict(limits_only, toy_directory, rpm):
    samples = simulate(RIG, Part(), duration_s=4, seed=1)
    assert score_samples(limits_only, samples, rpm=rpm).verdict == Verdict.RETEST
    without_range = mskacnn.load_model(toy_directory)
    assert score_samples(without_range, make_faulty_signal(2), rpm=rpm).verdict != Verdict.PASS


def test_numpy_numbers_serve_as_rate_and_speed(limits_only):
    samples = simulate(RIG, Part("inner_race"), duration_s=4, seed=1)
    result = score_samples(limits_only, samples, sample_rate_hz=np.float32(25_600), rpm=np.int16(1800))
    assert result == score_samples(limits_only, samples, rpm=1800)
