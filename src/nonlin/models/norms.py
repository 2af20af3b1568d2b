"""Recognising a LayerNorm or an RMSNorm over the last dimension, however it is written.

A forward made only of smooth operations, with no look at a value or a shape, is one analytic
function. If that agrees with a norm on random rows of all magnitudes, it is that norm.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from nonlin.activations.norms import layer_norm, rms_norm
from nonlin.models.specimen import make_specimen
from nonlin.models.verdict import Unsuitable

_REDUCTIONS = frozenset({"layer_norm", "rms_norm", "mean", "var", "var_mean", "sum"})
_ARITHMETIC = frozenset(
    {"add", "sub", "rsub", "mul", "div", "rdiv", "truediv", "pow", "square", "sqrt", "rsqrt"}
)
_CASTS = frozenset({"to", "float", "type", "type_as", "contiguous"})
_PLACEMENT = frozenset({"dtype", "device", "is_cuda"})

_ROW_SCALES = torch.logspace(-7, 2, 10, device="cpu")


@dataclass(frozen=True)
class Norm:
    """Which norm a module computes. `weight` and `bias` are the names of its parameters."""

    centred: bool
    eps: float | None
    weight: str | None = None
    bias: str | None = None
    # 1 where the weight is stored as w - 1.
    offset: float = 0.0
    # Whether the normalised value is rounded to the input's dtype before the weight is applied.
    round_first: bool = False

    @property
    def name(self) -> str:
        return "layer_norm" if self.centred else "rms_norm"

    def apply(self, x: Tensor, parameters: Mapping[Any, Any]) -> Tensor:
        shape, weight = x.shape[-1:], parameters.get(self.weight)
        if self.centred:
            return layer_norm(x, shape, weight, parameters.get(self.bias), self.eps or 0.0)
        return rms_norm(
            x, shape, weight, self.eps, offset=self.offset, round_first=self.round_first
        )


class _Recorder(TorchFunctionMode):
    """Notes the names of the operations that run, and the numbers that they are given."""

    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []
        self.numbers: dict[float, None] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__  # type: ignore[attr-defined]
        self.names.append(name.strip("_") if torch.is_grad_enabled() else "no_grad")
        self.numbers |= dict.fromkeys(v for v in (*args, *kwargs.values()) if type(v) is float)
        return func(*args, **kwargs)


def shaken_specimen(module: nn.Module) -> nn.Module:
    """A specimen with random parameters, since ones and zeros would not show their roles."""
    specimen, generator = make_specimen(module), torch.Generator().manual_seed(0)
    for parameter in specimen.parameters():
        parameter.normal_(generator=generator)
    return specimen


def find_norm(
    specimen: nn.Module, width: int, dtype: torch.dtype = torch.float32
) -> tuple[Norm, int] | None:
    """The norm that a shaken specimen computes for such rows, and in how many operations.

    It is None for a module that reduces nothing, and raises `Unsuitable` for one that does, but
    cannot be shown to be a norm.
    """
    parameters = dict(specimen.named_parameters(recurse=False))
    generator = torch.Generator().manual_seed(1)
    rows = torch.randn(2, len(_ROW_SCALES), width, generator=generator, device="cpu")
    rows = ((rows + 0.5) * _ROW_SCALES[:, None]).to(dtype)
    probes = [rows, rows[0], rows[None]]

    recorder = _Recorder()
    try:
        given = [probe.clone() for probe in probes]
        with recorder:
            expected = [specimen.forward(x) for x in given]
    except (RuntimeError, ValueError, IndexError, AssertionError):
        if _REDUCTIONS.isdisjoint(recorder.names):
            return None
        raise Unsuitable("it does not normalise the last dimension alone") from None
    if _REDUCTIONS.isdisjoint(recorder.names):
        return None
    if others := set(recorder.names) - _REDUCTIONS - _ARITHMETIC - _CASTS - _PLACEMENT:
        raise Unsuitable(f"it is not a plain norm: it uses {', '.join(sorted(others))}")
    # FSDP1 and pruning make a weight a plain attribute. While it is all ones, no probe shows it.
    if any(isinstance(held, Tensor) for held in (*vars(specimen).values(), *specimen.buffers())):
        raise Unsuitable("it is not a plain norm: it holds a tensor that is no parameter")

    # A wider result still shows the odd value that was rounded the other way on its way there.
    tolerance = max(2e-6, 2 * torch.finfo(expected[0].dtype).eps, torch.finfo(dtype).eps / 32)
    errors = {
        norm: _error(norm, parameters, probes, expected)
        for norm in _candidates(list(parameters), list(recorder.numbers))
    }
    best = min(errors, key=errors.__getitem__, default=None)
    is_close = best is not None and errors[best] <= tolerance
    if best is None or not is_close or not all(map(torch.equal, given, probes)):
        raise Unsuitable("it equals neither LayerNorm nor RMSNorm over the last dimension")
    passes = sum(name in _REDUCTIONS | _ARITHMETIC for name in recorder.names) // len(probes)
    # On the CPU, torch's rms_norm is itself several operations.
    return best, passes + 5 * ("rms_norm" in recorder.names)


def width_of(module: nn.Module) -> int:
    """The length of row that the module expects, or any length if it shows none."""
    for parameter in module.parameters(recurse=False):
        return parameter.numel()
    shape = getattr(module, "normalized_shape", None)
    return shape[-1] if isinstance(shape, tuple | list) and shape else 24


def _candidates(names: list[str], numbers: list[float]) -> Iterator[Norm]:
    for eps, roles in itertools.product([*numbers, None], itertools.permutations(names)):
        weight, bias, *_ = *roles, None, None
        if len(roles) <= 2:
            yield Norm(True, eps, weight, bias)
        if len(roles) <= 1:
            for offset, round_first in itertools.product((0.0, 1.0), (False, True)):
                if weight or not offset:
                    yield Norm(False, eps, weight, None, offset, round_first)


def _error(
    norm: Norm, parameters: Mapping[str, Tensor], probes: list[Tensor], expected: list[Tensor]
) -> float:
    """The relative error of each row, in the mean over the rows of the worst probe."""
    errors = []
    for x, wanted in zip(probes, expected, strict=True):
        try:
            result = norm.apply(x, parameters)
        except (RuntimeError, ValueError):  # Such as a mix of dtypes that torch refuses.
            return torch.inf
        if (result.shape, result.dtype) != (wanted.shape, wanted.dtype):
            return torch.inf
        distance = (result.double() - wanted.double()).norm(dim=-1)
        errors.append((distance / (wanted.double().norm(dim=-1) + 1e-30)).mean().item())
    return torch.tensor(errors, device="cpu").nan_to_num(torch.inf).max().item()
