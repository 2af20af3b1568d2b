"""TorchScript's compilers. torch 2.16 still has them, but no longer exports them."""

from torch.jit._script import script
from torch.jit._trace import trace

__all__ = ["script", "trace"]
