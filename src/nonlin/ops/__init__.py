"""Dispatch and autograd: a kernel or the fallback, and what a call saves for backward."""

from nonlin.ops.elementwise import pointwise
from nonlin.ops.guard import uses_kernel

__all__ = ["pointwise", "uses_kernel"]
