"""Recomputing outputs in backward: what is let go, what is left, and that no gradient changes."""

import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks

import nonlin
from nonlin.internals import next_sequence_nr
from nonlin.ops.recompute import mark_exposed, mark_modified, recomputing

CHAINS = {
    "activation": nonlin.gelu,
    "in place": lambda x: nonlin.silu(x * 2, inplace=True),
    "packed": lambda x: nonlin.swiglu(torch.cat([x, x], -1), layout="first"),
    "norm": lambda x: nonlin.layer_norm(x, 32),
    "dropout after an activation": lambda x: nonlin.dropout(nonlin.silu(x), 0.3),
    "dropout after relu": lambda x: nonlin.dropout(nonlin.relu(x), 0.3),
    "dropout after torch's softmax": lambda x: nonlin.dropout(x.softmax(-1), 0.3),
}


def changed_in_place(x):
    hidden = nonlin.gelu(x)
    with torch.no_grad():
        hidden += 1
    mark_modified([hidden])
    return hidden


def exposed(x):
    mark_exposed(hidden := nonlin.gelu(x))
    hidden.data += 1
    return hidden


KEPT = {
    "saves its own output": nonlin.relu,
    "dropout of an unsaved tensor": lambda x: nonlin.dropout(x + 1, 0.3),
    "exposed": exposed,
    "changed in place": changed_in_place,
    "dropout of a changed tensor": lambda x: nonlin.dropout(changed_in_place(x), 0.3),
}


def run(chain, recomputes, autocast=False):
    """The gradients of two passes, and whether the hidden tensor is gone."""
    torch.manual_seed(0)
    x, weights = torch.randn(2, 9, 32, requires_grad=True), torch.randn(2, 32, 5).requires_grad_()
    saving = recomputing(next_sequence_nr()) if recomputes else nullcontext()
    with torch.autocast(x.device.type, enabled=autocast), saving:
        hidden = chain(x)
        y = hidden @ weights[0] + hidden @ weights[1]
    memory = weakref.ref(hidden.untyped_storage())
    del hidden
    is_gone = memory() is None
    return [
        torch.autograd.grad(y.sum(), [x, weights], retain_graph=True) for _ in range(2)
    ], is_gone


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", CHAINS)
def test_the_output_is_freed_and_gradients_keep_every_bit(name, autocast):
    found, is_gone = run(CHAINS[name], True, autocast)
    assert is_gone
    torch.testing.assert_close(found, run(CHAINS[name], False, autocast)[0], rtol=0, atol=0)


@pytest.mark.parametrize("name", KEPT)
def test_what_cannot_be_repeated_is_left(name):
    found, is_gone = run(KEPT[name], True)
    assert not is_gone
    torch.testing.assert_close(found, run(KEPT[name], False)[0], rtol=0, atol=0)


def test_someone_elses_hooks_get_the_input_alone_and_unpack_it_once_a_pass():
    packed, unpacked = [], []
    with saved_tensors_hooks(
        lambda t: packed.append(t.shape) or t, lambda t: unpacked.append(t.shape) or t
    ):
        found, is_gone = run(nonlin.gelu, True)
    assert is_gone and packed.count((2, 9, 32)) == 1 and (18, 32) not in packed
    assert unpacked.count((2, 9, 32)) == 2
    torch.testing.assert_close(found, run(nonlin.gelu, False)[0], rtol=0, atol=0)


@pytest.mark.parametrize("is_freed_first", [False, True])
def test_a_weight_whose_memory_was_freed_as_under_fsdp(is_freed_first):
    x, scale, weight = torch.randn(4, 8), torch.randn(8, requires_grad=True), torch.randn(8, 3)
    since, hidden = next_sequence_nr(), nonlin.rms_norm(x, 8, scale)
    if is_freed_first:
        scale.untyped_storage().resize_(0)
    with recomputing(since):
        y = hidden @ weight.requires_grad_()
    scale.untyped_storage().resize_(0)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), weight)[0][:, 0], hidden.sum(0))


@pytest.mark.parametrize("changed", [0, 1])
def test_a_changed_tensor_is_noticed(changed):
    x, weight = inputs = [torch.randn(8, 8).requires_grad_() * 1 for _ in range(2)]
    with recomputing(next_sequence_nr()):
        y = nonlin.gelu(x) @ weight
    inputs[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_result_that_was_narrowed_in_place_is_not_repeated_wider():
    layer, beta = torch.nn.Linear(8, 8).bfloat16(), torch.rand(8)
    x = torch.randn(4, 8).bfloat16().requires_grad_()
    with recomputing(next_sequence_nr()):
        hidden = nonlin.swish(x * 1, beta, inplace=True)
        y = layer(hidden)
    (found,) = torch.autograd.grad(y.sum(), layer.weight)
    torch.testing.assert_close(found[0], hidden.sum(0))
