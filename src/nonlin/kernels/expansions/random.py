"""Counter-based random numbers: a keyed hash of each element's flat index.

No state and no mask is kept, and threads cannot change the result. The stream repeats after 2^32
elements.
"""

from nonlin.formula.graph import Node
from nonlin.kernels.expansions.elements import bits, integer

_GOLDEN_RATIO = 0x9E37_79B1
# The multipliers of Chris Wellons's low-bias 32-bit hash.
_FIRST, _SECOND = 0x21F0_AAAD, 0x735A_2D97


def _mix(word: Node, shift: int, multiplier: int) -> Node:
    return integer("imul", integer("ixor", word, integer("shr", word, shift)), multiplier)


def noise(first_seed: Node, second_seed: Node, *offsets: Node) -> Node:
    """Uniform on [0, 1), in steps of 2^-24. The seeds are any two float32 numbers.

    For a part of a tensor, the bits of the `offsets` are integers whose sum is the flat index.
    """
    offset, key = (_mix(_mix(bits(s), 16, _FIRST), 15, _SECOND) for s in (first_seed, second_seed))
    for each in map(bits, offsets) if offsets else [Node("position")]:
        offset = integer("iadd", each, offset)
    word = integer("imul", offset, _GOLDEN_RATIO)
    word = _mix(integer("ixor", _mix(word, 16, _FIRST), key), 15, _SECOND)
    return Node("to_real", integer("shr", word, 8)) * 2.0**-24
