"""Under torch.compile, an accelerated model keeps its savings and computes what it did."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import nonlin
from nonlin.measure.memory import allocated
from nonlin.models import thresholds
from support.models import WIDTH, accelerated, assert_agree, held, module_of, rows, stack
from support.products import generated_products

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.cpu_only]

CLASSES = 2048
IDS = torch.randint(CLASSES, (4, 64), generator=torch.Generator().manual_seed(0))
LOGITS_BYTES = IDS.numel() * CLASSES * 4


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(model, **options):
    """With inductor's choice of what to save, and without its C++ compiler."""
    options = {"backend": "aot_eager_decomp_partition", "fullgraph": True} | options
    return torch.compile(model, **options)


def language_model(name="Llama"):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = getattr(transformers, f"{name}Config")(
        vocab_size=CLASSES, intermediate_size=32, **sizes
    )
    config.use_cache = False
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.loss_type = "ForCausalLM"  # Without it GPT-2 logs a warning, which breaks the graph.
    return model


def head(forward):
    return module_of(forward, embedding=nn.Embedding(CLASSES, 16), head=nn.Linear(16, CLASSES))


def loss_of(logits, ids):
    return F.cross_entropy(logits.flatten(0, 1), ids.roll(1).flatten())


def assert_same_step(model, original, loss=lambda model: model(IDS, labels=IDS).loss, **tolerance):
    found = []
    for each in (model, original):
        found.append([value := loss(each), *torch.autograd.grad(value, [*each.parameters()])])
    torch.testing.assert_close(*found, **tolerance or {"atol": 1e-5, "rtol": 1e-4})


def peak(model, loss=lambda model: model(IDS, labels=IDS).loss):
    loss(model).backward()
    return allocated(lambda: loss(model), then=lambda value: value.backward()).peak


@pytest.mark.parametrize("name", ["Llama", "GPT2"])
def test_a_language_models_peak_is_under_half_of_compiling_alone(name):
    original = language_model(name)
    model = compiled(accelerated(original))
    assert_same_step(model, original)
    many = IDS.repeat(8, 1)
    loss = lambda model: model(many, labels=many).loss  # noqa: E731
    assert peak(model, loss) < 0.5 * peak(compiled(original), loss)


def test_the_logits_are_those_of_their_forward_pass():
    model = accelerated(original := language_model())
    output = compiled(model)(IDS, labels=IDS)
    output.loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    torch.testing.assert_close(output.logits, original(IDS).logits)


def test_layers_that_are_compiled_one_by_one():
    model = accelerated(original := language_model())
    for layer in model.model.layers:
        layer.compile(backend="aot_eager_decomp_partition", fullgraph=True)
    assert_same_step(model, original)
    assert type(model(IDS, labels=IDS).logits) is not torch.Tensor


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_loss_outside_the_model(dynamic):
    original = head(lambda m, ids: torch.tanh(m.head(m.embedding(ids)) / 3) * 3)
    model = compiled(accelerated(original), dynamic=dynamic)
    for ids in (IDS, IDS[:3, :50]):
        assert type(model(ids)) is not torch.Tensor
        assert_same_step(model, original, lambda model, ids=ids: loss_of(model(ids), ids))


def test_a_whole_step_with_graph_breaks():
    def step(model):
        output = model(IDS, labels=IDS)
        output.loss.backward()
        return output.logits.logsumexp(-1).detach(), model.lm_head.weight.grad

    model = accelerated(original := language_model())
    torch.testing.assert_close(compiled(step, fullgraph=False)(model), step(original))


def test_backward_inside_a_compiled_function_stays_lean():
    def step(model, ids):
        model(ids, labels=ids).loss.backward()

    model, many = accelerated(language_model()), IDS.repeat(8, 1)
    run = compiled(step, fullgraph=False)
    run(model, many)
    assert allocated(lambda: run(model, many)).peak < 4 * LOGITS_BYTES


def test_autocast_inside_the_graph():
    def forward(m, ids):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(m.head(m.embedding(ids).sin()), ids)
        return loss * (m.head.weight[0] @ m.head.weight[1])

    model = compiled(accelerated(original := head(forward)))
    assert_same_step(model, original, lambda model: model(IDS), atol=2e-3, rtol=2e-2)
    assert not torch.is_autocast_enabled("cpu")


def test_a_head_under_no_grad_and_one_whose_logits_have_another_use():
    def without_grad(m, ids):
        with torch.no_grad():
            return loss_of(m.head(m.embedding(ids)), ids)

    def with_accuracy(m, ids):
        return loss_of(logits := m.head(m.embedding(ids)), ids), logits.argmax(-1)

    for original in map(head, (without_grad, with_accuracy)):
        found, expected = compiled(accelerated(original))(IDS), original(IDS)
        torch.testing.assert_close(found, expected)
    assert not compiled(accelerated(head(without_grad)))(IDS).requires_grad


def test_activations_and_norms_are_recomputed():
    original, x = stack(), torch.randn(8, 64, WIDTH, requires_grad=True)
    model = compiled(accelerated(original))
    assert_agree(model, original, x)
    assert held(model, x) < 0.8 * held(compiled(original), x)


def test_an_input_that_is_written_later_is_not_read_in_backward():
    def forward(m, x):
        result = m.b(m.a(x) - m.centre[:]) + m.c(x.relu())
        with torch.no_grad():
            m.centre.add_(1)
        return result

    original = module_of(forward, **{name: nn.Linear(WIDTH, WIDTH) for name in "abc"})
    original.register_buffer("centre", torch.zeros(WIDTH))

    def loss(model):
        return model(torch.linspace(-1, 1, 64 * WIDTH).view(64, WIDTH)).square().mean()

    assert_same_step(compiled(accelerated(original)), original, loss)


def test_a_graph_that_was_traced_on_short_batches_saves_on_long_ones(monkeypatch):
    monkeypatch.setattr(thresholds, "LOSS", LOGITS_BYTES // 8)
    model = compiled(accelerated(head(lambda m, ids: m.head(m.embedding(ids)))))
    kinds = [type(model(IDS[:, :length].clone())) for length in (2, 3, 64)]
    assert kinds[0] is torch.Tensor and kinds[-1] is not torch.Tensor


def test_a_model_that_is_not_accelerated_keeps_its_own_graph():
    model = accelerated(original := language_model())
    assert type(compiled(model)(IDS).logits) is not torch.Tensor
    assert type(compiled(original)(IDS).logits) is torch.Tensor
    nonlin.restore(model)
    assert type(compiled(model)(IDS).logits) is torch.Tensor


def test_a_function_that_was_compiled_before_accelerate():
    model = head(lambda m, ids: m.head(m.embedding(ids)))
    call = compiled(lambda ids: model(ids))
    assert type(call(IDS)) is torch.Tensor
    nonlin.accelerate(model)
    assert type(call(IDS)) is not torch.Tensor


@pytest.mark.parametrize("make", [stack, lambda: language_model("GPT2").transformer.h[0].mlp])
def test_projections_are_nonlins_products(make):
    original = make()
    x = torch.randn(4, 16, next(original.parameters()).shape[-1 if make is stack else 0])
    with generated_products() as products:
        assert_agree(compiled(accelerated(original)), original, x.requires_grad_(), False)
        assert_agree(compiled(accelerated(original.eval())), original, x, make is stack)
    assert products


@pytest.mark.parametrize("strict", [False, True])
def test_export_gets_standard_operators(strict):
    model = accelerated(nn.Sequential(stack(), nonlin.nn.FeedForward(WIDTH)))
    with generated_products():
        program = torch.export.export(model, (rows(),), strict=strict)
    assert "nonlin" not in program.graph_module.code.replace("nonlin_", "")


@pytest.mark.parametrize("gated", [False, True])
def test_feed_forward_keeps_only_its_pre_activations(gated):
    block, x = nonlin.nn.FeedForward(256, 512, "gelu", gated=gated), torch.randn(512, 256)
    with generated_products() as products:
        assert_agree(model := compiled(block), copy.deepcopy(block), x)
        products.clear()
        assert held(model, x) <= held(block, x)
    assert (512, 512) in products


@pytest.mark.parametrize("activation", [None, "3 * tanh(x / 3)"])
@pytest.mark.parametrize("frozen", [False, True])
def test_linear_cross_entropy_never_holds_its_logits(activation, frozen):
    def forward(m, ids):
        options = {"label_smoothing": 0.1, "weight": torch.linspace(1, 2, CLASSES)}
        x, (weight, bias) = m.embedding(ids), m.head.parameters()
        weight = weight.detach() if frozen else weight
        return (
            2
            * nonlin.linear_cross_entropy(
                x, weight, ids.roll(1), linear_bias=bias, activation=activation, **options
            )
            + m.head.weight.sum()
        )

    original, many = head(forward), IDS.repeat(8, 1)
    assert_same_step(model := compiled(original), original, lambda model: model(many))
    assert peak(model, lambda model: model(many)) < 2 * LOGITS_BYTES
