"""Every module, name, parameter and attribute that the docs and examples of release 0.2.0 show still exists."""

import importlib
import inspect
from pkgutil import resolve_name

import numpy as np
import pytest

import mskacnn
from support import REPOSITORY

RELEASE_DIRECTORY = REPOSITORY / "tests" / "released" / "0.2.0"
SAMPLE_RATE_HZ = 6400

NAMES_BY_MODULE = {
    "mskacnn": "Bearing Client MskacnnError PartResult Plan ReadOptions ScoreOptions Scorer Server Verdict commission "
    "evaluate load_model load_plan load_recording relearn score_files score_part",
    "mskacnn.bridge.server": "ANY_FREE_PORT Server",
    "mskacnn.export": "freeze",
    "mskacnn.recordings": "Recording load_recording open_recordings read_manifest write_tdms",
    "mskacnn.simulation": "Part Rig simulate",
    "mskacnn.training": "TrainingOptions load_examples",
    "mskacnn.workflows.batch": "ScoreOptions score_files watch_files",
    "mskacnn.workflows.building": "build_model",
}

READ_OPTIONS = "channels sample_rate_hz unit rpm sensitivity_mv_per_g start_s stop_s encoding"
PARAMETERS_BY_CALLABLE = {
    "mskacnn:commission": "output sample_rate_hz bearing rpm healthy options "
    "where latest accepted_db faults part_number seed epochs batch_size",
    "mskacnn:evaluate": "manifest model options",
    "mskacnn:relearn": "source model output accepted_db",
    "mskacnn:score_part": "path model options",
    "mskacnn:score_files": "paths model options output",
    "mskacnn:load_plan": "source",
    "mskacnn:load_model": "engine",
    "mskacnn:load_recording": "path channel sample_rate_hz",
    "mskacnn:ReadOptions": READ_OPTIONS,
    "mskacnn:ScoreOptions": f"{READ_OPTIONS} engine windows",
    "mskacnn:Bearing": "balls ball_mm pitch_mm",
    "mskacnn:Scorer": "model sample_rate_hz unit rpm simulated",
    "mskacnn:Scorer.push": "samples",
    "mskacnn:Scorer.skip": "count why",
    "mskacnn:Scorer.distrust": "why",
    "mskacnn:Server": "models endpoints journal",
    "mskacnn:Client": "endpoint station timeout_s retries key server_key encoding",
    "mskacnn:Client.channel": "sample_rate_hz unit",
    "mskacnn:Client.start": "serial channels",
    "mskacnn:Client.score": "serial channels samples",
    "mskacnn:Client.monitor": "channels",
    "mskacnn.recordings:Recording": "rpm",
    "mskacnn.recordings:Recording.read": "start",
    "mskacnn.recordings:write_tdms": "properties",
    "mskacnn.simulation:Part": "fault_db loaded_share",
    "mskacnn.simulation:Rig": "rub_g rubs_per_turn buzz_g speed_drift",
    "mskacnn.simulation:Rig.draw": "rpm sample_rate_hz axial_load_n seed",
    "mskacnn.simulation:simulate": "duration_s seed",
    "mskacnn.training:TrainingOptions": "seed",
    "mskacnn.workflows.batch:watch_files": "until",
}

# The docs do not name most of these classes, so the keys are those of the `instances` fixture.
ATTRIBUTES_BY_INSTANCE = {
    "Bearing": "named from_orders",
    "Verdict": "PASS FAIL RETEST ERROR",
    "verdict": "word",
    "error": "code",
    "plan": "name part_number sha256 points models",
    "relearn_result": "plan",
    "model": "window_samples predict assess measure",
    "part_result": "serial verdict fault reason points",
    "point_result": "name verdict reason fault label confidence windows fault_windows duration_s rms probabilities "
    "faults_covered values value",
    "value": "name value unit limit learned met",
    "limit": "min max",
    "scorer": "push finish skip distrust",
    "scorer_result": "verdict fault reason",
    "scorer_window": "start_sample verdict rms",
    "recording_file": "serial skipped refused speeds recordings chunks require_recordings",
    "recording": "from_samples read channel sample_count sample_rate_hz duration_s unit rpm defect",
    "server": "endpoints",
    "client": "channel status start score monitor",
    "part": "id model push lose end",
    "monitor": "push",
    "reply": "version request_id error part_id verdict reason channels windows models extras label answer verdict_word",
    "reply_error": "status code source",
    "reply_channel": "name verdict reason label confidence windows fault_windows rms duration_s probabilities",
    "reply_window": "channel start_sample stop_sample verdict reason rms probabilities",
    "reply_model": "name sha256 sample_rate_hz window_samples unit good_class classes",
}


@pytest.fixture(scope="module")
def instances(tmp_path_factory):
    """An object of each documented kind. The calls use the keywords that a signature hides behind `**`."""
    path, model_directory = RELEASE_DIRECTORY / "recordings" / "good.tdms", RELEASE_DIRECTORY / "model"
    recordings = importlib.import_module("mskacnn.recordings")
    model, samples = mskacnn.load_model(model_directory), mskacnn.load_recording(path).read()
    part_result = mskacnn.score_part(path, model)
    value = next(value for value in part_result.points[0].values if value.name == "rms")
    scorer = mskacnn.Scorer(model)
    windows = scorer.push(samples)
    temporary_directory = tmp_path_factory.mktemp("documented")
    with pytest.raises(mskacnn.MskacnnError) as raised:
        mskacnn.load_model(temporary_directory / "missing")
    with (
        recordings.open_recordings(path) as recording_file,
        mskacnn.Server([model_directory], ["plain://127.0.0.1:0"]) as server,
        mskacnn.Client(server.endpoints[0], timeout_s=60) as client,
    ):
        channels = [client.channel("DE", sample_rate_hz=SAMPLE_RATE_HZ, unit="g")]
        setup = {"model": "model", "rpm": 1800, "simulated": True, "start_s": 0.1, "stop_s": 1.9}
        part = client.start("SN-1", channels, lot="L-42", operator="Anna", purpose="replay", **setup)
        reply_window = part.push(samples=samples, first_channel=0, doubt="").windows[0]
        part.lose(samples=np.zeros(10))
        reply = part.end(doubt="")
        yield {
            "Bearing": mskacnn.Bearing,
            "Verdict": mskacnn.Verdict,
            "verdict": part_result.verdict,
            "error": raised.value,
            "plan": mskacnn.load_plan(RELEASE_DIRECTORY / "plan"),
            "relearn_result": mskacnn.relearn(path, model_directory, temporary_directory / "relearned"),
            "model": model,
            "part_result": part_result,
            "point_result": part_result.points[0],
            "value": value,
            "limit": value.limit,
            "scorer": scorer,
            "scorer_result": scorer.finish()[1],
            "scorer_window": windows[0],
            "recording_file": recording_file,
            "recording": recordings.Recording.from_samples(samples, SAMPLE_RATE_HZ, unit="g"),
            "server": server,
            "client": client,
            "part": part,
            "monitor": client.monitor(channels),
            "reply": reply,
            "reply_error": reply.error,
            "reply_channel": reply.channels[0],
            "reply_window": reply_window,
            "reply_model": reply.models[0],
        }


@pytest.mark.parametrize("module_name", NAMES_BY_MODULE)
def test_the_documented_names_import(module_name):
    module = importlib.import_module(module_name)
    assert [name for name in NAMES_BY_MODULE[module_name].split() if not hasattr(module, name)] == []


@pytest.mark.parametrize("callable_name", PARAMETERS_BY_CALLABLE)
def test_the_documented_parameters_exist(callable_name):
    parameters = inspect.signature(resolve_name(callable_name)).parameters
    assert [name for name in PARAMETERS_BY_CALLABLE[callable_name].split() if name not in parameters] == []


@pytest.mark.parametrize("instance_name", ATTRIBUTES_BY_INSTANCE)
def test_the_documented_attributes_exist(instance_name, instances):
    instance = instances[instance_name]
    assert [name for name in ATTRIBUTES_BY_INSTANCE[instance_name].split() if not hasattr(instance, name)] == []
