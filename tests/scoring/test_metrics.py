import pytest

from mskacnn.scoring.metrics import compute_balanced_accuracy, compute_confusion_matrix, compute_rate_interval


def test_balanced_accuracy_weighs_classes_equally():
    assert compute_balanced_accuracy(compute_confusion_matrix([0] * 9 + [2], [0] * 10, 3)) == 0.5


def test_intervals_match_the_published_exact_ones():
    assert compute_rate_interval(0, 100) == pytest.approx((0, 0.0362), abs=1e-4)
    assert compute_rate_interval(5, 20) == pytest.approx((0.0866, 0.4910), abs=1e-4)
    assert compute_rate_interval(0, 0) == (0, 1)
