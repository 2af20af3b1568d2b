"""`Activation.module`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F

import nonlin
from support.catalogue import DEFAULT_CASES, PLAIN_FORMULAS

plain_snake = PLAIN_FORMULAS["snake"]


@pytest.fixture
def x():
    return torch.randn(2, 3, 4, 5)


@pytest.mark.parametrize("case", DEFAULT_CASES, ids=str)
def test_every_activation_has_a_module(case, x):
    module = nonlin.get(case.name).module(**case.values).eval()
    torch.testing.assert_close(module(x), case.peer(x))
    assert not module.state_dict()


def test_a_fixed_value_can_be_changed_later(x):
    module = nonlin.elu.module(alpha=2.0)
    assert repr(module) == "ActivationModule(elu, alpha=2.0)"
    module(x)
    module.alpha = 0.5
    torch.testing.assert_close(module(x), F.elu(x, 0.5))


def test_an_option_is_passed_on(x):
    module = nonlin.gelu.module(approximate="tanh")
    torch.testing.assert_close(module(x), F.gelu(x, approximate="tanh"))


def test_rrelu_is_random_only_in_training(x):
    module = nonlin.rrelu.module()
    assert not torch.equal(module(x), module(x))
    torch.testing.assert_close(module.eval()(x), F.rrelu(x))


def test_in_place(x):
    expected = F.silu(x)
    assert nonlin.silu.module(inplace=True)(x) is x
    torch.testing.assert_close(x, expected)


@pytest.mark.parametrize(
    ("channels", "dim", "shape"),
    [(None, 1, ()), (2, 0, (2, 1, 1, 1)), (3, 1, (3, 1, 1)), (4, -2, (4, 1)), (5, -1, (5,))],
)
def test_a_learned_parameter_gets_torchs_gradient(channels, dim, shape, x):
    module = nonlin.snake.module(learn=["alpha"], channels=channels, dim=dim)
    torch.nn.init.uniform_(module.alpha, 0.5, 2.0)
    found, expected = module(x), plain_snake(x, module.alpha.view(shape))
    torch.testing.assert_close(found, expected)
    gradients = [torch.autograd.grad(y.sum(), module.alpha) for y in (found, expected)]
    torch.testing.assert_close(*gradients)
    assert list(module.state_dict()) == ["alpha"]


@pytest.mark.parametrize(("channels", "dim"), [(3, 1), (5, -1)])
def test_prelu_learns_along_any_dimension(channels, dim, x):
    start = torch.linspace(0.1, 0.5, channels)
    module = nonlin.prelu.module(learn="weight", channels=channels, dim=dim, weight=start)
    torch.testing.assert_close(module(x), F.prelu(x.movedim(dim, 1), start).movedim(1, dim))
    assert module.weight.data_ptr() != start.data_ptr()


def test_a_fixed_tensor_is_a_buffer(x):
    alpha = torch.tensor([0.5, 1.0, 2.0])
    module = nonlin.snake.module(alpha=alpha).double()
    assert module.alpha.dtype == torch.float64
    assert not list(module.parameters())
    expected = plain_snake(x.double(), alpha.view(3, 1, 1))
    torch.testing.assert_close(module(x.double()), expected)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
@pytest.mark.parametrize("name", ["snake", "swish"])
def test_a_copy_is_independent(clone, name, x):
    activation = nonlin.get(name)
    module = activation.module(learn=list(activation.defaults), channels=3)
    twin, before = clone(module), module(x)
    torch.nn.init.constant_(next(module.parameters()), 3.0)
    assert torch.equal(twin(x), before)
    assert not torch.equal(module(x), before)


@pytest.mark.parametrize(
    "transform",
    [
        lambda module, x: torch.compile(module, fullgraph=True, backend="aot_eager"),
        lambda module, x: torch.fx.symbolic_trace(module),
        lambda module, x: torch.export.export(module, (x,)).module(),
    ],
    ids=["compile", "fx", "export"],
)
def test_it_can_be_traced(transform, x):
    alpha = torch.tensor([0.5, 1.0, 2.0])
    module = nonlin.snake.module(learn=["alpha"], channels=3, alpha=alpha)
    torch.testing.assert_close(transform(module, x)(x), plain_snake(x, alpha.view(3, 1, 1)))


@pytest.mark.parametrize(
    ("name", "arguments", "error", "message"),
    [
        ("snake", {"learn": ["beta"]}, ValueError, "no parameter 'beta'.*alpha"),
        ("snake", {"beta": 1.0}, TypeError, "no 'beta'.*alpha"),
        ("snake", {"alpha": "1"}, TypeError, "number or a tensor for alpha"),
        ("snake", {"channels": 3}, ValueError, "learn="),
        ("snake", {"learn": "alpha", "channels": 0}, ValueError, "positive integer"),
        ("snake", {"learn": "alpha", "channels": 3, "alpha": torch.ones(2)}, ValueError, "shape"),
        ("prelu", {}, TypeError, r"module\(weight="),
        ("gelu", {"approximate": "erf"}, ValueError, "one of"),
    ],
)
def test_bad_arguments_are_explained(name, arguments, error, message):
    with pytest.raises(error, match=message):
        nonlin.get(name).module(**arguments)


def test_a_parameter_may_not_hide_a_modules_attribute():
    @nonlin.activation
    def scaled(x, half=0.5):
        return x * half

    with pytest.raises(ValueError, match="Rename"):
        scaled.module()


@pytest.mark.parametrize("shape", [(3,), (3, 1), (2, 4, 3)])
def test_a_wrong_channel_count_is_explained(shape):
    with pytest.raises(ValueError, match="3 channels along dim=1"):
        nonlin.snake.module(learn="alpha", channels=3)(torch.ones(shape))
