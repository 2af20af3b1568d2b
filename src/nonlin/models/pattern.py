"""The formula that a list of deferred calls computes, and what a kernel for it would save."""

import itertools
from typing import NamedTuple

from nonlin.formula import Formula
from nonlin.formula.formula import UP, X
from nonlin.formula.graph import Node, substitute
from nonlin.formula.rewrites import stabilise
from nonlin.models.deferred import Expr, identity, spec_of
from nonlin.models.operators import argument


class Use(NamedTuple):
    """How the calls use one of their leaves."""

    times: int
    # False if only a mask depends on it. torch then gives it a gradient of None, not zeros.
    has_gradient: bool
    # Whether the kernel saves it for backward, and torch would not.
    is_newly_saved: bool


class Pattern:
    """The formula of some calls. It holds no tensors, so it can be cached by their structure.

    `leaves` and `numbers` locate the formula's arguments, as pairs of a call's index and an
    argument's index. The first `input_count` leaves have the full shape, and the others broadcast.
    """

    def __init__(self, calls: list[Expr], input_shape: tuple[int, ...] | None = None) -> None:
        root, result = calls[-1], calls[-1].meta.result
        shape = input_shape or result.shape
        # Pairs of a call's index and an argument's index.
        places = [(i, index) for i, call in enumerate(calls) for index in call.meta.variables]
        given = {place: calls[place[0]].arguments[place[1]] for place in places}
        self.numbers = [place for place in places if isinstance(given[place], int | float)]
        first = {identity(given[p]): p for p in reversed(places) if p not in self.numbers}
        leaves = sorted(first[key] for key in first.keys() - set(map(id, calls)))
        self.leaves = sorted(leaves, key=lambda place: spec_of(given[place]).shape != shape)
        specs = [spec_of(given[place]) for place in self.leaves]
        self.input_count = sum(spec.shape == shape for spec in specs)
        self.formula = self._formula(calls)

        self.needs_grad = result.requires_grad and root.state.grad_enabled
        self.saves_inputs = self.needs_grad and (
            self.formula.reduces
            or self.input_count > 1
            or self.formula.backward_reads != "nothing"
            or specs[0].dtype != result.dtype
            or any(spec.requires_grad for spec in specs[1:])
        )
        saved = _saved_by_torch(calls)
        ours = self.saves_inputs * sum(spec.dtype.itemsize for spec in specs[: self.input_count])
        self.saves_more_than_torch = ours > sum(saved.values()) + sum(
            c.meta.saves_bytes for c in calls
        )
        self.reads_masks = not all(spec.dtype.is_floating_point for spec in specs)
        # A single memory-bound operation, which torch runs as fast as a kernel would.
        self.is_cheap = len(calls) == 1 and not (root.meta.is_costly or self.formula.reduces)
        self.reason = f"fuses {len(calls)} operations" if calls[1:] else "a faster kernel"

        # In place, a kernel saves a copy of its input anyway.
        is_saved = [
            self.saves_inputs and not root.writes_real_tensor,
            *[self.needs_grad] * len(specs),
        ]
        operands = [identity(each) for call in calls for each in call.operands]
        keys, differentiable = [identity(given[p]) for p in self.leaves], _differentiable(calls)
        self.uses = [
            Use(operands.count(key), key in differentiable, saves and key not in saved)
            for key, saves in zip(keys, is_saved, strict=False)
        ]

    def _formula(self, calls: list[Expr]) -> Formula:
        parameters = (Node("parameter", value=f"p{index}") for index in itertools.count())
        places = [*self.leaves, *self.numbers]
        variables = dict(zip(places, itertools.chain([X, UP][: self.input_count], parameters)))  # noqa: B905
        nodes = {
            identity(calls[i].arguments[index]): variables[i, index] for i, index in self.leaves
        }
        for i, call in enumerate(calls):
            given = {
                argument(index): variables[i, index]
                if (i, index) in variables
                else nodes[identity(call.arguments[index])]
                for index in call.meta.variables
            }
            assert call.meta.node is not None
            nodes[id(call)] = substitute(call.meta.node, given)
        return Formula(variables.values(), [stabilise(nodes[id(calls[-1])])])


def _saved_by_torch(calls: list[Expr]) -> dict[int, int]:
    """For the identity of each tensor that torch would save, its bytes per element of the result.

    The result itself is left out, because the next layer saves it anyway.
    """
    saved = [call.arguments[index] for call in calls for index in call.meta.saves]
    saved += [call for call in calls[:-1] if call.meta.saves_output]
    shape = calls[-1].meta.result.shape
    return {identity(e): spec_of(e).dtype.itemsize * (spec_of(e).shape == shape) for e in saved}


def _differentiable(calls: list[Expr]) -> set[int]:
    """The identities of the operands that the result's gradient reaches."""
    found = {id(calls[-1])}
    for call in reversed(calls):
        if id(call) in found and call.meta.result.requires_grad:
            found.update(map(identity, call.operands))
    return found
