"""Deciding for one module whether a kernel would compute the same, and whether it would gain."""

import re
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import nn

from nonlin.formula import Capture, Formula, FormulaError, capture
from nonlin.models import thresholds
from nonlin.models.fused import FusedActivation
from nonlin.models.fused_dropout import FusedDropout, is_dropout
from nonlin.models.fused_norm import FusedNorm
from nonlin.models.naming import name_of
from nonlin.models.norms import Norm, find_norm, shaken_specimen, width_of
from nonlin.models.patch import obstacle, original_class
from nonlin.models.probing import Behaviour, has_own_backward, observe
from nonlin.models.settings import Settings
from nonlin.models.specimen import is_small, make_specimen, takes_one_argument, without_consequences
from nonlin.models.verdict import Unsuitable, Verdict

# A formula that calls only these is as fast in torch as memory allows, if it takes one pass.
_CHEAP_FUNCTIONS = frozenset({"abs", "clamp", "maximum", "minimum", "relu", "where"})

Layout = tuple[int, ...]


class Examiner:
    """Examines modules one after another, and probes each distinct kind once."""

    def __init__(self, dropout: bool = True) -> None:
        self._dropout = dropout
        self._behaviours: dict[tuple[object, ...], Behaviour] = {}
        self._norms: dict[tuple[object, ...], tuple[Norm, int] | None] = {}

    def examine(self, module: nn.Module) -> Verdict | None:
        """The verdict, or None for a module that is plainly no activation, norm or dropout."""
        if isinstance(module, nn.Sequential) or not takes_one_argument(module):
            return None
        if not is_small(module) or original_class(module).forward is nn.Identity.forward:
            return None
        try:
            verdict = self._examine(module)
        # Someone else's code ran on a traced value: it may raise anything.
        except Exception as error:
            return None if module._modules else Verdict(None, _explain(error))
        reason = obstacle(module)
        return Verdict(verdict.formula, reason) if reason else verdict

    def _examine(self, module: nn.Module) -> Verdict:
        if is_dropout(original_class(module)):
            return self._examine_dropout(module)
        try:
            return self._examine_activation(module)
        except FormulaError:
            if verdict := self._examine_norm(module):
                return verdict
            raise

    def _examine_dropout(self, module: nn.Module) -> Verdict:
        if not self._dropout:
            return Verdict("dropout", "it was to be left alone")
        if module.p == 0:
            return Verdict("dropout", "its rate is 0")
        return Verdict("dropout", "stores no mask", FusedDropout(thresholds.DROPOUT))

    def _examine_norm(self, module: nn.Module) -> Verdict | None:
        if module._modules or any(True for _ in module.buffers()):
            return None
        settings = Settings.of(module)
        kind = (settings, *[(name, each.shape) for name, each in module.named_parameters()])
        if kind not in self._norms:
            specimen, width = shaken_specimen(module), width_of(module)
            with without_consequences(specimen):
                found = find_norm(specimen, width)
            if found and has_own_backward(specimen.forward, _example((-1, width))):
                raise Unsuitable("it has a backward of its own")
            self._norms[kind] = found
        if (found := self._norms[kind]) is None:
            return None
        norm, passes = found
        if not settings.cover(module):
            return Verdict(norm.name, "it reads an object that could change unnoticed")
        if passes == 1:
            patch = FusedNorm(settings, thresholds.FUSED_NORM, in_inference=False)
            return Verdict(norm.name, "in training, so that its result need not be held", patch)
        patch = FusedNorm(settings, thresholds.COMPOSITE_NORM)
        return Verdict(norm.name, f"one pass for {passes}", patch)

    def _examine_activation(self, module: nn.Module) -> Verdict:
        specimen = make_specimen(module)
        captured, layout = _trace_in_both_modes(specimen)
        formula, settings = captured.formula, Settings.of(module)
        name = name_of(formula)
        if formula.size == 0:
            return Verdict(name, "it computes nothing")

        kind = (formula, captured.inplace, settings, layout)
        if kind not in self._behaviours:
            with without_consequences(specimen):
                self._behaviours[kind] = observe(specimen, layout)
        behaviour = self._behaviours[kind]
        min_elements, gain = _gain(behaviour.passes)
        if not settings.decide_the_formula():
            min_elements = max(min_elements, thresholds.TRACED)
        caveat = _obstacle_to_training(captured, behaviour)
        patch = FusedActivation(formula, captured.inplace, settings, min_elements, not caveat)
        can_gate = behaviour.plain_gradient and not captured.inplace
        as_gate = replace(patch, alone=False) if can_gate else None
        if behaviour.passes <= 1 and _is_cheap(formula):
            reason = "torch already does it in one pass, as fast as memory allows"
            return Verdict(name, reason, None, as_gate)
        return Verdict(
            name, f"{gain}, in inference only: {caveat}" if caveat else gain, patch, as_gate
        )


def _gain(passes: int) -> tuple[int, str]:
    """From what size, and why, a kernel gains over so many of torch's operations."""
    if passes <= 2:
        return thresholds.ONE_PASS, "a faster kernel"
    return (
        thresholds.FEW_PASSES if passes <= 6 else thresholds.MANY_PASSES,
        f"one pass for {passes}",
    )


def _trace_in_both_modes(specimen: nn.Module) -> tuple[Capture, Layout]:
    with without_consequences(specimen.eval()):
        captured, layout = _trace(specimen)
    with without_consequences(specimen.train()):
        try:
            in_training = capture(specimen.forward, like=_example(layout))
        except (FormulaError, TypeError):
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
    return f"the kernel would hold its {reads}, which torch does not"


def _explain(error: Exception) -> str:
    if isinstance(error, Unsuitable):
        return str(error)
    if isinstance(error, FormulaError):
        # What follows the cause is advice for the formula's author.
        cause = re.split(r"[.;](?: |$)", str(error))[0]
        return f"not a pointwise formula: {cause}"
    return f"not recognised: on a trial input its forward raised {type(error).__name__}"
