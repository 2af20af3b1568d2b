"""Dropout's seeds on a GPU, with stand-ins for its generator and its stream."""

import itertools
import math
from types import SimpleNamespace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import nonlin
from support.gpus import compiled_for, generator_and_stream, interpreted

pytestmark = pytest.mark.cpu_only


class Generator:
    def __init__(self, seed=0):
        self.seed, self.offset = seed, 0

    def philox_state(self, increment):
        state = torch.tensor([[self.seed], [self.offset], [0]]).unbind()
        self.offset += increment
        return state


class Stream:
    capturing = False

    def is_capturing(self):
        return self.capturing


def masks(seed, count, size=4096):
    with generator_and_stream(Generator(seed), Stream()):
        return torch.stack([nonlin.dropout(torch.ones(size)) - 1 for _ in range(count)])


def operations_of(run):
    with profile(activities=[ProfilerActivity.CPU]) as recorded:
        run()
    return {each.name for each in recorded.events()}


def test_masks_follow_the_generators_seed_and_offset_and_are_uncorrelated():
    with interpreted():
        first, again, *others = (masks(seed, 4) for seed in (0, 0, 1, -(2**63)))
    assert torch.equal(first, again)
    signs, bound = torch.cat([first, *others]), 5 / math.sqrt(4096)
    assert signs.mean(1).abs().max() < bound
    assert all(abs((a * b).mean()) < bound for a, b in itertools.combinations(signs, 2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_sees_the_same_mask(reentrant):
    x = torch.ones(500, requires_grad=True)
    with interpreted():
        y = checkpoint(lambda x: nonlin.dropout(x).square(), x, use_reentrant=reentrant)
        y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


def test_training_after_a_first_call_in_inference_mode():
    x = torch.ones(500, requires_grad=True)
    with interpreted():
        with torch.inference_mode():
            nonlin.dropout(x)
        y = nonlin.dropout(x)
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def test_only_a_capture_draws_on_the_device_and_it_uses_the_kernels_of_the_warm_up():
    x, grad_output, stream = torch.ones(4096, requires_grad=True), torch.ones(4096), Stream()

    def step():
        torch.autograd.grad(nonlin.dropout(x), x, grad_output)

    with compiled_for("sm_90") as driver, generator_and_stream(Generator(), stream):
        step()
        warmed_up = set(driver.modules)
        for _ in range(8):
            assert not {"aten::rand", "aten::arange", "aten::copy_"} & operations_of(step)
        stream.capturing = True
        assert "aten::rand" in operations_of(step)
        assert len(driver.launches) == 2 * 10
        assert driver.modules == warmed_up


def test_an_older_torch_draws_on_the_device():
    with interpreted(), generator_and_stream(SimpleNamespace(), SimpleNamespace()):
        assert "aten::rand" in operations_of(lambda: nonlin.dropout(torch.ones(8)))
