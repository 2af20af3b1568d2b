"""Whether two models give the same outputs and gradients."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nonlin.workloads.runner import Runner, float_tensors, loss_of

# Rounding moves a float32 model's outputs by about 1e-6. A gradient also jumps wherever rounding
# carries a unit across a kink.
_TOLERANCES = {"loss": 1e-4, "outputs": 1e-4, "gradients": 5e-3}
# In 16 bits, the accelerated model may be this many times as far from float32 as the original is:
# in all tensors together, and in any one.
_MARGIN, _MARGIN_FOR_ONE = 1.5, 3
# A loss is one number, so in 16 bits the original's may be exact by luck. Allow one rounding.
_TOLERANCES_IN_16_BITS = _TOLERANCES | {"loss": 2**-8}

type Results = dict[str, list[Tensor]]


@dataclass(frozen=True)
class Agreement:
    """A relative Euclidean distance from the original or, in 16 bits, from float32."""

    difference: float
    tolerance: float

    @property
    def holds(self) -> bool:
        return self.difference <= self.tolerance


def results_of(runner: Runner) -> Results:
    """The loss, all outputs with and without autograd, and gradients, in evaluation mode."""
    gpus = {parameter.device.index for parameter in runner.parameters if parameter.is_cuda}
    with torch.random.fork_rng(devices=gpus), torch.enable_grad():
        torch.manual_seed(0)
        inferred = runner.infer()
        output = runner.call(training=False)
        loss = loss_of(output)
        # The logits are read after backward, so that the gradients are those of a real step.
        gradients = runner.backward(loss or list(float_tensors(output)))
        outputs = [tensor.detach() for tensor in float_tensors(output)]
    if not outputs:
        raise ValueError("it returns no floating-point tensor to compare")
    losses = [each.detach() for each in loss]
    return {"loss": losses, "outputs": inferred + outputs, "gradients": gradients}


def float32_results_of(runner: Runner) -> Results:
    return results_of(Runner(copy.deepcopy(runner.model).float(), runner.inputs.map(Tensor.float)))


def compare(results: Results, original: Results, exact: Results | None) -> dict[str, Agreement]:
    """The agreement of the outputs and, if there are any, of the loss and the gradients.

    Two 16-bit runs differ by their rounding, so each is judged against the `exact` float32 one.
    """
    found = {}
    for name, tolerance in (_TOLERANCES if exact is None else _TOLERANCES_IN_16_BITS).items():
        if exact is None and (original[name] or results[name]):
            found[name] = Agreement(max(_differences(results[name], original[name])), tolerance)
        elif exact is not None and (exact[name] or results[name]):
            ours, theirs = (_differences(each[name], exact[name]) for each in (results, original))
            found[name] = _agreement_in_16_bits(ours, theirs, tolerance)
    return found


def _agreement_in_16_bits(ours: list[float], theirs: list[float], tolerance: float) -> Agreement:
    """The agreement of all tensors together, or of the first single tensor that fails."""
    singles = [
        Agreement(own, tolerance + _MARGIN_FOR_ONE * max(other, theirs[0]))
        for own, other in zip(ours[1:], theirs[1:], strict=False)
    ]
    together = Agreement(ours[0], tolerance + _MARGIN * theirs[0])
    return next((each for each in singles if not each.holds), together)


def _differences(results: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    """The relative difference of all tensors together, then of each. NaN and inf must match."""
    if [tensor.shape for tensor in results] != [tensor.shape for tensor in expected]:
        return [math.inf]
    errors, sizes = zip(*map(_norms, results, expected), strict=True)
    # Some gradients are zero apart from rounding, such as that of attention's key bias.
    floor = max(1e-3 * max(sizes), 1e-30)
    pairs = [(math.hypot(*errors), math.hypot(*sizes)), *zip(errors, sizes, strict=True)]
    return [error / max(size, floor) for error, size in pairs]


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
