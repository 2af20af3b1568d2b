"""Adam for stacked networks. torch's takes one learning rate for a whole tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.formula.graph import Node
from nonlin.kernels.launcher import launch_into
from nonlin.ops import pointwise, uses_kernel

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8


def _update() -> Formula:
    """The new weight and moments. Both bias corrections are folded into `rate` and `floor`."""
    variables = [Node("input", value=name) for name in ("w", "m", "v", "g", "lr", "rate", "floor")]
    weight, mean, square, gradient, lr, rate, floor = variables
    mean = _BETA1 * mean + (1 - _BETA1) * gradient
    square = _BETA2 * square + (1 - _BETA2) * gradient * gradient
    weight = weight - lr * rate * mean / (Node("sqrt", square) + floor)
    return Formula(variables, [weight, mean, square])


_UPDATE = _update()
_SEPARATE = [Formula(_UPDATE.variables, [output]) for output in _UPDATE.outputs]


class StackedAdam:
    """torch's default Adam, with a learning rate that decays linearly to zero over `steps`."""

    def __init__(self, weights: Sequence[tuple[Tensor, Tensor]], steps: int) -> None:
        """Each weight comes with the learning rates that broadcast against it."""
        self.weights = [weight for weight, _ in weights]
        self._states = [
            (weight.detach(), torch.zeros_like(weight), torch.zeros_like(weight), lrs)
            for weight, lrs in weights
        ]
        self._steps, self._taken = steps, 0
        self._is_fused = uses_kernel(*self.weights)

    def step(self, loss: Tensor) -> None:
        """Compute the gradients of `loss`, and update the weights."""
        gradients = torch.autograd.grad(loss, self.weights, materialize_grads=True)
        decay = 1 - self._taken / self._steps
        self._taken += 1
        root = (1 - _BETA2**self._taken) ** 0.5
        scalars = decay * root / (1 - _BETA1**self._taken), _EPSILON * root
        for (*state, lrs), gradient in zip(self._states, gradients, strict=True):
            values = (*state, gradient, lrs, *scalars)
            if self._is_fused:
                launch_into(_UPDATE, values, state)
            else:
                updated = [pointwise(formula, *values) for formula in _SEPARATE]
                for old, new in zip(state, updated, strict=True):
                    old.copy_(new)
