"""Built-ins whose calls follow a rule of torch's beyond their formula."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import is_tensor_like

from nonlin.activations.activation import P
from nonlin.activations.registry import BuiltIn
from nonlin.formula import Formula, FormulaError
from nonlin.formula.traced import Traced

# From here on an output is fresh memory, which a kernel fills in half the time on huge pages.
_FRESH_ELEMENTS = 2**23


class ExactInTorch(BuiltIn[P]):
    """torch gives these very bits in one pass. In float32 on the CPU that pass is as fast as
    memory, so a kernel would only add the cost of reaching it."""

    def __call__(self, input: Any, *args: Any, inplace: Any = False, **kwargs: Any) -> Any:
        if (
            type(input) is Tensor
            and input.dtype is torch.float32
            and not torch.compiler.is_compiling()
            and input.is_cpu
            and torch.numel(input) < _FRESH_ELEMENTS
            and not kwargs
            and tuple(map(type, args)) in self._float_calls
        ):
            if not inplace:
                return getattr(F, self.name, torch.clone)(input, *args)
            if self.name in ("relu", "relu6", "hardtanh"):
                return getattr(F, self.name)(input, *args, inplace=True)
        return super().__call__(input, *args, inplace=inplace, **kwargs)


class PerChannel(BuiltIn[P]):
    """torch's rules for PReLU: a vector lies along dimension 1, and autocast lowers the dtype."""

    def _apply(self, formula: Formula, input: Any, values: list[Any], inplace: bool) -> Any:
        (weight,) = values
        if isinstance(weight, Tensor | torch.fx.Proxy):
            weight = _along_channels(weight, input)
        if isinstance(input, Tensor) and not inplace:
            input, weight = _autocast(input), _autocast(weight)
        return super()._apply(formula, input, [weight], inplace)

    def bound(self, *args: Any, **kwargs: Any) -> None:
        return None


@torch.fx.wrap
def _along_channels(weight: Any, input: Any) -> Tensor:
    if weight.numel() == 1:
        return weight.reshape(())
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.shape == (channels,):
        return weight.reshape(-1, *[1] * (input.ndim - 2))
    if weight.ndim == input.ndim > 1 and weight.numel() in weight.shape:
        return weight
    raise ValueError(
        f"prelu needs one weight, or one for each of the {channels} channels in dimension 1, "
        f"but got a weight of shape {tuple(weight.shape)}."
    )


def _autocast(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.dtype == torch.float64 or value.is_meta:
        return value
    device = value.device.type
    return (
        value.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else value
    )


class RandomInTraining(BuiltIn[P]):
    """The slopes in training are torch's own draws, so that a seed gives torch's result."""

    def __call__(self, input: Any, *args: Any, inplace: Any = False, **kwargs: Any) -> Any:
        _, values, positional_inplace = self._bind(args, kwargs)
        if not (args[2] if len(args) > 2 else kwargs.get("training")):
            return super().__call__(input, *args, inplace=inplace, **kwargs)
        if isinstance(input, Traced):
            raise FormulaError("It draws random numbers, as rrelu does in training.")
        if not is_tensor_like(input):
            raise TypeError("rrelu draws random slopes in training, for which it needs a tensor.")
        lower, upper = values or self._usual_values
        return F.rrelu(input, lower, upper, True, inplace or positional_inplace)

    def bound(self, *args: Any, **kwargs: Any) -> None:
        return None


class WidenedByAutocast(BuiltIn[P]):
    """On a GPU, though not on the CPU, torch's autocast runs softplus in float32."""

    def __call__(self, input: Any, *args: Any, inplace: Any = False, **kwargs: Any) -> Any:
        is_on_gpu = isinstance(input, Tensor) and input.is_cuda
        if is_on_gpu and not inplace and torch.is_autocast_enabled("cuda"):
            input = input.to(torch.promote_types(input.dtype, torch.float32))
        return super().__call__(input, *args, inplace=inplace, **kwargs)
