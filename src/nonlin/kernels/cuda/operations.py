"""Each native operation as a Triton expression with IEEE 754 rounding.

Triton's own `/` and `sqrt` are approximate, its `-x` is `0 - x`, and its `floor` flushes
subnormals, so none of them is used. Only `rough_div` is approximate, and expansions request it
explicitly.
"""

import math
import struct
from collections.abc import Sequence

import torch

from nonlin.formula.graph import Node, where
from nonlin.kernels.expansions.elements import MANTISSA_BITS, single, with_sign_of

_EXPRESSIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "tl.div_rn({}, {})",
    "rough_div": "libdevice.fast_dividef({}, {})",
    "fma": "tl.fma({}, {}, {})",
    "neg": "{} * -1.0",
    "abs": "tl.abs({})",
    "sqrt": "tl.sqrt_rn({})",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "{} == 0",
    "where": "tl.where({}, {}, {})",
    "iadd": "{} + {}",
    "isub": "{} - {}",
    "imul": "{} * {}",
    "iand": "{} & {}",
    "ior": "{} | {}",
    "ixor": "{} ^ {}",
    "ilt": "{} < {}",
    "shl": "{} << {}",
    "sar": "{} >> {}",
    "shr": "({}.to(tl.uint32) >> {}.to(tl.uint32)).to(tl.int32)",
    "bits": "{}.to(tl.int32, bitcast=True)",
    "from_bits": "{}.to(tl.float32, bitcast=True)",
    "to_real": "{}.to(tl.float32)",
    "kept": "{}",
}


def expression(node: Node, args: Sequence[str], result: torch.dtype) -> str:
    """The value of `node` from the names of its arguments. `result` is the kernel's dtype."""
    match node.op:
        case "constant":
            return _constant(single(node.value))
        case "integer":
            return filled(node.value, "int32")
        case "narrow":
            dtype = str(node.value or result).removeprefix("torch.")
            return f"{args[0]}.to(tl.{dtype}).to(tl.float32)"
        case op if op in _EXPRESSIONS:
            return _EXPRESSIONS[op].format(*args)
    raise NotImplementedError(f"{node.op} has neither an expansion nor a Triton expression")


def filled(number: object, dtype: str = "float32") -> str:
    """A number as a block of one element, which broadcasts against any other."""
    return f"tl.full((1, 1), {number}, tl.{dtype})"


def _constant(number: float) -> str:
    if math.isfinite(number) and repr(number) != "-0.0":  # Triton reads -0.0 as 0.0.
        return filled(number)
    (pattern,) = struct.unpack("i", struct.pack("f", number))
    return _EXPRESSIONS["from_bits"].format(filled(pattern, "int32"))


def expand_rounding(node: Node) -> Node:
    """A rule for `rebuild` that writes `round` and `floor` with arithmetic."""
    if node.op not in ("round", "floor"):
        return node
    # Adding this number leaves no bits for a fraction.
    (u,), whole = node.args, 2.0**MANTISSA_BITS
    nearest = where(abs(u) < whole, with_sign_of((abs(u) + whole) - whole, u), u)
    return nearest if node.op == "round" else where(nearest > u, nearest - 1, nearest)
