"""Subclasses for the built-ins that copy a special behaviour of torch's, beyond their formula."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import is_tensor_like

from nonlin.activations.registry import BuiltIn
from nonlin.formula import Formula, FormulaError
from nonlin.formula.traced import Traced
from nonlin.kernels.plain import SIXTEEN_BIT
from nonlin.ops import uses_kernel
from nonlin.ops.dispatch_cache import PreparedCall, run_prepared

# An output this large gets newly mapped memory, which a kernel fills twice as fast on huge pages.
_FRESH_ELEMENTS = 2**23

_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "identity": torch.clone,
    "relu": torch.relu,
    "relu6": F.relu6,
    "hardtanh": F.hardtanh,
    "leaky_relu": F.leaky_relu,
    "threshold": torch.threshold,
    "hardshrink": F.hardshrink,
    "softshrink": F.softshrink,
}
# torch's other functions have no in-place form, or one whose backward reads the output and can
# raise.
_IN_PLACE_IN_TORCH: dict[str, Callable[..., Tensor]] = {
    "relu": torch.relu_,
    "relu6": lambda x: F.relu6(x, inplace=True),
    "hardtanh": F.hardtanh_,
}


class ExactInTorch[**P](BuiltIn[P]):
    """Calls torch's function where that is exact and memory-bound, as in float32 on the CPU.

    A kernel is no faster there, while torch's backward needs no Python and traces as one operation.
    """

    def _prepare(
        self, dim: int | None, inplace: bool, /, input: Any, *args: Any, **kwargs: Any
    ) -> Any:
        forms, values, inplace = self._bind(args, kwargs, inplace)
        function = (_IN_PLACE_IN_TORCH if inplace else _IN_TORCH).get(self.name)
        if function and _is_memory_bound(input) and all(map(_is_float32_number, values)):
            if not uses_kernel(input):
                return function(input, *values)
            if input.requires_grad:
                return PreparedCall(
                    lambda tensors, numbers: function(*tensors, *numbers), [input], values
                )
        return self._apply(forms.value, dim, inplace, input, *values)


class Threshold[**P](ExactInTorch[P]):
    """On a GPU, though not on the CPU, torch rounds the threshold to a 16-bit input's dtype."""

    def _apply(
        self, formula: Formula, dim: int | None, inplace: bool, input: Any, *values: Any
    ) -> Any:
        limit, value = values
        is_narrow = isinstance(input, Tensor) and input.dtype in SIXTEEN_BIT
        if is_narrow and input.is_cuda and type(limit) is float and uses_kernel():
            limit = torch.tensor(limit, dtype=input.dtype, device="cpu").item()
        return super()._apply(formula, dim, inplace, input, limit, value)


def _is_memory_bound(x: Any) -> bool:
    is_plain = type(x) is Tensor and not torch.compiler.is_compiling()
    return is_plain and x.dtype is torch.float32 and x.is_cpu and torch.numel(x) < _FRESH_ELEMENTS


def _is_float32_number(value: Any) -> bool:
    """Whether torch accepts this number. It rejects a finite one that overflows float32."""
    return type(value) is float and not torch.finfo(torch.float32).max < abs(value) < math.inf


class PerChannel[**P](BuiltIn[P]):
    """torch's rules for PReLU: a vector lies along dimension 1, and autocast lowers the dtype."""

    def _apply(
        self, formula: Formula, dim: int | None, inplace: bool, input: Any, *values: Any
    ) -> Any:
        if not isinstance(input, Tensor) or inplace or not _is_autocast(input):
            return super()._apply(formula, dim, inplace, input, *values)
        # A later call may differ in autocast's dtype alone, so this call must not be cached.
        return run_prepared(super()._apply(formula, dim, False, *map(_autocast, (input, *values))))

    def _shaped(self, value: Any, input: Any, dim: int | None) -> Any:
        value = super()._shaped(value, input, dim)
        return (
            _along_channels(value, input) if isinstance(value, Tensor | torch.fx.Proxy) else value
        )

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


def _is_autocast(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def _autocast(value: Any) -> Any:
    if not isinstance(value, Tensor) or value.dtype == torch.float64 or not _is_autocast(value):
        return value
    return value.to(torch.get_autocast_dtype(value.device.type))


class RandomInTraining[**P](BuiltIn[P]):
    """rrelu calls torch's function in training, so that a seed gives torch's random slopes."""

    def _prepare(
        self, dim: int | None, inplace: bool, /, input: Any, *args: Any, **kwargs: Any
    ) -> Any:
        forms, values, inplace = self._bind(args, kwargs, inplace)
        if not (args[2] if len(args) > 2 else kwargs.get("training")):
            return self._apply(forms.value, dim, inplace, input, *values)
        if isinstance(input, Traced):
            raise FormulaError("It draws random numbers, as rrelu does in training.")
        if not is_tensor_like(input):
            raise TypeError("rrelu draws random slopes in training, for which it needs a tensor.")
        lower, upper = values or self.defaults.values()
        return F.rrelu(input, lower, upper, True, inplace)  # type: ignore[arg-type]

    def bound(self, *args: Any, **kwargs: Any) -> None:
        return None


class WidenedByAutocast[**P](BuiltIn[P]):
    """On a GPU, though not on the CPU, torch's autocast runs softplus in float32."""

    def _prepare(
        self, dim: int | None, inplace: bool, /, input: Any, *args: Any, **kwargs: Any
    ) -> Any:
        is_widened = isinstance(input, Tensor) and input.is_cuda and _is_autocast(input)
        if is_widened and not self._bind(args, kwargs, inplace).inplace:
            input = input.to(torch.promote_types(input.dtype, torch.float32))
        return super()._prepare(dim, inplace, input, *args, **kwargs)
