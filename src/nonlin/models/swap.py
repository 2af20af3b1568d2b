"""`swap`: another activation in place of one that a model has."""

import copy
import fnmatch
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.activations.activation import Activation
from nonlin.activations.module import ActivationModule
from nonlin.activations.registry import get, names
from nonlin.display import Report, Table
from nonlin.formula import capture
from nonlin.models import patch
from nonlin.models.acceleration import _require_module
from nonlin.models.examiner import Examiner
from nonlin.models.inputs import Inputs
from nonlin.models.naming import name_of
from nonlin.models.preserving import preserved
from nonlin.models.redirection import Redirection, functions_named, identity_of, redirect
from nonlin.models.runner import Runner

Layers = str | Iterable[str] | Callable[[str], bool] | None
# Gated units whose activation is part of their name.
_GATED = {"glu": "sigmoid", "geglu": "gelu", "reglu": "relu", "swiglu": "silu"}


@dataclass(frozen=True)
class SwapReport(Report):
    """Where the activation changed and, if inputs were given, how far the outputs moved."""

    title = "nonlin swap"

    old: str
    new: str
    layers: list[str]
    # The norm of the outputs' change over the norm of the old outputs.
    relative_change: float | None = None
    largest_change: float | None = None

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def tables(self) -> list[Table]:
        notes = []
        if self.relative_change is not None:
            notes.append(
                f"The outputs moved by {self.relative_change:.2%} of their norm, "
                f"and by at most {self.largest_change:.3g}."
            )
        rows = [[layer or "(the model)"] for layer in self.layers]
        return [Table(f"{self.old} replaced by {self.new}", ["layer"], rows, notes)]


def swap(
    model: nn.Module,
    old: str | Activation | type[nn.Module],
    new: str | Activation | nn.Module,
    *,
    layers: Layers = None,
    inputs: object = None,
) -> SwapReport:
    """Replace an activation, in place. This changes what the model computes.

    Args:
        old: A name, a formula's text, an activation, or a class of module. Modules are matched by
            what they compute, and "gelu" covers its tanh form. Calls in a `forward` count too.
        new: Likewise, or a module, of which each place gets a copy.
        layers: Only these modules and their parts: names, patterns such as "encoder.*.mlp", or a
            test of the name.
        inputs: A tensor, a tuple or a dict on which to measure the change, in evaluation mode.
    """
    _require_module(model, "swap")
    search = _Search(old, new if isinstance(new, nn.Module) else get(new), _filter(layers))
    changes = list(search.changes(model, ""))
    if not changes:
        where = "" if layers is None else " in those layers"
        found = f" It has: {', '.join(sorted(search.others))}." if search.others else ""
        raise ValueError(f"The model has no {search.old_name} to replace{where}.{found}")
    before = None if inputs is None else _outputs(model, inputs)
    for _, change in changes:
        change()
    _leave_fast_paths(model, [path for path, _ in changes])
    moved = () if before is None else _distance(before, _outputs(model, inputs))
    new_name = repr(new) if isinstance(new, nn.Module) else get(new).name
    return SwapReport(search.old_name, new_name, [path for path, _ in changes], *moved)


class _Search:
    def __init__(self, old: Any, new: Activation | nn.Module, wanted: Callable[[str], bool]):
        self.old_class = old if isinstance(old, type) else None
        self.old_name = old.__name__ if self.old_class else get(old).name
        self.old = frozenset() if self.old_class else _forms_of(get(old))
        self.new, self.wanted = new, wanted
        self.template = new if isinstance(new, nn.Module) else new.module()
        self.examiner = Examiner()
        self.others: set[str] = set()
        # By the identity of the old module, so that what was shared stays shared.
        self.made: dict[int, nn.Module] = {}

    def changes(self, module: nn.Module, path: str) -> Iterator[tuple[str, Callable[[], None]]]:
        if isinstance(module, torch.jit.ScriptModule):
            raise TypeError(f"{path or 'The model'} is TorchScript, which cannot be changed.")
        called = {_GATED.get(word, word) for word in functions_named(module)}
        if self.wanted(path) and called & self.old:
            if isinstance(self.new, nn.Module):
                raise ValueError(
                    f"{path or 'The model'} calls {self.old_name} as a function, where a module "
                    "has no place. Give `new` as a name or a formula, or leave that layer out."
                )
            yield path, partial(redirect, module, Redirection(self.old, self.new))
        for name, held in [*vars(module).items(), *module._modules.items()]:
            inner = f"{path}.{name}" if path else name
            identity = self._identify(held)
            if identity is None and name in module._modules and held is not None:
                yield from self.changes(held, inner)
            elif identity in (*self.old, self.old_name) and self.wanted(inner):
                yield inner, partial(setattr, module, name, self._replacement(held, module))
            elif identity is not None:
                self.others.add(identity)

    def _identify(self, held: object) -> str | None:
        """The name of the activation that a module or a function is, if it is one."""
        if self.old_class is not None:
            return self.old_name if isinstance(held, self.old_class) else None
        if isinstance(held, Activation):
            return held.name if held.name in self.old else identity_of(held)
        if isinstance(held, ActivationModule):
            return self._identify(held.activation)
        if isinstance(held, nn.Module):
            return self._identify_module(held)
        function = getattr(held, "func", held)
        is_torchs = isinstance(function, FunctionType | BuiltinFunctionType) and (
            function.__module__ or ""
        ).startswith("torch")
        with suppress(ValueError, TypeError, RuntimeError):
            return name_of(capture(held).formula) if is_torchs else None  # type: ignore[arg-type]
        return None

    def _identify_module(self, module: nn.Module) -> str | None:
        cls = patch.original_class(module)
        if cls.__module__ == nn.ReLU.__module__:  # By name, so that any slope is leaky_relu.
            with suppress(ValueError):
                if (name := get(cls.__name__).name) in self.old:
                    return name
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            verdict = self.examiner.examine(module)
        found = verdict and verdict.formula
        return found if found and (found in names() or "x" in found) else None

    def _replacement(self, held: Any, parent: nn.Module) -> Any:
        if not isinstance(held, nn.Module) and not isinstance(self.new, nn.Module):
            return self.new
        if id(held) not in self.made:
            made = copy.deepcopy(self.template).train(getattr(held, "training", parent.training))
            weight = next(parent.parameters(), None)
            if weight is not None and weight.is_floating_point():
                made.to(weight.device, weight.dtype)
            # A caller may ignore the result of an activation that works in place.
            if getattr(held, "inplace", False) and isinstance(made, ActivationModule):
                made.inplace = True
            self.made[id(held)] = made
        return self.made[id(held)]


def _forms_of(activation: Activation) -> frozenset[str]:
    """Its name, and the names of what it computes under each choice of its options."""
    forms = {activation.name, identity_of(activation)}
    for choice in itertools.product(*activation.options.values()):
        options = dict(zip(activation.options, choice, strict=True))
        with suppress(ValueError, TypeError):
            forms.add(name_of(capture(partial(activation, **options)).formula))
    return frozenset(forms)


def _filter(layers: Layers) -> Callable[[str], bool]:
    if layers is None or callable(layers):
        return layers or (lambda path: True)
    patterns = [layers] if isinstance(layers, str) else list(layers)
    patterns += [f"{pattern}.*" for pattern in patterns]
    return lambda path: any(path == each or fnmatch.fnmatchcase(path, each) for each in patterns)


def _leave_fast_paths(model: nn.Module, changed: list[str]) -> None:
    """torch's fused encoder layer goes by a flag, and never calls its activation."""
    owners = {model.get_submodule(path.rpartition(".")[0]) for path in changed}
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer) and module in owners:
            module.activation_relu_or_gelu = 0
        if isinstance(module, nn.TransformerEncoder) and not owners.isdisjoint(module.layers):
            module.use_nested_tensor = False


def _outputs(model: nn.Module, inputs: object) -> Tensor:
    with preserved(model):
        outputs = Runner(model.eval(), Inputs.of(inputs)).infer()
    if not outputs:
        raise ValueError("The model returned no floating-point tensor to compare.")
    return torch.cat([output.flatten().cpu().double() for output in outputs])


def _distance(before: Tensor, after: Tensor) -> tuple[float, float]:
    change = torch.where(before == after, 0, after - before)
    return float(change.norm() / before.nan_to_num(0, 0, 0).norm()), float(change.abs().max())
