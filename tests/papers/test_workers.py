import os
from functools import partial

import pytest

from mskacnn.bearings import Bearing
from mskacnn.errors import TrainingError, UsageError
from mskacnn.papers.store import run_compiled


def test_every_job_runs_across_worker_restarts(tmp_path):
    run_compiled([(tmp_path / str(number)).touch for number in range(25)])
    assert len(list(tmp_path.iterdir())) == 25


@pytest.mark.parametrize(
    ("job", "error", "cause"),
    [
        (partial(Bearing.named, "none"), UsageError, "not built in"),
        (partial(os._exit, 9), TrainingError, "ended early"),
    ],
)
def test_a_failed_job_stops_the_run_with_its_cause(job, error, cause, tmp_path):
    with pytest.raises(error, match=cause):
        run_compiled([job, (tmp_path / "next").touch])
    assert not list(tmp_path.iterdir())
