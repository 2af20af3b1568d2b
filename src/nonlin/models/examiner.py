"""Deciding for one module whether a kernel would compute the same, and whether it would gain."""

import inspect
import re
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from nonlin.formula import Capture, Formula, FormulaError, capture
from nonlin.models.fused import FusedActivation
from nonlin.models.naming import name_of
from nonlin.models.patch import original_class
from nonlin.models.probing import Behaviour, observe
from nonlin.models.settings import Settings
from nonlin.models.specimen import (
    Unsuitable,
    could_be_activation,
    make_specimen,
    without_consequences,
)

# Below these sizes the way to the kernel costs more than the kernel saves.
MIN_ELEMENTS = 2**16
MIN_ELEMENTS_TRACED_ONE_PASS = 2**18

# A formula that calls only these is as fast in torch as memory allows, if it takes one pass.
_CHEAP_FUNCTIONS = frozenset({"abs", "clamp", "maximum", "minimum", "relu", "where"})

Layout = tuple[int, ...]


@dataclass(frozen=True)
class Verdict:
    """The patch for a module, if it gets one, and the words for the report."""

    formula: str | None
    reason: str
    patch: FusedActivation | None = None


class Examiner:
    """Examines modules one after another, and probes each distinct kind once."""

    def __init__(self) -> None:
        self._behaviours: dict[tuple[object, ...], Behaviour] = {}

    def examine(self, module: nn.Module) -> Verdict | None:
        """The verdict, or None for a module that is plainly something other than an activation."""
        if not could_be_activation(module) or not _takes_one_argument(module):
            return None
        try:
            return self._examine(module)
        except (
            Exception
        ) as error:  # Someone else's code ran on a traced value: it may raise anything.
            if any(True for _ in module.children()):
                return None
            return Verdict(None, _explain(error))

    def _examine(self, module: nn.Module) -> Verdict:
        specimen = make_specimen(module)
        captured, layout = _trace_in_both_modes(specimen)
        formula, settings = captured.formula, Settings.of(module)
        name = name_of(formula)
        if "forward" in vars(module):
            return Verdict(name, "it has a forward of its own, which hides its class's")
        if is_parametrized(module):
            return Verdict(name, "it is parametrized, which has replaced its class already")
        if formula.size == 0:
            return Verdict(name, "it computes nothing")

        kind = (formula, captured.inplace, settings, layout)
        if kind not in self._behaviours:
            with without_consequences(specimen):
                self._behaviours[kind] = observe(specimen, layout)
        behaviour = self._behaviours[kind]
        if behaviour.passes <= 1 and _is_cheap(formula):
            return Verdict(name, "torch already does it in one pass, as fast as memory allows")

        obstacle = _obstacle_to_training(captured, behaviour)
        traced_one_pass = behaviour.passes <= 1 and not settings.decide_the_formula()
        min_elements = MIN_ELEMENTS_TRACED_ONE_PASS if traced_one_pass else MIN_ELEMENTS
        patch = FusedActivation(formula, captured.inplace, settings, min_elements, not obstacle)
        gain = f"one pass for {behaviour.passes}" if behaviour.passes > 1 else "a faster kernel"
        return Verdict(name, f"{gain}; {obstacle}" if obstacle else gain, patch)


def _takes_one_argument(module: nn.Module) -> bool:
    forward = original_class(module).forward
    if forward is nn.Module.forward or isinstance(module, nn.Sequential):
        return False
    try:
        inspect.signature(forward).bind(module, None)
    except (TypeError, ValueError):
        return False
    return True


def _trace_in_both_modes(specimen: nn.Module) -> tuple[Capture, Layout]:
    specimen.eval()
    with without_consequences(specimen):
        captured, layout = _trace(specimen)
    specimen.train()
    with without_consequences(specimen):
        try:
            in_training = capture(specimen.forward, like=_example(layout))
        except FormulaError:
            specimen.forward(_example(layout))  # Randomness, the usual cause, shows only for real.
            raise
    if (in_training.formula, in_training.inplace) != (captured.formula, captured.inplace):
        raise Unsuitable("it computes one thing in training and another in evaluation")
    return captured, layout


def _trace(specimen: nn.Module) -> tuple[Capture, Layout]:
    """The module's formula, and a shape of input that its per-channel tensors fit."""
    errors = []
    for layout in _layouts(specimen):
        example = _example(layout)
        try:
            captured = capture(specimen.forward, like=example)
            for tensor in captured.tensors:
                tensor.expand_as(example)
        except (RuntimeError, ValueError, IndexError, AssertionError) as error:
            errors.append(error)
        else:
            return captured, layout
    raise errors[0]


def _layouts(specimen: nn.Module) -> Iterator[Layout]:
    tensors = [*specimen.parameters(), *specimen.buffers(), *vars(specimen).values()]
    sizes = [tensor.numel() for tensor in tensors if isinstance(tensor, torch.Tensor)]
    channels = max(sizes, default=1)
    for trailing in range(4 if sizes else 1):
        yield (-1, channels, *[1] * trailing)
    if sizes:
        yield from ((-1, 1, channels), (-1, 1, 1, channels))


def _example(layout: Layout) -> torch.Tensor:
    shape = [2 if length == -1 else length for length in layout]
    return torch.full(shape, -1.0, dtype=torch.float32, device="cpu")


def _is_cheap(formula: Formula) -> bool:
    return _CHEAP_FUNCTIONS.issuperset(re.findall(r"(\w+)\(", formula.text))


def _obstacle_to_training(captured: Capture, behaviour: Behaviour) -> str | None:
    """Why the kernel is kept for calls that need no gradient, if it is."""
    if not behaviour.plain_gradient:
        return "it has a backward of its own"
    reads = captured.formula.backward_reads
    # An intermediate is held for this module alone. Its input or output may be held anyway.
    if reads == "nothing" or reads in behaviour.saves or "intermediate" in behaviour.saves:
        return None
    return f"in training the kernel would hold its {reads}, which torch does not"


def _explain(error: Exception) -> str:
    if isinstance(error, Unsuitable):
        return str(error)
    if isinstance(error, FormulaError):
        # What follows the cause is advice for the formula's author.
        cause = re.split(r"[.;] ", str(error))[0]
        return f"not a pointwise formula: {cause}"
    return f"its forward cannot be traced ({type(error).__name__})"
