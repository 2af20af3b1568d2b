"""Dispatch and autograd: which route a call takes, and what it saves for backward."""

from nonlin.ops.elementwise import pointwise
from nonlin.ops.guard import uses_kernel

__all__ = ["pointwise", "uses_kernel"]
