"""Whether two models give the same outputs and gradients."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nonlin.models.runner import Runner

# Rounding moves a float32 model's outputs by about 1e-6. A gradient also jumps wherever rounding
# carries a unit across a kink.
_TOLERANCES = {"outputs": 1e-4, "gradients": 5e-3}
# Two 16-bit runs each have their own rounding error, and the worst tensor's varies about twofold.
_ROUNDING_MARGIN = 4

Results = dict[str, list[Tensor]]


@dataclass(frozen=True)
class Agreement:
    """The largest relative difference of any one tensor, in the Euclidean norm."""

    difference: float
    tolerance: float

    @property
    def holds(self) -> bool:
        return self.difference <= self.tolerance


def results_of(runner: Runner) -> Results:
    """Outputs, with and without autograd, and gradients: in evaluation mode, from a fixed seed."""
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        inferred = runner.infer()
        outputs = runner.forward(training=False)
        gradients = runner.backward(outputs)
    if not outputs:
        raise ValueError("it returns no floating-point tensor to compare")
    return {"outputs": inferred + [output.detach() for output in outputs], "gradients": gradients}


def tolerances_for(runner: Runner, results: Results, dtype: torch.dtype) -> dict[str, float]:
    """In 16 bits these allow for the model's own distance from its float32 results."""
    if dtype.itemsize >= 4:
        return dict(_TOLERANCES)
    precise = Runner(copy.deepcopy(runner.model).float(), runner.inputs.map(Tensor.float))
    exact = results_of(precise)
    return {
        name: tolerance + _ROUNDING_MARGIN * relative_difference(results[name], exact[name])
        for name, tolerance in _TOLERANCES.items()
    }


def compare(
    results: Results, expected: Results, tolerances: dict[str, float]
) -> dict[str, Agreement]:
    """The agreement of the outputs and, if there are any, of the gradients."""
    return {
        name: Agreement(relative_difference(results[name], expected[name]), tolerances[name])
        for name in expected
        if expected[name] or results[name]
    }


def relative_difference(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest over the pairs of tensors. Where one is not finite, the other must equal it."""
    if [tensor.shape for tensor in results] != [tensor.shape for tensor in expected]:
        return math.inf
    norms = [_norms(*pair) for pair in zip(results, expected, strict=True)]
    # Some gradients are zero but for rounding, such as that of attention's key bias.
    floor = 1e-3 * max((size for _, size in norms), default=0.0)
    return max((error / max(size, floor, 1e-30) for error, size in norms), default=0.0)


def _norms(result: Tensor, expected: Tensor) -> tuple[float, float]:
    """The norm of the difference, and that of the expected tensor."""
    result, expected = result.to_dense().float(), expected.to_dense().float()
    error, size = torch.dist(result, expected).item(), expected.norm().item()
    if math.isfinite(error + size):
        return error, size
    finite = expected.isfinite()
    same_elsewhere = torch.allclose(result[~finite], expected[~finite], equal_nan=True)
    if not same_elsewhere or not result[finite].isfinite().all():
        return math.inf, 0.0
    result, expected = result[finite].double(), expected[finite].double()
    return torch.dist(result, expected).item(), expected.norm().item()
