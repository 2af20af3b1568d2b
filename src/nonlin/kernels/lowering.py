"""The passes between a formula and a back end's code generator."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

import torch

from nonlin.formula import Formula
from nonlin.formula.graph import REDUCTIONS, ZERO, Node, rebuild, substitute, walk
from nonlin.formula.primitives import SELECTIONS
from nonlin.kernels.expansions import EXPANSIONS, expand
from nonlin.kernels.expansions.elements import Accuracy, Precision, fma
from nonlin.kernels.flushing import does_arithmetic, may_flush, with_exact_signs
from nonlin.kernels.layout import Variant
from nonlin.kernels.preparation import prepare

_EXACT = SELECTIONS | {"sign", "noise"}


@dataclass(frozen=True)
class Program:
    """A formula in native operations on float32."""

    variables: tuple[Node, ...]
    outputs: tuple[Node, ...]
    # Whether it may flush subnormals to zero, which some processors need to stay fast.
    flushes: bool
    # Whether the results are approximate, so that the rounding of ties does not matter.
    approximates: bool


def lower(
    formula: Formula, variant: Variant, can_flush: bool, native: Collection[str] = ()
) -> Program:
    """Lower a formula for one kernel variant. Operations in `native` are not expanded."""
    outputs = prepare(formula, sixteen_bit=variant.dtype != torch.float32)
    # Subnormal terms are negligible in a row's sum.
    needs_subnormals = not formula.reduces and not may_flush(outputs)
    flushes = can_flush and not needs_subnormals and does_arithmetic(outputs)
    precision = _precision(outputs, variant, needs_subnormals)
    precision = replace(precision, has_rough_div="rough_div" in native)
    approximates = any(map(_is_approximated, walk(outputs)))
    if not needs_subnormals:
        outputs = rebuild(outputs, _one_sided)
    if flushes:
        outputs = with_exact_signs(outputs)
    outputs = expand(outputs, precision, native)
    return Program(formula.variables, _fuse_multiply_adds(outputs), flushes, approximates)


def _precision(outputs: tuple[Node, ...], variant: Variant, subnormals: bool) -> Precision:
    if any(node.op in REDUCTIONS for node in walk(outputs)):
        return Precision(Accuracy.SINGLE, subnormals)
    if _may_cancel(outputs):
        return Precision(Accuracy.FINE, subnormals)
    if any(output.dtype == torch.float32 for output in variant.outputs):
        return Precision(Accuracy.SINGLE, subnormals)
    crosses_zero = any(node.op.endswith("_plus_slope") for node in walk(outputs))
    return Precision(
        Accuracy.SINGLE if crosses_zero else Accuracy.SHORT, subnormals, short_factors=True
    )


def _one_sided(node: Node) -> Node:
    """In the branch for u ≤ 0, as in ELU, use cheaper exponentials that cannot overflow."""
    match node:
        case Node("where", (Node("lt", (zero, u)) as test, above, below)) if zero is ZERO:
            cheaper = {
                Node("exp", u): Node("decay", u),
                Node("expm1", u): Node("negative_expm1", u),
            }
            return Node("where", test, above, substitute(below, cheaper))
    return node


def _may_cancel(roots: Iterable[Node]) -> bool:
    """Whether an approximated value enters a sum, whose terms may be far larger than it."""
    approximate: set[Node] = set()
    for node in walk(roots):
        inherits = not approximate.isdisjoint(node.args)
        if inherits and node.op in ("add", "sub"):
            return True
        if inherits or _is_approximated(node):
            approximate.add(node)
    return False


def _is_approximated(node: Node) -> bool:
    is_product = node.op == "pow" and node.args[1].number in (2, 3)
    return node.op in EXPANSIONS and node.op not in _EXACT and not is_product


def _fuse_multiply_adds(roots: tuple[Node, ...]) -> tuple[Node, ...]:
    """Turn each product that only one sum uses into a fused multiply-add.

    A compiler could choose differently for different layouts, which would change the last bit.
    """
    nodes = walk(roots)
    uses = Counter([*roots, *[arg for node in nodes for arg in node.args]])
    fused: dict[Node, Node] = {}
    for node in nodes:
        args = [fused[arg] for arg in node.args]
        is_fusable = [arg.op == "mul" and uses[arg] == 1 for arg in node.args]
        if node.op in ("add", "sub") and is_fusable[0]:
            a, b = args[0].args
            fused[node] = fma(a, b, args[1] if node.op == "add" else -args[1])
        elif node.op in ("add", "sub") and is_fusable[1]:
            a, b = args[1].args
            fused[node] = fma(a if node.op == "add" else -a, b, args[0])
        else:
            fused[node] = Node(node.op, *args, value=node.value)
    return tuple(fused[root] for root in roots)
