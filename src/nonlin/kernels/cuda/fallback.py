"""Running a kernel's work as torch operations, if Triton fails to compile or launch it.

It takes the same operands as the kernel, so forward and backward need no other change.
"""

import math
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nonlin.formula import Formula
from nonlin.formula.graph import Node, rebuild, variables, walk
from nonlin.kernels.expansions import random
from nonlin.kernels.layout import Layout, Tiling, Variant
from nonlin.kernels.plain import evaluate

_NOISE = Node("parameter", value="noise")
_REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "row_sum": lambda u: u.sum(-1, keepdim=True),
    "row_max": lambda u: u.masked_fill(u.isnan(), -math.inf).amax(-1, keepdim=True),
}
_HASHING: dict[str, Callable[..., Tensor]] = {
    "bits": lambda u: u.view(torch.int32),
    "iadd": operator.add,
    "ixor": operator.xor,
    "shr": lambda word, places: (word >> places) & (2 ** (32 - places) - 1),
    "to_real": Tensor.float,
    **dict.fromkeys(("imul", "mul"), operator.mul),
}

_warned: set[torch.device] = set()


def warn_once(device: torch.device, error: Exception) -> None:
    if device not in _warned:
        warnings.warn(
            f"Triton could not run a kernel on {device}, so nonlin uses torch's own operations "
            f"for it, and for any other that fails there: {error!r}. Set NONLIN_TRITON=0 to use "
            "them throughout and silence this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
        _warned.add(device)


def run(
    formula: Formula, variant: Variant, layout: Layout, tiling: Tiling, operands: Sequence[Any]
) -> None:
    # With `.data`, as with a kernel, autograd records nothing and no version counter changes.
    known = {
        node: value if type(value) is float else value.data.as_strided(layout.sizes, strides)
        for node, value, strides in zip(formula.variables, operands, layout.strides, strict=False)
    }

    def value_of(root: Node) -> Tensor:
        used = variables(root, formula.variables[0])
        part = Formula([node for node in known if node in used], [root])
        return evaluate(part.key, [known[node] for node in part.variables], variant.dtype)

    def without_kernel_operations(node: Node) -> Node:
        if node.op in _REDUCTIONS:
            name = Node("input", value=f"reduction {len(known)}")
            known[name] = _REDUCTIONS[node.op](value_of(node.args[0]))
            return name
        if node.op == "noise":
            known[_NOISE] = _noise(node, known)
            return _NOISE
        if node.op == "decay":
            return Node("exp", *node.args)
        return node.args[0] if node.op == "kept" else node

    results = [value_of(each) for each in rebuild(formula.outputs, without_kernel_operations)]
    *outer, columns = layout.sizes
    for index, (result, access) in enumerate(zip(results, variant.outputs, strict=True)):
        position = len(variant.inputs) + index
        out, strides = operands[position].data, layout.strides[position]
        # The first tile's partial sums get the whole sum.
        if access.sums == "columns":
            out.as_strided((columns,), (1,)).copy_(result.reshape(-1, columns).sum(0))
        elif access.sums == "rows":
            partials = out.as_strided((*outer, tiling.counts(layout)[1]), strides).zero_()
            partials[..., 0] = result.sum(-1)
        else:
            out.as_strided(layout.sizes, strides).copy_(result)


def _noise(node: Node, known: dict[Node, Any]) -> Tensor:
    """The same random numbers as a kernel's, since forward or backward may have run as a kernel."""
    like = known[node.args[0]]
    found = {seed: known[seed][(0,) * like.ndim] for seed in node.args}
    found[Node("position")] = torch.arange(like.numel(), device=like.device).int().view(like.shape)
    root = random.noise(*node.args)
    for step in walk([root]):
        if step not in found:
            args = [found[arg] for arg in step.args]
            found[step] = _HASHING[step.op](*args) if args else step.value
    return found[root]
