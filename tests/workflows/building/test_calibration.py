from mskacnn.recordings import Recording
from mskacnn.training import Example
from mskacnn.workflows.building.calibration import learn_limits
from toy import RATE_HZ, build_toy_trained_model, make_good_signal


def test_a_truncated_file_does_not_shorten_the_minimum_duration(caplog):
    complete = Example.from_recording(Recording.from_samples(make_good_signal(4), RATE_HZ), "normal")
    truncated = Example.from_recording(
        Recording.from_samples(make_good_signal(2, seed=1), RATE_HZ, defect="The file is cut."), "normal"
    )
    trained = learn_limits(build_toy_trained_model(), [complete, truncated])
    assert (trained.metadata.reference.part_count, trained.metadata.reference.min_duration_s) == (1, 3.2)
    assert "is cut" in caplog.text
