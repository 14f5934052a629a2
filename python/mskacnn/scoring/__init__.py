"""From samples to a verdict: a `PartScorer` follows a `Plan`, with a `Scorer` for each point."""

from mskacnn.scoring.part_scorer import PartScorer
from mskacnn.scoring.plan import Plan, Point
from mskacnn.scoring.plan_file import PlanSource, load_plan
from mskacnn.scoring.results import PartResult, PlanMetadata, PointResult, WindowResult, combine_verdicts
from mskacnn.scoring.scorer import Scorer
from mskacnn.scoring.setup import PartSetup, Signal

__all__ = [
    "PartResult",
    "PartScorer",
    "PartSetup",
    "Plan",
    "PlanMetadata",
    "PlanSource",
    "Point",
    "PointResult",
    "Scorer",
    "Signal",
    "WindowResult",
    "combine_verdicts",
    "load_plan",
]
