"""Fusing `activation(gate) * up` while the block's own forward runs.

Inside a block that is known to do nothing else with it, the activation returns a `Pending` value
and computes nothing. The multiplication then runs both as one kernel.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from nonlin.formula import Formula
from nonlin.models import frames
from nonlin.models.tally import noted
from nonlin.ops import pointwise, uses_kernel

# The activation module that may answer with a `Pending` value now, and the mark of its block.
OPEN: ContextVar[tuple[object, int]] = ContextVar("nonlin gate", default=(None, 0))

_PRODUCTS = (torch.mul, Tensor.mul, Tensor.__mul__)


def is_open_for(module: object) -> bool:
    activation, mark = OPEN.get()
    return activation is module and frames.is_beneath(mark, frames.CHECKPOINTS)


class Pending:
    """A formula of `values`, not yet computed. Any use but a product gets it from `compute`."""

    def __init__(
        self, formula: Formula, values: tuple[Tensor, ...], compute: Callable[[], Tensor]
    ) -> None:
        self._formula, self._values, self._compute = formula, values, compute
        self._result: Tensor | None = None

    def computed(self) -> Tensor:
        if self._result is None:
            self._result = self._compute()
        return self._result

    def __mul__(self, up: Any) -> Tensor:
        x = self._values[0]
        is_alike = type(up) is Tensor and uses_kernel(up) and up.device == x.device
        if self._result is None and is_alike and (up.shape, up.dtype) == (x.shape, x.dtype):
            return noted(pointwise(self._formula.gated(), *self._values, up))
        return self.computed() * up

    __rmul__ = mul = __mul__

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _PRODUCTS and len(args) == 2 and not kwargs:
            return args[0] * args[1] if isinstance(args[0], cls) else args[1] * args[0]
        args, kwargs = tree_map_only(cls, cls.computed, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.computed(), name)


def _delegate(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.computed(), name)(*others)


# A block may take a branch that was not seen, after a change to a global or to its configuration.
for _name in ("add", "radd", "sub", "rsub", "truediv", "pow", "matmul", "neg", "getitem", "gt"):
    setattr(Pending, f"__{_name}__", _delegate(f"__{_name}__"))
