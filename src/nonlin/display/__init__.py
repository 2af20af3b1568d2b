"""Reports made of tables, for the terminal, notebooks, HTML and JSON."""

from nonlin.display.report import Report
from nonlin.display.table import Table

__all__ = ["Report", "Table"]
