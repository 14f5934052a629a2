import errno
import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest

from mskacnn.errors import JournalError
from mskacnn.journal.sample_file import SampleFile, read_samples
from mskacnn.scoring import PartSetup
from mskacnn.scoring.setup import Signal

SIGNALS = (Signal(name="de", sample_rate_hz=51_200.0),)
SEGMENT = np.arange(2**17, dtype=np.float64)


@pytest.fixture
def file(tmp_path):
    record = SimpleNamespace(part_id="1", serial="SN1", station="one", started_utc="2026-01-01T00:00:00.000Z")
    file = SampleFile(tmp_path / "1.tdms", PartSetup(SIGNALS, "SN1"), record)
    yield file
    file.close()


def test_no_chunk_waits_for_the_disk_and_the_end_does(file, monkeypatch):
    entered, released, synced_bytes = threading.Event(), threading.Event(), []

    def fsync_slowly(descriptor):
        size_bytes = os.fstat(descriptor).st_size
        entered.set()
        assert released.wait(30)
        synced_bytes.append(size_bytes)

    monkeypatch.setattr(os, "fsync", fsync_slowly)
    for samples in (SEGMENT, SEGMENT, SEGMENT[:10]):
        file.append(0, samples)
    assert entered.wait(30)
    assert not synced_bytes
    released.set()
    file.finish("")
    assert (len(synced_bytes), max(synced_bytes)) == (2, file.path.stat().st_size)
    assert sum(len(samples) for _, samples in read_samples(file.path, SIGNALS)) == 2 * len(SEGMENT) + 10


@pytest.mark.parametrize("later_segments", [0, 3])
def test_a_segment_that_did_not_reach_the_disk_is_an_error(file, monkeypatch, later_segments):
    errors = [OSError(errno.EIO, "Input/output error")]

    def fsync_that_fails_once(descriptor):
        if threading.current_thread() is not threading.main_thread() and errors:
            raise errors.pop()

    monkeypatch.setattr(os, "fsync", fsync_that_fails_once)
    with pytest.raises(JournalError, match="Input/output error"):
        for _ in range(1 + later_segments):
            file.append(0, SEGMENT)
        file.finish("")
