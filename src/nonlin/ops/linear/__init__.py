"""Linear layers and the pointwise formulas around them, as one operation on the CPU.

A caller describes such a block as a tree of `Projection` and `Applied`, and `evaluate` computes it.
"""

from nonlin.ops.linear.block import (
    Applied,
    Projection,
    are_float32,
    can_project,
    fits_epilogue,
    has_engine,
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
    "has_engine",
    "is_worth_projecting",
    "projection_of",
    "tensors_of",
]
