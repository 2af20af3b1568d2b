"""Which activation suits a task: fair comparisons, and a search for new ones."""

from nonlin.studies.comparison import compare
from nonlin.studies.searching import search

__all__ = ["compare", "search"]
