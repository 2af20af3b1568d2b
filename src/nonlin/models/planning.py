"""Deciding what to do with each module of a model: first the leaves, then the blocks."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from nonlin.formula import Formula
from nonlin.formula.silence import silent_range
from nonlin.models import patch, thresholds
from nonlin.models.block import Block
from nonlin.models.calls import functions_called
from nonlin.models.examiner import Examiner
from nonlin.models.feed_forward import find_feed_forward, holds_matrix
from nonlin.models.naming import name_of
from nonlin.models.settings import Settings
from nonlin.models.sparse import Skipping, SkippingActivation, formula_of, has_plain_projections
from nonlin.models.specimen import make_specimen, without_consequences
from nonlin.models.verdict import Verdict
from nonlin.nn import FeedForward

# The fewest weights in a projection that could gain from skipping.
_SMALLEST_SKIPPING = 2**14


@dataclass(eq=False)
class Place:
    """A module, where it was first met, and what is to become of it."""

    path: str
    module: nn.Module
    parent: "Place | None"
    verdict: Verdict | None = None
    children: dict[str, "Place"] = field(default_factory=dict)

    @property
    def patch(self) -> patch.Patch | None:
        return None if self.verdict is None else self.verdict.patch

    def lineage(self) -> Iterator["Place"]:
        """The place itself, then each one that encloses it."""
        place: Place | None = self
        while place is not None:
            yield place
            place = place.parent


def plan(model: nn.Module, dropout: bool) -> list[Place]:
    """Each module once, parents first. The parts of a module that is fused whole are skipped."""
    # The probes need autograd and plain float32, whatever the caller has switched on.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        warnings.catch_warnings(action="ignore"),
    ):
        places = _examine_leaves(model, Examiner(dropout))
        for place in places:
            is_known = place.verdict is not None and (place.patch or place.verdict.formula)
            if not is_known and _can_be_block(place.module):
                _plan_gate(place)
                _plan_functions(place, dropout)
                _plan_skipping(place)
        for place in _layers(places):
            _extend(place, None, "recomputes kernel results in backward", recomputes=True)
    return places


def _examine_leaves(model: nn.Module, examiner: Examiner) -> list[Place]:
    places: dict[int, Place] = {}
    pending: list[tuple[Place | None, str, nn.Module]] = [(None, "", model)]
    while pending:
        parent, name, module = pending.pop()
        if id(module) not in places:
            path = f"{parent.path}.{name}" if parent and parent.path else name
            place = places[id(module)] = Place(path, module, parent, examiner.examine(module))
            if place.patch is None:
                pending += reversed([(place, *child) for child in module.named_children()])
        if parent is not None:
            parent.children[name] = places[id(module)]
    return list(places.values())


def _can_be_block(module: nn.Module) -> bool:
    if patch.obstacle(module) or isinstance(module, torch.jit.ScriptModule):
        return False
    return patch.original_class(module).forward is not nn.Module.forward


def _extend(place: Place, formula: str | None, reason: str, **parts: object) -> None:
    """Add a part to the place's block patch, and its words to the verdict."""
    block = place.patch
    if place.verdict is not None and isinstance(block, Block):
        formula, reason = place.verdict.formula or formula, f"{place.verdict.reason}; {reason}"
    else:
        block = Block(thresholds.BLOCK)
    place.verdict = Verdict(formula, reason, replace(block, **parts))  # type: ignore[arg-type]


def _plan_gate(place: Place) -> None:
    verdicts = {name: child.verdict for name, child in place.children.items() if child.verdict}
    activations = {name: verdict for name, verdict in verdicts.items() if verdict.as_gate}
    block = find_feed_forward(place.module, activations)
    if block is None or block.gate is None:
        return
    if isinstance(block.activation, str):
        verdict = activations[block.activation]
        name = verdict.formula
        if verdict.patch is None:
            as_gate = Verdict(name, "only together with its product", verdict.as_gate)
            place.children[block.activation].verdict = replace(as_gate, as_gate=verdict.as_gate)
    else:
        name = block.activation.__name__
    # Adapters may replace its projections later, and that makes no difference to the gate.
    settings = replace(Settings.of(place.module), children=())
    reason = "activation and product in one pass"
    _extend(place, f"gated {name}", reason, gate=block.activation, settings=settings)


def _plan_functions(place: Place, dropout: bool) -> None:
    # Such a module hands everything to one function of torch's, whose inside cannot be seen.
    if patch.original_class(place.module).forward is nn.MultiheadAttention.forward:
        return
    if functions := tuple(functions_called(place.module, dropout)):
        reason = "kernels for its function calls, in training"
        _extend(place, ", ".join(functions), reason, functions=functions)


def _plan_skipping(place: Place) -> None:
    module, children = place.module, place.children
    layers = [each for each in module.children() if type(each) is nn.Linear]
    is_large = any(each.in_features * each.out_features >= _SMALLEST_SKIPPING for each in layers)
    if not is_large or isinstance(module, FeedForward):  # That one skips by itself.
        return
    formulas = {name: each for name, child in children.items() if (each := _silent_formula(child))}
    block = find_feed_forward(module, formulas)
    if block is None or not has_plain_projections(module, block):
        return
    activation, dropout = block.activation, block.dropout
    formula = formulas[activation] if isinstance(activation, str) else formula_of(activation)
    if formula is None or silent_range(formula) is None:
        return
    if isinstance(activation, str):
        _open_for_skipping(children[activation])
    if isinstance(dropout, str):
        drops = children[dropout].patch is not None
    else:
        drops = isinstance(place.patch, Block) and "dropout" in place.patch.functions
        if "dropout" not in functions_called(module, dropout=True):  # It has no rate to pass.
            block = replace(block, dropout=None)
    reason = "skips silent units on the CPU, when few are active"
    _extend(place, f"sparse {name_of(formula)}", reason, skipping=Skipping(block, formula, drops))


def _silent_formula(place: Place) -> Formula | None:
    """The formula of an activation that is silent somewhere, and has no backward of its own."""
    module, verdict = place.module, place.verdict
    if verdict is None or verdict.formula is None or module._modules or patch.obstacle(module):
        return None
    if verdict.as_gate is None and not Settings.of(module).decide_the_formula():
        return None
    specimen = make_specimen(module)
    with without_consequences(specimen):
        formula = formula_of(specimen.forward)
    return formula if formula is not None and silent_range(formula) else None


def _open_for_skipping(place: Place) -> None:
    verdict, usual = place.verdict, place.patch
    if verdict is not None and not isinstance(usual, SkippingActivation):  # Blocks may share it.
        reason = verdict.reason if usual else "only together with its projections"
        opened = SkippingActivation(usual, usual.min_elements if usual else thresholds.BLOCK)
        place.verdict = replace(verdict, reason=reason, patch=opened)


def _layers(places: list[Place]) -> list[Place]:
    """The modules after whose forward the saved tensors are searched.

    Each is to hold both a kernel and the projection that saves its result, and to be small, so that
    memory is given up early. An item of a list usually is. Failing one, the largest will do.
    """
    changed = [place for place in places if place.patch is not None]
    around = {outer for place in changed for outer in place.lineage()}
    able = {
        place
        for place in around
        if (place.patch is None or isinstance(place.patch, Block))
        and _can_be_block(place.module)
        and holds_matrix(place.module)
    }
    listed = {place for place in able if _is_listed(place)}
    nearest = {place: next(filter(listed.__contains__, place.lineage()), None) for place in changed}
    layers = {layer for layer in nearest.values() if layer is not None}
    free = able - {outer for layer in layers for outer in layer.lineage()}
    for place in changed:
        if nearest[place] is None:
            layers.update([outer for outer in place.lineage() if outer in free][-1:])
    return [place for place in places if place in layers]


def _is_listed(place: Place) -> bool:
    lists = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
    return place.parent is not None and isinstance(place.parent.module, lists)
