"""Accuracies, and rates with their confidence intervals."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from mskacnn.frozen import Verdict


def compute_confusion_matrix(true: ArrayLike, predicted: ArrayLike, class_count: int) -> np.ndarray:
    """Return the counts `[true class, predicted class]`, from two sequences of class indices."""
    cells = np.asarray(true, int) * class_count + np.asarray(predicted, int)
    return np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)


def compute_balanced_accuracy(confusion: np.ndarray) -> float:
    """Return the mean recall over the classes that occur in `confusion`."""
    totals = confusion.sum(axis=1)
    return float(np.mean(np.diag(confusion)[totals > 0] / totals[totals > 0]))


def compute_rate_interval(count: int, total: int) -> tuple[float, float]:
    """Return the exact (Clopper-Pearson) two-sided 95% confidence interval of the rate `count / total`."""
    from scipy.special import betaincinv

    low = betaincinv(count, total - count + 1, 0.025) if count else 0.0
    high = betaincinv(count + 1, total - count, 0.975) if count < total else 1.0
    return float(low), float(high)


def compute_part_rates(good: list[Verdict | None], faulty: list[Verdict | None]) -> dict[str, dict[str, Any]]:
    """Return the rates of escapes, false rejects, retests and errors, from the verdicts of good and of faulty parts."""
    outcomes = {
        "escapes": (faulty, Verdict.PASS),
        "false_rejects": (good, Verdict.FAIL),
        "retests_of_good": (good, Verdict.RETEST),
        "retests_of_faulty": (faulty, Verdict.RETEST),
        "errors": (good + faulty, Verdict.ERROR),
    }
    return {
        name: {
            "count": (count := verdicts.count(verdict)),
            "parts": len(verdicts),
            "rate": count / len(verdicts) if verdicts else None,
            "interval_95": compute_rate_interval(count, len(verdicts)),
        }
        for name, (verdicts, verdict) in outcomes.items()
    }
