"""Cross-entropy, against torch's in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import nonlin
from nonlin.measure.memory import allocated
from nonlin.ops.loss import chunks

pytestmark = pytest.mark.usefixtures("small_losses")


def head(tokens=37, width=12, classes=53, dtype=torch.float32):
    labels = torch.randint(classes, (tokens,)).masked_fill(torch.rand(tokens) < 0.3, -100)
    labels[0] = classes - 1
    shapes = (tokens, width), (classes, width), (classes,)
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes], labels


def fused(x, weight, bias, labels, **options):
    return nonlin.linear_cross_entropy(
        x,
        weight,
        labels,
        linear_bias=bias,
        **{key.removeprefix("class_"): value for key, value in options.items()},
    )


def unfused(x, weight, bias, labels, activation=lambda z: z, class_weight=None, **options):
    return nonlin.cross_entropy(
        activation(F.linear(x, weight, bias)), labels, class_weight, **options
    )


def exact(x, weight, bias, labels, activation=lambda z: z, class_weight=None, **options):
    logits = activation(F.linear(x.double(), weight.double(), bias.double()))
    return F.cross_entropy(
        logits, labels, None if class_weight is None else class_weight.double(), **options
    )


def last_nodes(node):
    """The last three autograd nodes: the loss may be followed by a view and a copy, or a cast."""
    nodes = [node]
    while len(nodes) < 3 and nodes[-1].next_functions and nodes[-1].next_functions[0][0]:
        nodes.append(nodes[-1].next_functions[0][0])
    return nodes


def assert_matches(function, operands, labels, more=(), tolerance=1e-5, **options):
    found, expected = (each(*operands, labels, **options) for each in (function, exact))
    assert "Nonlin" in str(last_nodes(found.grad_fn))
    factor = torch.rand(found.shape) + 0.5
    results = [
        [loss, *torch.autograd.grad((loss * factor).sum(), [*operands, *more])]
        for loss in (found, expected)
    ]
    for ours, theirs in zip(*results, strict=True):
        assert (ours.double() - theirs.double()).norm() <= tolerance * (
            theirs.double().norm() + 0.01
        )


@settings(max_examples=40)
@given(
    st.sampled_from([fused, unfused]),
    st.integers(1, 70),
    st.sampled_from([2, 7, 64, 301]),
    st.sampled_from(["mean", "sum", "none"]),
    st.sampled_from([0.0, 0.2, 1.0]),
    st.booleans(),
)
def test_every_option(function, tokens, classes, reduction, label_smoothing, is_weighted):
    torch.manual_seed(tokens)
    class_weight = torch.rand(classes) + 0.1 if is_weighted else None
    options = {"reduction": reduction, "label_smoothing": label_smoothing}
    assert_matches(function, *head(tokens, 5, classes), class_weight=class_weight, **options)


def test_a_row_longer_than_a_gpu_holds():
    assert_matches(fused, *head(3, 4, 20_001), label_smoothing=0.1)


@pytest.mark.parametrize("formula", [lambda z: 3 * torch.tanh(z / 3), lambda z: z / 7.5])
def test_a_soft_cap_and_a_scale(formula):
    assert_matches(fused, *head(), activation=formula)


def test_a_formula_as_text_and_with_learned_tensors():
    operands, labels = head()
    found = fused(*operands, labels, activation="3 * tanh(x / 3)")
    torch.testing.assert_close(
        found, exact(*operands, labels, lambda z: 3 * (z / 3).tanh()).float()
    )
    more = torch.tensor(0.7, requires_grad=True), torch.randn(53, requires_grad=True)
    assert_matches(fused, operands, labels, more, activation=lambda z: z * more[0] + more[1])


@pytest.mark.parametrize("function", [fused, unfused])
def test_a_large_common_offset_and_a_class_that_is_ruled_out(function):
    (x, weight, bias), labels = head()
    x, weight = (each.detach().round().requires_grad_() for each in (x, weight))
    bias = (bias.detach().round() + 2**20).index_fill(0, torch.tensor(1), -math.inf)
    assert_matches(function, [x, weight, bias.requires_grad_()], labels.masked_fill(labels == 1, 0))


@pytest.mark.parametrize("function", [fused, unfused])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("autocast", [False, True])
def test_sixteen_bits(function, dtype, autocast):
    operands, labels = head(dtype=torch.float32 if autocast else dtype)
    with torch.autocast(labels.device.type, dtype, enabled=autocast):
        assert function(*operands, labels).dtype == (torch.float32 if autocast else dtype)
        assert_matches(function, operands, labels, tolerance=4 * torch.finfo(dtype).eps)


def test_many_bfloat16_chunks_are_summed_in_float32(monkeypatch):
    monkeypatch.setattr(chunks, "_BYTES", {"cpu": 1, "cuda": 1})
    x = torch.ones(4096, 2, dtype=torch.bfloat16)
    weight = torch.zeros(2, 2, dtype=torch.bfloat16, requires_grad=True)
    nonlin.linear_cross_entropy(x, weight, torch.zeros(4096).long(), reduction="sum").backward()
    assert weight.grad.tolist() == [[-2048] * 2, [2048] * 2]


def test_a_scaled_float16_loss_keeps_small_gradients():
    (x, weight, bias), labels = head(classes=2000, dtype=torch.float16)
    losses = fused(x, weight / 64, bias, labels).float(), exact(x, weight / 64, bias, labels)
    found, expected = (torch.autograd.grad(each * 4096, bias)[0].float() for each in losses)
    torch.testing.assert_close(found, expected, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("function", [fused, unfused])
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_every_label_ignored(function, reduction):
    operands, labels = head()
    loss = function(*operands, torch.full_like(labels, -100), reduction=reduction)
    assert loss.isnan() if reduction == "mean" else loss == 0
    assert not any(each.any() for each in torch.autograd.grad(loss, operands))


@pytest.mark.cpu_only
@pytest.mark.parametrize("function", [fused, unfused])
@pytest.mark.parametrize("label", [53, -1, 2**40])
def test_a_label_outside_the_classes(function, label):
    operands, labels = head()
    labels[5] = label
    with pytest.raises(IndexError, match=f"Target {label} is out of bounds"):
        function(*operands, labels)


@pytest.mark.parametrize("function", [fused, unfused])
def test_a_loss_scaled_in_place_and_a_second_backward(function):
    operands, labels = head()
    loss = function(*operands, labels)
    loss /= 3
    expected = torch.autograd.grad(exact(*operands, labels) / 3, operands)
    for _ in range(2):
        torch.testing.assert_close(torch.autograd.grad(loss, operands, retain_graph=True), expected)


@pytest.mark.parametrize("function", [fused, unfused])
def test_second_derivatives(function):
    (operands, labels), found = head(), []
    for each in (function, exact):
        slopes = torch.autograd.grad(each(*operands, labels), operands, create_graph=True)
        found.append(torch.autograd.grad(sum(s.square().sum() for s in slopes), operands))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_a_head_tied_to_the_embedding():
    (_, weight, bias), labels = head()
    ids = torch.randint(53, labels.shape)
    losses = [each(weight[ids], weight, bias, labels) for each in (fused, exact)]
    torch.testing.assert_close(*[torch.autograd.grad(each, weight) for each in losses])


@pytest.mark.cpu_only
def test_only_the_labelled_tokens_and_the_needed_gradients_are_multiplied():
    (x, weight, _), labels = head()
    with torch.profiler.profile(with_flops=True) as profile:
        nonlin.linear_cross_entropy(x, weight.detach(), labels).backward()
    flops = sum(each.flops for each in profile.events() if "mm" in each.name)
    assert flops == 2 * 2 * int((labels >= 0).sum()) * weight.numel()


@pytest.mark.cpu_only
@pytest.mark.parametrize("records", [True, False])
def test_the_logits_are_never_whole(records):
    (x, weight, bias), labels = head(512, 16, 4096)
    with torch.set_grad_enabled(records):
        use = allocated(lambda: fused(x, weight, bias, labels), lambda y: records and y.backward())
    assert use.peak < 512 * 4096 * 4 / 5


def test_other_shapes_and_targets_are_as_in_torch():
    x, weight, labels = torch.randn(4, 6, 5), torch.randn(9, 5), torch.randint(9, (4, 6))
    logits = F.linear(x, weight).mT
    expected = F.cross_entropy(logits, labels, reduction="none")
    torch.testing.assert_close(nonlin.cross_entropy(logits, labels, reduction="none"), expected)
    for each in (x, x.double()):
        found = nonlin.linear_cross_entropy(each, weight.to(each), labels, reduction="none")
        torch.testing.assert_close(found.float(), expected)
    one = nonlin.linear_cross_entropy(x[0, 0], weight, labels[0, 0])
    torch.testing.assert_close(one, expected[0, 0])
    soft = torch.rand(6, 9).softmax(-1)
    found = nonlin.linear_cross_entropy(x[0], weight, soft)
    torch.testing.assert_close(found, F.cross_entropy(logits[0].T, soft))
    with pytest.raises(ValueError, match="batch_size"):
        nonlin.linear_cross_entropy(x[0], weight, labels[0, :3])


def test_it_compiles_without_a_graph_break():
    operands, labels = head()
    compiled = torch.compile(nonlin.linear_cross_entropy, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*operands[:2], labels), fused(*operands[:2], None, labels))


@pytest.mark.skipif(not hasattr(torch.nn, "LinearCrossEntropyLoss"), reason="An older torch.")
@pytest.mark.parametrize("out_features", [(), (3,)])
def test_the_modules_are_torchs(out_features):
    options = {"weight": torch.rand(9), "label_smoothing": 0.1, "ignore_index": 2}
    ours, theirs = (
        each.LinearCrossEntropyLoss(5, 9, out_features=out_features, bias=True, **options)
        for each in (nonlin.nn, torch.nn)
    )
    ours.load_state_dict(theirs.state_dict())
    x, labels = torch.randn(20, 5), torch.randint(9, (20, *out_features))
    torch.testing.assert_close(ours(x, labels), theirs(x, labels))
    logits = torch.randn(20, 9, *out_features)
    found = [each.CrossEntropyLoss(**options)(logits, labels) for each in (nonlin.nn, torch.nn)]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("function", [fused, unfused])
def test_unreduced_losses_can_be_modified_in_place(function):
    operands, labels = head()

    def masked(function, *operands):
        losses = function(*operands, labels, reduction="none")
        losses[::2] *= 3
        return losses, torch.autograd.grad(losses.sum(), operands), losses.detach_()

    expected = masked(exact, *operands)
    torch.testing.assert_close(
        masked(function, *operands), expected, check_dtype=False, rtol=1e-4, atol=1e-4
    )


def test_a_zero_class_weight_hides_no_nan():
    logits, weight = torch.randn(4, 3), torch.tensor([0.0, 1, 1])
    logits[0, 1] = math.nan
    assert nonlin.cross_entropy(logits, torch.tensor([0, 1, 2, 1]), weight).isnan()
