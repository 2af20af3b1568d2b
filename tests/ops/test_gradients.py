"""Backward, double backward, forward mode, autocast and checkpointing."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import nonlin
from support.catalogue import DEFAULT_CASES, PLAIN_FORMULAS, gradient

every_case = pytest.mark.parametrize("case", DEFAULT_CASES, ids=str)


@pytest.fixture
def x():
    return torch.linspace(-7, 7, 96).requires_grad_()


@pytest.mark.parametrize(
    "loss",
    [
        lambda y: y.sum(),
        lambda y: y.sgn().sum(),
        lambda y: torch.cat([y, y]).sgn().sum(),
        lambda y: (y.view(8, 12).T * torch.arange(8.0)).sum(),
    ],
    ids=["stride 0", "no storage", "slices of no storage", "transposed"],
)
def test_odd_incoming_gradients(loss, x):
    found, expected = (torch.autograd.grad(loss(f(x)), x) for f in (nonlin.silu, F.silu))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["silu", "relu"])
def test_backward_writes_into_nothing_it_was_given(name, x):
    shared = x.exp() - 1
    y = nonlin.get(name)(shared)
    grad_output = torch.linspace(1, 2, 96)
    before = [tensor.clone() for tensor in (shared, y, grad_output)]
    expected = torch.autograd.grad(getattr(F, name)(x.exp() - 1), x, grad_output)
    for _ in range(2):
        torch.testing.assert_close(
            torch.autograd.grad(y, x, grad_output, retain_graph=True), expected
        )
    assert all(map(torch.equal, (shared, y, grad_output), before))


def test_one_tensor_as_input_and_parameter(x):
    found = gradient(lambda x: nonlin.swish(x, x), x)
    torch.testing.assert_close(found, gradient(lambda x: x * torch.sigmoid(x * x), x))


def test_a_saved_input_that_was_changed_is_noticed(x):
    hidden = x * 2
    y = nonlin.gelu(hidden)
    hidden.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@every_case
def test_double_backward(case, x):
    # The square makes `grad_output` depend on x as well.
    (slope,) = torch.autograd.grad(case(x).square().sum() / 2, x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x)
    value, first, second = case.exact(x)
    torch.testing.assert_close(slope, (value * first).float())
    torch.testing.assert_close(curvature, (first**2 + value * second).float(), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "name", ["sigmoid", "tanh", "logsigmoid", "softplus", "squareplus", "gelu", "silu", "mish"]
)
def test_smooth_functions_have_the_right_curvature_at_zero_and_far_out(name):
    (case,) = (case for case in DEFAULT_CASES if case.name == name)
    x = torch.tensor([0.0, -1e4, -100.0, 100.0, 1e4], requires_grad=True)
    (slope,) = torch.autograd.grad(case(x).sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope.sum(), x)
    torch.testing.assert_close((slope, curvature), [part.float() for part in case.exact(x)[1:]])


@pytest.mark.parametrize("name", ["snake", "swish", "elu", "celu", "squareplus", "leaky_relu"])
def test_gradcheck_with_a_tensor_parameter(name):
    x = torch.linspace(-3, 3, 6, dtype=torch.float64).view(2, 3).requires_grad_()
    parameter = torch.tensor([0.5, 1.0, 2.0], dtype=torch.float64, requires_grad=True)
    activation = nonlin.get(name)
    assert torch.autograd.gradcheck(activation, (x, parameter), check_forward_ad=True)
    assert torch.autograd.gradgradcheck(activation, (x, parameter))


def test_a_gradient_penalty_reaches_the_parameter(x):
    def penalty_gradient(snake):
        alpha = torch.tensor(0.7, requires_grad=True)
        (slope,) = torch.autograd.grad(snake(x, alpha).sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().mean(), alpha)

    expected = penalty_gradient(PLAIN_FORMULAS["snake"])
    torch.testing.assert_close(penalty_gradient(nonlin.snake), expected)


def test_batched_incoming_gradients(x):
    rows = torch.eye(96)
    found, expected = (
        torch.autograd.grad(f(x), x, rows, is_grads_batched=True) for f in (nonlin.silu, F.silu)
    )
    torch.testing.assert_close(found, expected)


@every_case
def test_forward_mode(case, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), torch.full_like(x, 2.0))
        tangent = forward_ad.unpack_dual(case(dual)).tangent
    torch.testing.assert_close(tangent, 2 * case.exact(x)[1].float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["gelu", "silu", "mish", "softplus", "prelu"])
def test_autocast_gives_torchs_dtype(name, dtype, x):
    x = x.to(dtype)
    arguments = [torch.tensor([0.25])] if name == "prelu" else []
    with torch.autocast(x.device.type, torch.bfloat16):
        found, expected = (getattr(space, name)(x, *arguments) for space in (nonlin, F))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_under_autocast_changes_no_gradient(reentrant, x):
    torch.manual_seed(0)
    block = torch.nn.Sequential(
        torch.nn.Linear(12, 32),
        nonlin.nn.GELU(),
        nonlin.nn.Snake(learn="alpha", channels=32),
        torch.nn.Linear(32, 12),
        nonlin.nn.ReLU(inplace=True),
    )

    def gradients(run):
        block.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16):
            y = run(x.view(8, 12))
        y.float().square().sum().backward()
        return [parameter.grad for parameter in block.parameters()]

    found = gradients(lambda x: checkpoint(block, x, use_reentrant=reentrant))
    torch.testing.assert_close(found, gradients(block), rtol=0, atol=0)


@pytest.mark.parametrize("function", [nonlin.gelu, nonlin.softmax])
def test_a_saved_tensor_whose_memory_was_freed_is_refused(function, x):
    hidden = x * 2
    y = function(hidden)
    loss = y.sum()
    for tensor in (hidden, y):
        tensor.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="has been freed"):
        loss.backward()


def test_a_summed_gradient_may_be_changed_in_place():
    beta = torch.rand(4, 1, requires_grad=True)
    (found,) = torch.autograd.grad(nonlin.swish(torch.randn(3, 4, 32), beta).sum(), beta)
    expected = found + beta
    assert torch.equal(found.add_(beta), expected)


def test_a_number_beyond_float32_is_taken_with_and_without_a_gradient():
    for x in (torch.ones(2), torch.ones(2, requires_grad=True)):
        assert nonlin.hardtanh(x, -1e39, 1e39).tolist() == [1, 1]


def test_squareplus_has_no_curvature_at_infinity_and_a_slope_far_out():
    x = torch.tensor([-torch.inf, torch.inf], requires_grad=True)
    assert torch.autograd.grad(nonlin.squareplus.derivative(x).sum(), x)[0].tolist() == [0, 0]
    slope = nonlin.squareplus.derivative(torch.tensor([-1.5e19]), 1e6)
    assert slope.item() == pytest.approx(1e6 / 4 / 1.5e19**2, rel=1e-5, abs=0)
