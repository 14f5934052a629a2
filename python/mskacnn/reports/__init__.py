"""Results as rows, tables, plots, result files and pages."""

from mskacnn.reports.pages import write_page
from mskacnn.reports.rows import Row, ScoredFile, build_rows
from mskacnn.reports.tables import RowStream, print_rows, print_summary, print_table

__all__ = ["Row", "RowStream", "ScoredFile", "build_rows", "print_rows", "print_summary", "print_table", "write_page"]
