"""The block sizes that the sparse kernels and their callers share.

The units are split into bands, and the features into strips. A panel is the part of the weight
for one band and one strip.
"""

# The number of units in one 64-bit mask.
MASK_BITS = 64
# A panel of this many units takes a quarter of a small core's L2 cache.
_MAX_BAND = 512


def band_size(units: int) -> int:
    """The units in a band: a multiple of `MASK_BITS` that makes all bands about equally large."""
    bands = -(-units // _MAX_BAND)
    return -(-units // (bands * MASK_BITS)) * MASK_BITS


def panel_width(lanes: int) -> int:
    """The features in a strip: enough registers to hide the latency of a multiply-add."""
    return max(8 * lanes, 64)
