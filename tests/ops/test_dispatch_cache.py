"""A call that is like an earlier one skips the checks. No result may depend on that."""

import gc
import itertools
import weakref
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo import compiled_autograd
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import nonlin
from nonlin.activations.arguments import Arguments
from nonlin.ops import dispatch_cache
from nonlin.ops.observing import observed_by
from support import torchscript
from support.kernels import needs_kernels

WEIGHT = torch.linspace(0.1, 0.9, 8, device="cpu")

# Each takes rows of 8.
PAIRS = {
    "silu": (nonlin.silu, F.silu),
    "relu": (nonlin.relu, F.relu),
    "elu": (lambda x: nonlin.elu(x, 0.5), lambda x: F.elu(x, 0.5)),
    "in place": (lambda x: nonlin.silu(x * 1, inplace=True), F.silu),
    "prelu": (lambda x: nonlin.prelu(x, WEIGHT.to(x)), lambda x: F.prelu(x, WEIGHT.to(x))),
    "gated": (lambda x: nonlin.swiglu(x, x + 1), lambda x: F.silu(x) * (x + 1)),
    "packed": (nonlin.glu, F.glu),
    "softmax": (nonlin.softmax, lambda x: F.softmax(x, -1)),
    "layer_norm": (lambda x: nonlin.layer_norm(x, 8), lambda x: F.layer_norm(x, [8])),
}
every_pair = pytest.mark.parametrize(("ours", "theirs"), PAIRS.values(), ids=PAIRS)

ARRANGEMENTS = [
    lambda x: x[:4, :8].contiguous(),
    lambda x: x[:4, :8],
    lambda x: x[1:5, 3:11],
    lambda x: x[:4, ::2],
    lambda x: x[:8, :4].T,
    lambda x: x[:1, :8].expand(4, 8),
    lambda x: x[:4, :8].double(),
    lambda x: torch.nn.Parameter(x[:4, :8].contiguous()),
    lambda x: x[:4, :8].contiguous()._neg_view(),
]


def both_passes(function, x):
    x = x if x.requires_grad else x.detach().requires_grad_()
    y = function(x)
    return y, torch.autograd.grad(y.sin().sum(), x)


def familiar(function):
    """An input of a kind that the function has seen, with and without gradients."""
    x = torch.randn(4, 8)
    function(x)
    both_passes(function, x)
    return torch.randn(4, 8)


@needs_kernels
def test_a_familiar_call_skips_the_checks_and_another_setting_does_not():
    x = familiar(lambda x: nonlin.elu(x, alpha=0.5))
    with mock.patch.object(Arguments, "bind", side_effect=LookupError):
        torch.testing.assert_close(nonlin.elu(x, alpha=0.5), F.elu(x, 0.5))
        with pytest.raises(LookupError):
            nonlin.elu(x, alpha=0.123)


@every_pair
@given(st.lists(st.sampled_from(ARRANGEMENTS), min_size=2, max_size=5))
def test_tensors_of_one_size_in_any_order(ours, theirs, arrangements):
    for arrange in arrangements:
        x = arrange(torch.randn(8, 16))
        torch.testing.assert_close(ours(x), theirs(x))
        torch.testing.assert_close(both_passes(ours, x), both_passes(theirs, x))


@every_pair
@pytest.mark.filterwarnings("ignore:`torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace",
    [
        torchscript.trace,
        lambda function, x: make_fx(function)(x),
        lambda function, x: make_fx(function, pre_dispatch=True)(x),
        lambda function, x: torch.compile(function, fullgraph=True, backend="eager"),
    ],
    ids=["jit.trace", "make_fx", "make_fx before dispatch", "compile"],
)
def test_a_tracer_sees_a_familiar_call(ours, theirs, trace):
    torch.compiler.reset()
    traced = trace(lambda x: ours(x), familiar(ours))
    x = torch.randn(4, 8)
    torch.testing.assert_close(traced(x), theirs(x))


@every_pair
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_transforms_see_a_familiar_call(ours, theirs):
    x, tangent = familiar(ours), torch.randn(4, 8)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(ours(forward_ad.make_dual(x, tangent)))
    torch.testing.assert_close(tuple(found), torch.func.jvp(theirs, (x,), (tangent,)))
    leaf = x.requires_grad_()
    scaled = torch.func.vmap(lambda factor: ours(leaf) * factor)(torch.tensor([1.0, 2.0]))
    torch.testing.assert_close(scaled[1], 2 * theirs(x))


@every_pair
def test_a_tracer_sees_a_familiar_backward(ours, theirs):
    x = familiar(ours).requires_grad_()
    y, expected = ours(x), theirs(x)
    traced = make_fx(lambda grad_output: torch.autograd.grad(y, x, grad_output))(torch.ones_like(y))
    grad_output = torch.randn_like(y)
    torch.testing.assert_close(traced(grad_output), torch.autograd.grad(expected, x, grad_output))


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ["silu", "in place", "packed"])
def test_compiled_autograd(name):
    torch.compiler.reset()
    ours, theirs = PAIRS[name]
    x = familiar(ours).requires_grad_()
    loss = ours(x).sin().sum()
    with compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close((x.grad,), both_passes(theirs, x)[1])


def test_an_observer_sees_a_familiar_call():
    x, seen = familiar(nonlin.silu), []
    with observed_by(lambda formula, values, inplace, run: seen.append(formula) or run()):
        nonlin.silu(x)
    assert seen == [nonlin.silu.formula]


@pytest.mark.parametrize(
    "watching",
    [lambda: observed_by(lambda *call: call[-1]()), lambda: FlopCounterMode(display=False)],
    ids=["observer", "dispatch mode"],
)
def test_a_checkpoint_saves_alike_when_only_its_first_run_is_watched(watching):
    x, weight = torch.randn(4, 8, 3), torch.rand(8, requires_grad=True)
    nonlin.prelu(x, weight)
    with watching():
        y = checkpoint(nonlin.prelu, x, weight, use_reentrant=False)
    expected = torch.autograd.grad(F.prelu(x, weight).sum(), weight)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), weight), expected)


@pytest.mark.cpu_only  # Triton's interpreter makes +0.0 of a number that is -0.0.
def test_settings_that_are_equal_but_not_the_same():
    x = -torch.ones(4, dtype=torch.bfloat16)
    for value in (0.0, -0.0, 0.0):
        assert nonlin.threshold(x, 0.5, value).signbit().all() == (str(value) == "-0.0")
    nonlin.maxout(x, 2)
    with pytest.raises(ValueError, match="whole number"):
        nonlin.maxout(x, 2.0)


def test_names_and_their_order_count():
    mix = nonlin.activation(lambda x, a=1.0, b=1.0: a * x + b)
    x, a, b = torch.randn(3, 8)
    for _ in range(2):
        torch.testing.assert_close(mix(x, a=2.0), 2 * x + 1)
        torch.testing.assert_close(mix(x, b=2.0), x + 2)
        torch.testing.assert_close(mix(x, b=a, a=a), a * x + a)
        torch.testing.assert_close(mix(x, b=b, a=a), a * x + b)
        torch.testing.assert_close(mix(x, a=a, b=b), a * x + b)
        torch.testing.assert_close(mix(a=a, b=b, input=x), a * x + b)


def test_autocast_of_either_dtype_after_none():
    device = torch.get_default_device().type
    x, weight = torch.randn(4, 8).bfloat16(), torch.rand(8).bfloat16()
    for dtype in (None, torch.bfloat16, torch.float16, None):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            assert nonlin.prelu(x, weight).dtype == F.prelu(x, weight).dtype


def test_what_torch_refuses_in_place_is_refused_after_a_familiar_call():
    nonlin.silu(torch.ones(8, requires_grad=True) * 1, inplace=True)
    with pytest.raises(RuntimeError, match="leaf"):
        nonlin.silu(torch.ones(8, requires_grad=True), inplace=True)
    ordinary = torch.ones(8)
    with torch.inference_mode():
        nonlin.silu(ordinary, inplace=True)
        frozen = torch.ones(8)
    with pytest.raises(RuntimeError, match="inference"):
        nonlin.silu(frozen, inplace=True)


@needs_kernels
@pytest.mark.parametrize("offset", [0, 8])
def test_freed_memory_is_not_read_by_a_familiar_backward(offset):
    def saved_and_result():
        x = (torch.randn(40, requires_grad=True) * 1)[offset : offset + 32]
        return x, nonlin.silu(x).sum()

    saved_and_result()[1].backward()
    x, y = saved_and_result()
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        y.backward()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_of_a_familiar_size():
    x = familiar(nonlin.silu)
    found = nonlin.silu(torch.nested.nested_tensor([x[:1], x[1:]]))
    torch.testing.assert_close(torch.cat(found.unbind()), F.silu(x))


def test_a_norms_weight_may_be_frozen_before_a_second_derivative():
    def curvature(norm):
        x, weight = torch.linspace(-1, 2, 8).requires_grad_(), torch.ones(8, requires_grad=True)
        y = norm(x, [8], weight).sin().sum()
        weight.requires_grad_(False)
        return torch.autograd.grad(torch.autograd.grad(y, x, create_graph=True)[0][0], x)

    torch.testing.assert_close(curvature(nonlin.layer_norm), curvature(F.layer_norm))


def test_dropout_draws_anew_and_follows_the_seed():
    x = torch.ones(1000)
    torch.manual_seed(1)
    masks = [nonlin.dropout(x, 0.437) for _ in range(3)]
    assert not any(a.equal(b) for a, b in itertools.combinations(masks, 2))
    torch.manual_seed(1)
    assert all(nonlin.dropout(x, 0.437).equal(mask) for mask in masks)


def test_no_tensor_is_kept():
    x, weight = torch.randn(3, 5, requires_grad=True), torch.rand(5, requires_grad=True)
    for y in (nonlin.prelu(x, weight), nonlin.dropout(x), nonlin.rms_norm(x, 5, weight)):
        y.sum().backward()
    references = [weakref.ref(each) for each in (x, weight, y)]
    del x, weight, y
    gc.collect()
    assert [each() for each in references] == [None] * 3


@needs_kernels
def test_a_schedule_fills_no_more_than_the_table():
    scaled, x = nonlin.activation(lambda x, a=1.0: a * x), torch.ones(4)
    for step in range(2 * dispatch_cache._MOST_KEYS + 5):
        assert scaled(x, float(step))[0] == step
    assert 0 < len(scaled._calls._known) <= dispatch_cache._MOST_KEYS
