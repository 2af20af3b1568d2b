"""Holding one of nonlin's functions against a peer in float64."""

import torch
from torch.autograd.graph import saved_tensors_hooks

from nonlin.ops import noise

_TOLERANCES = {torch.float64: 1e-11, torch.float32: 4e-6, torch.bfloat16: 8e-3, torch.float16: 1e-3}


def derivatives(function, inputs, twice):
    """The value, the gradients and, if `twice`, the gradients of a sum over those."""
    inputs = [each.detach().requires_grad_() for each in inputs]
    y = function(*inputs)
    grad_output = (torch.arange(y.numel(), device=y.device) % 7 - 2.5).view(y.shape).to(y.dtype)
    found = [y, *torch.autograd.grad(y, inputs, grad_output, retain_graph=twice)]
    if twice:
        first = torch.autograd.grad(y.square().sum(), inputs, create_graph=True)
        total = sum(each.sum() for each in first)
        found += torch.autograd.grad(total, inputs, materialize_grads=True)
    return found


def assert_same_function(function, peer, *inputs, twice=True):
    """Each result is within a few roundings of its own dtype, relative to its largest element."""
    found = derivatives(function, inputs, twice)
    exact = derivatives(peer, [each.double() for each in inputs], twice)
    for index, (result, expected) in enumerate(zip(found, exact, strict=True)):
        allowed = _TOLERANCES[result.dtype] * max(expected.abs().max().item(), 1)
        # Second derivatives pass through autograd's own float32 sums, which cancel.
        allowed *= 10 if index > len(inputs) else 1
        torch.testing.assert_close(result.double(), expected, rtol=0, atol=allowed)


def saved_bytes(run):
    """The bytes of the distinct storages that `run` saves for backward."""
    storages = {}

    def note(tensor):
        storage = tensor.untyped_storage()
        # On a GPU, dropout's seeds are views of a constant that all calls share.
        is_seed = any(storage is table.untyped_storage() for table in noise._SEED_TABLES.values())
        held = tensor if is_seed else storage
        storages[held.data_ptr()] = tensor.nbytes if is_seed else storage.nbytes()
        return tensor

    with saved_tensors_hooks(note, lambda tensor: tensor):
        run()
    return sum(storages.values())
