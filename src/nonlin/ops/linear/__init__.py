"""Projections, and the formulas before and after them, as one operation on the CPU.

A caller describes a block with `Projection` and `Applied`, and `evaluate` gives its result.
"""

from nonlin.ops.linear.block import (
    Applied,
    Projection,
    are_float32,
    can_project,
    fits_epilogue,
    is_worth_projecting,
    projection_of,
    tensors_of,
)
from nonlin.ops.linear.functions import evaluate

__all__ = [
    "Applied",
    "Projection",
    "are_float32",
    "can_project",
    "evaluate",
    "fits_epilogue",
    "is_worth_projecting",
    "projection_of",
    "tensors_of",
]
