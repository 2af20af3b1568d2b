"""Whether kernels can run on a GPU. Where they cannot, tensors take the fallback."""

import functools
import importlib.util
import os
import warnings

import torch
from torch.torch_version import TorchVersion

from nonlin.formula import Formula
from nonlin.formula.formula import X
from nonlin.kernels.cuda.binding import launcher
from nonlin.kernels.cuda.blocks import tile
from nonlin.kernels.layout import Access, Layout, Variant

_OLDEST_TRITON = "3.6"
# Triton supports nothing older, and older cards cannot convert to bfloat16.
_OLDEST_CAPABILITY = (8, 0)


@functools.cache
def serves(device: torch.device) -> bool:
    if os.environ.get("NONLIN_TRITON") == "0" or importlib.util.find_spec("triton") is None:
        return False
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < _OLDEST_CAPABILITY:
        return False
    try:
        _check_triton()
        _try_a_kernel(device)
    except torch.OutOfMemoryError:
        raise  # This is not Triton's failure, so the result must not be cached.
    except Exception as error:  # Triton needs a C compiler, Python's headers and a cache to write.
        warnings.warn(
            f"nonlin uses torch's own operations on {device}, because Triton cannot run a kernel "
            f"there: {error!r}. Set NONLIN_TRITON=0 to choose that and silence this warning.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def _check_triton() -> None:
    import triton

    if TorchVersion(triton.__version__) < _OLDEST_TRITON:
        raise RuntimeError(f"Triton {triton.__version__} is older than {_OLDEST_TRITON}")
    if triton.knobs.runtime.interpret:
        raise RuntimeError("TRITON_INTERPRET is set, and the interpreter rounds differently")


def _try_a_kernel(device: torch.device) -> None:
    """Compile and launch a small kernel. Its result is not read, since that would synchronise."""
    access, layout = Access(torch.float32, 1), Layout((1,), ((1,), (1,)))
    variant = Variant(torch.float32, (access,), (access,), outer_axes=0)
    tiling = tile(layout, whole_rows=False, sums_columns=False)
    x = torch.zeros(1, dtype=torch.float32, device=device)
    launcher(Formula([X], [X * X]), variant, layout, tiling, device)((x, x))
