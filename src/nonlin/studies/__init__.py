"""Which activation suits a task: fair comparisons, and a search for new ones."""

from nonlin.studies.comparison import compare

__all__ = ["compare"]
