"""Reproduction of the experiments of both papers, and further experiments."""

from mskacnn.papers.run import reproduce_papers
from mskacnn.papers.trials import CAPPED, QUICK, UNCAPPED

__all__ = ["CAPPED", "QUICK", "UNCAPPED", "reproduce_papers"]
