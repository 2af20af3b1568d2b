"""The expression graph: tracing, rewrites, derivatives and the text form."""

from nonlin.formula.errors import FormulaError
from nonlin.formula.formula import Formula
from nonlin.formula.tracing import Capture, capture

__all__ = ["Capture", "Formula", "FormulaError", "capture"]
