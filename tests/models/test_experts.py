"""Mixtures of experts, in a loop and in one grouped product."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from nonlin.models import thresholds
from support.models import (
    WIDTH,
    accelerated,
    assert_agree,
    held,
    kernel_names,
    module_of,
    results,
)
from support.products import generated_products

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.cpu_only]


@pytest.fixture(autouse=True)
def any_stack(monkeypatch):
    monkeypatch.setattr(thresholds, "STACK", 1)


def mixture(kind, implementation):
    from transformers import AutoConfig, AutoModel

    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "vocab_size": 64, "use_cache": False}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    sizes |= {"num_local_experts": 8, "num_experts_per_tok": 4, "initializer_range": 0.2}
    sizes |= dict.fromkeys(("intermediate_size", "moe_intermediate_size"), 64)
    config = AutoConfig.for_model(kind, **sizes)
    return AutoModel.from_config(config, experts_implementation=implementation)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_they_agree_and_hold_less(kind, implementation):
    original, ids = mixture(kind, implementation), torch.randint(64, (16, 8))
    model = accelerated(original)
    with generated_products():
        assert_agree(model, original, ids, tolerance=1e-4)
        assert_agree(model, original, ids[:1, :1], tolerance=1e-4)
        names = kernel_names(model(ids)[0])
        assert ("NonlinGroupedBackward" in names) == (implementation == "grouped_mm")
        assert held(model, ids) < 0.6 * held(original, ids)
    assert_agree(model, original, ids, tolerance=1e-4)


def stacked(forward, experts=4):
    return module_of(forward, stack=nn.Parameter(torch.randn(experts, WIDTH, WIDTH) / 6))


@pytest.mark.parametrize("transposed", [False, True])
def test_an_expert_without_tokens_gets_exact_zeros(transposed):
    ends = torch.tensor([20, 20, 64, 64], dtype=torch.int32)
    original = stacked(
        lambda m, x: F.grouped_mm(x, m.stack.mT if transposed else m.stack, offs=ends)
    )
    model, x = accelerated(original), torch.randn(64, WIDTH, requires_grad=True)
    with generated_products():
        for _ in range(2):
            torch.full_like(original.stack, torch.nan)  # The allocator hands this out again.
            assert not results(model, x)[1][0][1::2].any()
        assert_agree(model, original, x)
        slopes = [
            torch.autograd.grad(each(x).sin().sum(), x, create_graph=True)[0]
            for each in (model, original)
        ]
    found = [torch.autograd.grad(slope.square().sum(), x) for slope in slopes]
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_loop_pads_no_gradient_to_the_whole_stack():
    original = stacked(lambda m, x: sum(x @ m.stack[index] for index in range(64)), experts=64)
    x, sizes = torch.randn(8, WIDTH), []
    for model in (accelerated(original), original):
        with torch.profiler.profile() as profile:
            results(model, x)
        sizes.append(sum(event.name == "aten::select_backward" for event in profile.events()))
    assert sizes == [0, 64]


def test_an_index_that_repeats_and_a_stack_that_changes():
    def forward(m, x):
        first, second, last = m.stack[1], m.stack[torch.tensor(1)], m.stack[-1]
        assert first is not second and first._base is m.stack
        y = x + first[0] + second[1] * 2 + last[2]
        with torch.no_grad():
            m.stack.mul_(0.5)
        return y + m.stack[2][0]

    assert_agree(accelerated(original := stacked(forward)), original, torch.randn(64, WIDTH))


def test_a_part_outlives_a_write_to_its_stack_and_an_unused_one_runs_no_hook():
    def forward(m, x):
        part = m.stack[1]
        m.stack[0].register_hook(lambda grad: grad * 3)
        with torch.no_grad():
            m.stack.clamp_(-0.1, 0.1)
        return x @ part + m.stack[2][0]

    assert_agree(accelerated(original := stacked(forward)), original, torch.randn(64, WIDTH))


@pytest.mark.parametrize("edited", ["before", "after"])
def test_tokens_that_are_edited_around_their_picking(edited):
    def forward(m, x):
        tokens = m.norm(x).view(-1, WIDTH)
        if edited == "before":
            tokens.data.mul_(2)
        result = m.layer(tokens[torch.tensor([3, -1, 3, 0]).repeat(20)])
        if edited == "after":
            tokens.zero_()
        return result

    original = module_of(forward, norm=nn.LayerNorm(WIDTH), layer=nn.Linear(WIDTH, WIDTH))
    assert_agree(accelerated(original), original, torch.randn(4, 16, WIDTH, requires_grad=True))
