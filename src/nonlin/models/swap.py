"""`swap`: replacing one of a model's activations by another."""

import fnmatch
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from nonlin.activations.activation import Activation
from nonlin.activations.registry import get
from nonlin.display import Report, Table
from nonlin.models.acceleration import require_module
from nonlin.models.swap_places import disable_fast_paths
from nonlin.models.swap_saving import clear_source_name, owners_of, update_config
from nonlin.models.swap_search import Search
from nonlin.workloads.inputs import Inputs
from nonlin.workloads.preserving import preserved, undone_on_error
from nonlin.workloads.runner import Runner

type Layers = str | Iterable[str] | Callable[[str], bool] | None


@dataclass(frozen=True)
class SwapReport(Report):
    """The layers that changed and, if inputs were given, how much the outputs changed."""

    title = "nonlin swap"

    old: str
    new: str
    layers: list[str]
    # The norm of the change in the outputs, divided by the norm of the old outputs.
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

    A transformers model keeps the swap through `save_pretrained`. If its config cannot name the
    new activation, only `nonlin.from_pretrained` loads it.

    Args:
        old: A name, a formula's text, an activation, or a class of module. Modules are matched by
            what they compute, and "gelu" covers its tanh form. Calls in a `forward` count too.
        new: A name, a formula's text, an activation, or a module, which is copied for each place.
        layers: Swap only in these modules and their submodules: names, patterns such as
            "encoder.*.mlp", or a predicate on the name.
        inputs: A tensor, a tuple or a dict on which to measure the change, in evaluation mode.
    """
    require_module(model, "swap")
    search = Search(old, new if isinstance(new, nn.Module) else get(new), _filter(layers))
    changes = list(search.changes(model, ""))
    if not changes:
        where = "" if layers is None else " in those layers"
        found = f" It has: {', '.join(sorted(search.others))}." if search.others else ""
        raise ValueError(f"The model has no {search.old_name} to replace{where}.{found}")
    before = None if inputs is None else _outputs(model, inputs)
    owners = owners_of({change.args[0] for _, change in changes})
    with undone_on_error(nn.ModuleList([model, *owners])):
        for _, change in changes:
            change()
        disable_fast_paths(model, [path for path, _ in changes])
        moved = () if before is None else _distance(before, _outputs(model, inputs))
        for owner in owners:
            update_config(owner)
    for owner in owners:
        clear_source_name(owner)
    new_name = repr(new) if isinstance(new, nn.Module) else get(new).name
    return SwapReport(search.old_name, new_name, [path for path, _ in changes], *moved)


def _filter(layers: Layers) -> Callable[[str], bool]:
    if layers is None or callable(layers):
        return layers or (lambda path: True)
    patterns = [layers] if isinstance(layers, str) else list(layers)
    patterns += [f"{pattern}.*" for pattern in patterns]
    return lambda path: any(path == each or fnmatch.fnmatchcase(path, each) for each in patterns)


def _outputs(model: nn.Module, inputs: object) -> Tensor:
    with preserved(model):
        outputs = Runner(model.eval(), Inputs.of(inputs)).infer()
    if not outputs:
        raise ValueError("The model returned no floating-point tensor to compare.")
    return torch.cat([output.flatten().cpu().double() for output in outputs])


def _distance(before: Tensor, after: Tensor) -> tuple[float, float]:
    change = torch.where(before == after, 0, after - before)
    return float(change.norm() / before.nan_to_num(0, 0, 0).norm()), float(change.abs().max())
