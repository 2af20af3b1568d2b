"""The fewest elements at which each change gains. Below them the original code runs.

The way to a kernel costs about as much as the way to five of torch's operations.
"""

# An activation that torch runs as one or two operations, as up to six, and as more.
ONE_PASS = 2**17
FEW_PASSES = 2**15
MANY_PASSES = 2**8
# One whose forward has to be traced again at each call, since it may read what has changed.
TRACED = 2**17
# A norm that torch runs as one operation, and one that it runs as several.
FUSED_NORM = 2**18
COMPOSITE_NORM = 2**16
# torch draws its mask one element at a time.
DROPOUT = 2**14
# The input of a block whose gate is fused, or whose function calls are watched.
BLOCK = 2**15
# A result that is worth finding among the saved tensors, to recompute it in backward.
RECOMPUTE = 2**17
