"""What calls that are not deferred do to their arguments. An unlisted call may write to them."""

import torch
import torch.nn.functional as F
from torch import Tensor, distributed

from nonlin import internals


def named(place: object, names: str) -> set[object]:
    """The attributes of `place` with these space-separated names, where they exist."""
    return {getattr(place, name) for name in names.split() if hasattr(place, name)}


_ATTRIBUTES = """
    shape dtype device ndim layout requires_grad is_leaf is_cpu is_cuda is_meta is_nested
    is_sparse is_quantized itemsize nbytes
"""
# These need no values, so a deferred tensor stays deferred.
METADATA = frozenset(
    {getattr(Tensor, name).__get__ for name in _ATTRIBUTES.split()}
    | named(Tensor, "size dim ndimension numel nelement stride is_contiguous is_floating_point")
    | named(Tensor, "is_complex element_size get_device __len__ __hash__")
    | named(torch, "numel is_floating_point is_complex")
    | {internals.set_grad_enabled}
)
# Read-only calls that often come between an activation and its product. Pending calls stay pending.
READS_ONLY = frozenset(
    named(Tensor, "view reshape flatten unflatten transpose t permute unsqueeze squeeze expand")
    | named(Tensor, "chunk split __getitem__ contiguous to type_as float matmul __matmul__")
    | named(Tensor, "register_hook retain_grad")
    | named(F, "linear conv1d conv2d conv3d")
)
MAKES_ARRAY = frozenset(
    named(Tensor, "numpy __array__ __dlpack__") | {Tensor.__cuda_array_interface__.__get__}
)
# nonlin's own kernels make these calls too.
READS_ADDRESS = frozenset(named(Tensor, "data_ptr untyped_storage"))
# After these, memory can be written without a change in the tensor's version counter.
EXPOSES_MEMORY = MAKES_ARRAY | (
    {Tensor.data.__get__, Tensor.data.__set__}  # type: ignore[attr-defined]
    | named(Tensor, "data_ptr set_ storage untyped_storage _typed_storage apply_ map_")
    | named(distributed, "all_reduce broadcast reduce recv irecv scatter all_to_all_single")
)
# These run hooks, which may read or write any tensor.
RUNS_BACKWARD = frozenset({Tensor.backward, torch.autograd.backward, torch.autograd.grad})
