"""The counting rule as `labview_bridge/frozen-graph.md` words it, which a VI applies to the graph's `window_reason`."""

from itertools import groupby

from mskacnn.frozen import Reason, Verdict


def apply_counting_rule(reasons, rule):
    reasons = [Reason(int(reason)) for reason in reasons]
    usable = [reason for reason in reasons if reason < Reason.QUIET]

    def is_excessive(is_counted):
        runs = [len(list(run)) for is_run, run in groupby(reasons, is_counted) if is_run]
        return max(runs, default=0) > rule.max_run_windows or sum(runs) > rule.max_fraction * len(usable)

    if is_excessive(lambda reason: reason == Reason.FAULT):
        return Verdict.FAIL
    if len(usable) < max(len(reasons), 1) or is_excessive(lambda reason: reason != Reason.GOOD):
        return Verdict.RETEST
    return Verdict.PASS
