"""When the sparse products are quicker than torch's dense ones.

The answer depends on the sizes and the processor alone. A timing, or the number of threads, would
let two runs take different paths and round differently.
"""

from nonlin.kernels.cpu.calling import target
from nonlin.kernels.sparse.products import panel_width

# Multiply-adds in one dense product. Below this, even a look at the density costs too much.
LEAST_WORK = 2**26

# Positions are 32-bit integers.
_MOST_ELEMENTS = 2**31 - 1
_FEWEST_TOKENS = 16
# The sparse products are bound by the second-level cache and the dense ones by arithmetic, so the
# density at which they are level falls as that gets faster. These keep a margin below it.
_DENSITY_BY_LANES = {4: 0.10, 8: 0.25, 16: 0.15}
_DENSITY_BESIDE_MATRIX_UNIT = 0.02


def greatest_density(tokens: int, units: int, features: int) -> float:
    """The share of active entries up to which the sparse products gain, or 0 if they never do."""
    if tokens < _FEWEST_TOKENS or tokens * units > _MOST_ELEMENTS:
        return 0
    processor = target()
    has_matrix_unit = "apple" in processor.triple and not processor.is_x86
    density = _DENSITY_BESIDE_MATRIX_UNIT if has_matrix_unit else _DENSITY_BY_LANES[processor.lanes]
    if processor.is_amd and processor.lanes == 16:  # nonlin's dense products are twice torch's.
        density /= 2
    # Packing costs the same for any number of tokens, and finding an entry for any width.
    width = panel_width(processor.lanes)
    return density * tokens / (tokens + 32) * features / (-(-features // width) * width + 32)
