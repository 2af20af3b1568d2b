"""Any formula that reduces along the last dimension, with gradients from the chain rule."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.formula.calculus import derivative
from nonlin.formula.graph import REDUCTIONS, ZERO, Node, rebuild, substitute, where
from nonlin.formula.primitives import plus, times
from nonlin.formula.reductions import COUNT, row_sum
from nonlin.kernels.plain import SIXTEEN_BIT, constant_to_compiler
from nonlin.kernels.promotion import result_dtype
from nonlin.ops import fallback
from nonlin.ops.dispatch_cache import PreparedCall
from nonlin.ops.guard import uses_kernel
from nonlin.ops.rowwise import GRAD_OUTPUT, RowOperation, by_autograd, prepare_rowwise


def prepare_row_formula(formula: Formula, values: Sequence[Any]) -> Tensor | PreparedCall:
    """The fallback's result, or the prepared call of a kernel."""
    x, tensors = values[0], [each for each in values if isinstance(each, Tensor)]
    if not x.ndim or torch.broadcast_shapes(*[each.shape for each in tensors]) != x.shape:
        raise ValueError(
            "An activation that reduces along rows needs an input with at least one dimension, "
            "and parameters that do not enlarge it by broadcasting, but got the shapes "
            f"{[tuple(each.shape) for each in tensors]}."
        )
    dtype = result_dtype(tensors)
    if not uses_kernel(*values) or x.shape[-1] < 2 or x.stride(-1) != 1 or not x.numel():
        return _in_torch(formula.key, dtype, *values)
    return prepare_rowwise(operation_of(formula, dtype), dtype, *values)


def operation_of(formula: Formula, dtype: torch.dtype) -> RowOperation:
    if (key := (RowOperation, dtype)) not in formula.cache:
        in_torch = by_autograd(functools.partial(_in_torch, formula.key, dtype))
        gradients = _gradients(formula)
        formula.cache[key] = RowOperation(
            formula.variables, formula.body, gradients, "input", in_torch
        )
    return formula.cache[key]


def _in_stages(formula: Formula) -> tuple[dict[Node, Node], Node]:
    """Replace each reduction by a variable. Returns the reductions, inner first, and the body."""
    stages: dict[Node, Node] = {}

    def named(node: Node) -> Node:
        if node.op not in REDUCTIONS:
            return node
        stages[name := Node("parameter", value=f"reduction {len(stages)}")] = node
        return name

    (body,) = rebuild(formula.outputs, named)
    return stages, body


def _gradients(formula: Formula) -> tuple[Node, ...]:
    stages, body = _in_stages(formula)
    definitions: dict[Node, Node] = {}
    for name, reduction in stages.items():
        definitions[name] = substitute(reduction, definitions)
    # Each part of the graph, and the gradient that it gets.
    parts = [(GRAD_OUTPUT, body)]

    def gradient(variable: Node) -> Node:
        terms = [times(outer, derivative(part, variable)) for outer, part in parts]
        return substitute(functools.reduce(plus, terms), definitions)

    for name, reduction in reversed(stages.items()):
        if (terms := gradient(name)) is not ZERO:
            total, (term,) = row_sum(terms), reduction.args
            if reduction.op == "row_max":  # As in torch's amax, the largest elements share it.
                is_largest = term.equals(name)
                total = where(is_largest, total * (1 / row_sum(where(is_largest, 1, 0))), 0)
            parts.append((total, term))
    return tuple(map(gradient, formula.variables))


def _in_torch(key: str, dtype: torch.dtype, *values: Any) -> Tensor:
    """The fallback: torch's reductions between pointwise formulas, so custom derivatives apply."""
    x = values[0]
    if not dtype.is_floating_point:
        dtype = torch.get_default_dtype()
    given = [
        x.to(torch.float32 if dtype in SIXTEEN_BIT else dtype),
        *values[1:],
        float(x.shape[-1]),
    ]
    *stages, (_, last) = _stage_keys(key)
    for op, stage in stages:
        terms = fallback.apply(stage, given)
        is_sum = op == "row_sum" or not x.shape[-1]
        given.append(terms.sum(-1, keepdim=True) if is_sum else terms.amax(-1, keepdim=True))
    return fallback.apply(last, given).to(dtype)


@constant_to_compiler
def _stage_keys(key: str) -> tuple[tuple[str, str], ...]:
    formula = Formula.by_key(key)
    if _stage_keys not in formula.cache:
        stages, body = _in_stages(formula)
        parts = [*[(each.op, each.args[0]) for each in stages.values()], ("", body)]
        variables = [*formula.variables, COUNT, *stages]
        formula.cache[_stage_keys] = [
            (op, Formula(variables[: len(formula.variables) + 1 + index], [node]))
            for index, (op, node) in enumerate(parts)
        ]
    return tuple((op, each.key) for op, each in formula.cache[_stage_keys])
