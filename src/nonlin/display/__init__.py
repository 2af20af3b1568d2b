"""Reports made of tables and figures, for the terminal, notebooks, HTML and JSON."""

from nonlin.display.figure import Figure
from nonlin.display.report import Report
from nonlin.display.table import Table

__all__ = ["Figure", "Report", "Table"]
