import os
from dataclasses import replace

import psutil
import pytest

import toy
from mskacnn import load_plan
from mskacnn.reports.result_files import ResultFile
from mskacnn.workflows.batch import ScoreOptions, resume
from mskacnn.workflows.batch.job import ScoringJob, score_file
from support import GRACEFUL_STOP_METHODS, KILLED_STATUS, stop_process

pytestmark = pytest.mark.platform


@pytest.mark.parametrize(
    ("output", "stop_method", "status"),
    [
        ("out.csv", "Ctrl-C", 130),
        *(("out.html", method, 130) for method in GRACEFUL_STOP_METHODS if method != "Ctrl-C"),
        ("out.tdms", "kill", KILLED_STATUS),
    ],
)
def test_a_resumed_batch_equals_an_uninterrupted_one(workspace, output, stop_method, status):
    for name in "abcde":
        workspace.add_part(name)
    (stall := workspace.hooks / "d.stall").touch()
    arguments, resume_file = (
        ("-o", output, "--windows", "--format", "json", "--workers", 2),
        workspace.directory / f".{output}.resume",
    )
    batch = workspace.start_score(*arguments)
    workspace.wait_until(lambda: resume_file.exists() and resume_file.read_bytes().count(b"\n") == 4)
    workers = batch.children()
    stop_process(batch, stop_method)
    workspace.wait_for_exit(batch, status)
    workspace.wait_until(
        lambda: all(not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE for worker in workers)
    )
    assert not (workspace.directory / output).exists()

    stall.unlink()
    workspace.add_part("b", toy.make_faulty_signal(2))
    workspace.pop_scored_names()
    resumed = workspace.run_score(*arguments), (workspace.directory / output).read_bytes()
    assert workspace.pop_scored_names() == {"b", "d"}
    assert not resume_file.exists()
    assert (workspace.run_score(*arguments), (workspace.directory / output).read_bytes()) == resumed
    assert workspace.pop_scored_names() == set("abcde")


@pytest.fixture
def is_reused(workspace):
    path, model, output = workspace.add_part("part"), load_plan(workspace.model), workspace.directory / "out.csv"
    job = ScoringJob.from_plan(model, ScoreOptions()).with_output(ResultFile(output))
    resume_file = resume.ResumeFile(output, job)
    resume_file.append(path, score_file(path, model, job))
    resume_file.close()

    def is_reused(model=model, windows=False, **options):
        resume_file = resume.ResumeFile(
            output,
            ScoringJob.from_plan(model, ScoreOptions(**options)).with_output(ResultFile(output, windows=windows)),
        )
        resume_file.close()
        return resume_file.get_if_unchanged(path) is not None

    assert is_reused()
    return is_reused


def test_no_result_is_reused_under_another_option_model_or_source_code(workspace, is_reused, monkeypatch):
    numbers = dict.fromkeys(["sample_rate_hz", "start_s", "stop_s", "sensitivity_mv_per_g", "rpm"], 1.0)
    for name, value in (numbers | {"channels": ["vibration"], "engine": "tensorflow", "windows": True}).items():
        assert not is_reused(**{name: value})
    assert not is_reused(replace(load_plan(workspace.model), sha256="0" * 64))
    monkeypatch.setattr(resume, "compute_source_digest", lambda: "another")
    assert not is_reused()


def test_no_result_is_reused_for_a_file_rewritten_with_its_old_size_and_time(workspace, is_reused):
    path = workspace.parts / "part.tdms"
    before = path.stat()
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not is_reused()


@pytest.mark.parametrize("corrupt", [lambda text: text[:-9], lambda text: text.replace(b'"verdict":1', b'"verdict":2')])
def test_a_corrupted_resume_entry_is_ignored(workspace, is_reused, corrupt):
    resume_file = workspace.directory / ".out.csv.resume"
    resume_file.write_bytes(corrupt(resume_file.read_bytes()))
    assert not is_reused()
