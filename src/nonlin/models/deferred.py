"""Hidden values that exist only at their active entries, on their way through a block's own code.

They take the few steps that lead to the last projection. Any other use gets the dense tensor.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nonlin.activations.random import dropout
from nonlin.models.gate import Pending
from nonlin.ops.sparse import Hidden, Weights


class Skipped(Pending):
    """A float32 tensor that has not been computed, and probably never will be."""

    dtype = torch.float32

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self._compute, self._result = compute, None
        self._records = torch.is_grad_enabled()

    def computed(self) -> Tensor:
        with torch.set_grad_enabled(self._records):
            return super().computed()

    @property
    def is_untouched(self) -> bool:
        """Once computed, it may have been changed in place."""
        return self._result is None and self._records == torch.is_grad_enabled()

    def __mul__(self, other: Any) -> Any:
        return other * self if isinstance(other, Sparse) else self.computed() * other

    __rmul__ = mul = __mul__


class Projection(Skipped):
    """The projection that a gate multiplies."""

    def __init__(self, input: Tensor, weights: Weights) -> None:
        super().__init__(lambda: functional.linear(input, *weights))
        self.input, self.weights = input, weights


class Sparse(Skipped):
    """`source` tells the input and weights of a dense projection. `drops` allows dropout."""

    def __init__(
        self,
        hidden: Hidden,
        compute: Callable[[], Tensor],
        source: Callable[[Any], tuple[Tensor, Weights] | None],
        drops: bool,
    ) -> None:
        super().__init__(compute)
        self._hidden, self._source, self._drops = hidden, source, drops

    def _then(self, hidden: Hidden | None, step: Callable[[Tensor], Tensor]) -> Any:
        """The result of `step`, which is `hidden` if there is a sparse form of it."""
        if hidden is None or not self.is_untouched:
            return step(self.computed())
        return Sparse(hidden, lambda: step(self.computed()), self._source, self._drops)

    def __mul__(self, other: Any) -> Any:
        is_skipped = isinstance(other, Projection) and other.is_untouched
        source = (other.input, other.weights) if is_skipped else self._source(other)
        return self._then(
            source and self._hidden.times(*source),
            lambda dense: dense * (other.computed() if isinstance(other, Pending) else other),
        )

    __rmul__ = mul = __mul__

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and args[0] is self.dtype and not kwargs:
            return self
        return self.computed().to(*args, **kwargs)

    def _dropped(self, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
        if p == 0 or (not training and 0 < p <= 1):
            return self
        if not (self._drops and training):
            return functional.dropout(self.computed(), p, training, inplace)
        hidden, step = self._hidden.dropped(p), partial(dropout, p=p, inplace=inplace)
        if not inplace or hidden is None or not self.is_untouched:
            return self._then(hidden, step)
        earlier = self._compute
        self._hidden, self._compute = hidden, lambda: step(earlier())
        return self

    def _projected(self, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        output = self._hidden.projected(Weights(weight, bias)) if self.is_untouched else None
        return functional.linear(self.computed(), weight, bias) if output is None else output

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (functional.dropout, functional.linear) and args and type(args[0]) is cls:
            step = cls._dropped if func is functional.dropout else cls._projected
            return step(*args, **kwargs or {})
        return Pending.__torch_function__(func, types, args, kwargs)
