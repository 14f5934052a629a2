"""The evidence of a whole capture: the shaft's speed, the lines of each fault, and the network's windows."""

from mskacnn.analysis.lines.finding import SPEED_TOLERANCE, compute_span_samples, find_lines
from mskacnn.analysis.lines.network import WindowEvidence
from mskacnn.analysis.lines.results import Line, LineAccumulator, Lines

__all__ = [
    "SPEED_TOLERANCE",
    "Line",
    "LineAccumulator",
    "Lines",
    "WindowEvidence",
    "compute_span_samples",
    "find_lines",
]
