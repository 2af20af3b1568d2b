"""Deciding when the sparse products are faster than dense ones.

The choice depends only on the sizes and the processor. If it used a timing or the number of
threads, two runs could take different paths and round differently.
"""

from nonlin.kernels.cpu.calling import target
from nonlin.kernels.sparse.blocking import panel_width

# Multiply-adds in one dense product. Below this, even sampling the density costs too much.
LEAST_WORK = 2**26

# Positions are 32-bit integers.
_MAX_ELEMENTS = 2**31 - 1
_MIN_TOKENS = 16
# The sparse products are bound by the L2 cache and the dense ones by arithmetic, so faster
# arithmetic lowers the break-even density. These values stay a margin below it.
_DENSITY_BY_LANES = {4: 0.10, 8: 0.25, 16: 0.15}
_DENSITY_WITH_MATRIX_UNIT = 0.02


def greatest_density(tokens: int, units: int, features: int) -> float:
    """The highest density at which the sparse products are faster, or 0 if they never are."""
    if tokens < _MIN_TOKENS or tokens * units > _MAX_ELEMENTS:
        return 0
    processor = target()
    has_matrix_unit = "apple" in processor.triple and not processor.is_x86
    density = _DENSITY_WITH_MATRIX_UNIT if has_matrix_unit else _DENSITY_BY_LANES[processor.lanes]
    if processor.is_amd and processor.lanes == 16:  # The dense products are twice as fast here.
        density /= 2
    # The cost of packing does not depend on the tokens, nor that of finding entries on the
    # features.
    width = panel_width(processor.lanes)
    return density * tokens / (tokens + 32) * features / (-(-features // width) * width + 32)
