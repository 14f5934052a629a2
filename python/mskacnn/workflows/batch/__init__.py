"""Batch scoring of one file, an archive, or a directory that a production line keeps filling."""

from mskacnn.workflows.batch.job import ScoreOptions
from mskacnn.workflows.batch.runner import score_files
from mskacnn.workflows.batch.watch import watch_files

__all__ = ["ScoreOptions", "score_files", "watch_files"]
