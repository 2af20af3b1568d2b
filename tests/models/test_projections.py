"""Under accelerate, projections are nonlin's own products and take their formulas along."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import nonlin
from nonlin.measure.memory import allocated
from support.models import (
    WIDTH,
    Gated,
    Layer,
    accelerated,
    assert_agree,
    assert_same,
    held,
    kernel_names,
    kernel_nodes,
    module_of,
    results,
    rows,
    stack,
)
from support.products import generated_products

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.cpu_only]


@pytest.fixture
def products():
    with generated_products() as shapes:
        yield shapes


@pytest.mark.parametrize("training", [False, True])
def test_each_projection_runs_once(training, products):
    original, x = stack(), rows()
    model = accelerated(original)
    assert_agree(model, original, x, training)
    products.clear()
    with torch.set_grad_enabled(training):
        y = model(x)
    assert len(products) == 8
    blocks = [node for node in kernel_nodes(y) if node.name() == "NonlinBlockBackward"]
    assert len(blocks) == 3 * training


def test_dropout_has_the_mask_that_it_has_with_torchs_products():
    model, x = accelerated(stack(rate=0.3)), torch.randn(5, 90, WIDTH)
    expected = results(model, x)
    with generated_products():
        assert_same(results(model, x), expected)


@pytest.mark.parametrize("frozen", [False, True])
def test_no_more_is_held_than_with_torchs_products(frozen):
    model, x = accelerated(stack(rate=0.3).requires_grad_(not frozen)), rows()
    expected = held(model, x)
    with generated_products():
        assert held(model, x) <= expected


def test_inference_writes_neither_the_hidden_tensor_nor_the_result_before_its_residual(products):
    block = nn.Sequential(nn.Linear(256, 2048), nn.GELU(), nn.Linear(2048, 256))
    model = accelerated(module_of(lambda m, x: x + m.block(x), block=block))
    x = torch.randn(2000, 256)
    with torch.no_grad():
        assert allocated(lambda: model(x)).peak < 1.5 * x.nbytes
        torch.testing.assert_close(model(x), x + block(x))


def gpt2_block(width, hidden):
    from transformers import GPT2Config
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

    block = GPT2MLP(hidden, GPT2Config(n_embd=width, n_head=1, resid_pdrop=0.0))
    return module_of(lambda m, x: x + m.block(x), block=block)


def test_gpt2s_block_writes_no_hidden_tensor_in_inference(products):
    original, x = gpt2_block(256, 2048), torch.randn(4, 500, 256)
    model = accelerated(original)
    with torch.no_grad():
        assert allocated(lambda: model(x)).peak < 1.5 * x.nbytes
        torch.testing.assert_close(y := model(x), original(x))
    assert y._base is None


def test_gpt2s_block_is_one_node_in_training(products):
    original, x = gpt2_block(WIDTH, 96), torch.randn(4, 16, WIDTH, requires_grad=True)
    model = accelerated(original)
    assert_agree(model, original, x, True)
    assert "NonlinBlockBackward" in kernel_names(model(x))


@pytest.mark.parametrize("training", [False, True])
def test_a_view_between_projections_stays_a_view_of_its_base(training, products):
    def forward(m, x):
        before = m.up(x)
        flat = before.view(-1, 96)
        hidden = F.gelu(flat * 2)
        before.mul_(3)
        return m.down(hidden) + m.down(flat)

    original = module_of(forward, up=nn.Linear(WIDTH, 96), down=nn.Linear(96, WIDTH))
    x = torch.randn(4, 16, WIDTH, requires_grad=True)
    assert_agree(accelerated(original), original, x, training)


def test_a_value_with_a_second_user_is_projected_once(products):
    def forward(m, x):
        before = m.up(x)
        hidden = F.gelu(before)
        first, second, third = m.down(hidden), m.down(hidden * 2), m.down(before.tanh())
        del before, hidden
        return first, second, third

    original = module_of(forward, up=nn.Linear(WIDTH, 96), down=nn.Linear(96, WIDTH))
    model, x = accelerated(original), rows()
    with torch.no_grad():
        torch.testing.assert_close(model(x), original(x))
    assert products.count((64, 96)) == 1


@pytest.mark.parametrize("shape", [(WIDTH, WIDTH), (4, 16, WIDTH)])
@pytest.mark.parametrize("frozen", [False, True])
def test_nonlins_own_layers_in_a_checkpointed_function(shape, frozen, products):
    def forward(m, x):
        def part(x):
            return m.block(nonlin.linear(x, m.layer.weight, m.layer.bias, "gelu"))

        return m.chunked(checkpoint(part, x, use_reentrant=False))

    original = module_of(
        forward,
        layer=nn.Linear(WIDTH, WIDTH),
        block=nonlin.nn.FeedForward(WIDTH, gated=True),
        chunked=nonlin.nn.FeedForward(WIDTH, chunk=16),
    ).requires_grad_(not frozen)
    assert_agree(accelerated(original), original, torch.randn(shape, requires_grad=True))


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_chunks_with_torchs_products(activation):
    original = nonlin.nn.FeedForward(WIDTH, activation=activation, gated=True, chunk=16)
    assert_agree(accelerated(original), original, rows())


@pytest.mark.parametrize("index", [0, slice(1)])
def test_a_gate_whose_projections_broadcast(index, products):
    layers = {name: nn.Linear(WIDTH, WIDTH) for name in "abc"}
    original = module_of(lambda m, x: m.c(F.silu(m.a(x)) * m.b(x[index])), **layers)
    with torch.no_grad():
        torch.testing.assert_close(accelerated(original)(x := rows()), original(x))


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_factor_is_left_to_torch(products):
    weight, bias, x = torch.eye(WIDTH).to_sparse_csr(), torch.ones(WIDTH), torch.randn(64, WIDTH)
    model = accelerated(module_of(lambda m, x: torch.addmm(bias, x, weight)))
    torch.testing.assert_close(model(x), x + 1)


def test_the_report_names_the_products(products):
    report = nonlin.accelerate(Layer(Gated()), inputs=rows())
    found = {(entry.path, entry.formula) for entry in report.changed}
    assert found >= {("block", "gated silu"), *[(f"block.{n}", "linear") for n in ("up", "down")]}


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("name", ["GPT2", "Llama"])
def test_language_models_with_their_loss(name, lora, products):
    import peft
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, f"{name}Config")(vocab_size=1100, intermediate_size=64, **sizes)
    original = transformers.AutoModelForCausalLM.from_config(config)
    if lora:
        options = {"target_modules": "all-linear", "fan_in_fan_out": name == "GPT2"}
        original = peft.get_peft_model(
            original, peft.LoraConfig(init_lora_weights=False, **options)
        )
    tokens = torch.randint(1100, (2, 20))
    model = accelerated(original, dropout=False)
    assert_agree(model, original, {"input_ids": tokens, "labels": tokens})
    assert (40, 128 if name == "GPT2" else 64) in products
    assert any(1100 in shape for shape in products)
