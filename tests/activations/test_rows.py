"""LayerNorm, RMSNorm, softmax and log_softmax."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import nonlin
from support.comparing import assert_same_function, saved_bytes

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def call(space, name):
    """The function over the last dimension, taking the input and any weights."""
    function = getattr(space, name)
    if "softmax" in name:
        return lambda x: function(x, -1)
    return lambda x, *weights: function(x, x.shape[-1:], *weights, eps=1e-5)


WEIGHTS = {"layer_norm": 2, "rms_norm": 1, "softmax": 0, "log_softmax": 0}
every_name = pytest.mark.parametrize("name", WEIGHTS)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(3,), (7, 33), (2, 3, 128), (300, 200), (2, 40_000)], ids=str)
@every_name
def test_values_and_gradients(name, shape, dtype):
    inputs = [3 * torch.randn(shape) + 1, *torch.randn(WEIGHTS[name], shape[-1])]
    inputs = [each.to(dtype) for each in inputs]
    assert_same_function(call(nonlin, name), call(F, name), *inputs, twice=False)


@every_name
def test_second_derivatives(name):
    inputs = [torch.randn(4, 50), *torch.randn(WEIGHTS[name], 50)]
    assert_same_function(call(nonlin, name), call(F, name), *inputs)


@settings(max_examples=40)
@given(st.data())
@every_name
def test_views_without_weights(name, data):
    shape = data.draw(st.lists(st.integers(1, 12), min_size=1, max_size=3))
    order = data.draw(st.permutations(range(len(shape) + 1)))
    x = torch.randn([*shape, 70])[..., : data.draw(st.integers(8, 70))].permute(order)
    if x.shape[-1] > 3 or "softmax" in name:  # Normalising so few is ill-conditioned.
        assert_same_function(call(nonlin, name), call(F, name), x, twice=False)


@pytest.mark.parametrize("dim", [0, 1, -1])
@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax_along_any_dimension(name, dim):
    x = torch.randn(5, 40, 6).transpose(1, 2).contiguous().transpose(1, 2)
    ours, theirs = (lambda x, space=space: getattr(space, name)(x, dim) for space in (nonlin, F))
    assert_same_function(ours, theirs, x)
    assert ours(x).stride() == theirs(x).stride()


def test_a_norm_over_two_dimensions():
    assert_same_function(
        lambda x, *affine: nonlin.layer_norm(x, (4, 9), *affine),
        lambda x, *affine: F.layer_norm(x, (4, 9), *affine),
        torch.randn(5, 4, 9),
        *torch.randn(2, 4, 9),
    )


def test_a_large_mean():
    found = nonlin.layer_norm(torch.tensor([40000.0, 40001.0, 40002.0, 40003.0]), 4)
    torch.testing.assert_close(found, torch.tensor([-1.341635, -0.447212, 0.447212, 1.341635]))
    x = torch.randn(8, 777) + 1e6
    assert_same_function(call(nonlin, "layer_norm"), call(F, "layer_norm"), x, twice=False)


@pytest.mark.parametrize("size", [1e14, 1e20, 1e30, 3e38])
@every_name
def test_huge_values(name, size):
    x = torch.rand(4, 300) * size
    x[0] = size
    expected = call(F, name)(x.double())
    if name == "layer_norm":
        expected[0] = 0  # Even in float64, torch's mean of equal numbers can be an ulp off.
    torch.testing.assert_close(call(nonlin, name)(x), expected.float())


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_masked_and_broken_rows(name):
    x = torch.randn(4, 50)
    x[0, 10:], x[1], x[2, 3], x[3, 49] = -math.inf, -math.inf, math.inf, math.nan
    torch.testing.assert_close(call(nonlin, name)(x), call(F, name)(x), equal_nan=True)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_nan_spoils_its_own_row_alone(name):
    x = torch.randn(3, 45)
    x[1, 44] = math.nan
    assert call(nonlin, name)(x).isnan().sum(1).tolist() == [0, 45, 0]


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_float32_weights_on_bfloat16_give_torchs_dtype_and_stay_fused(name, autocast):
    x, weights = torch.randn(6, 64).bfloat16().requires_grad_(), torch.randn(WEIGHTS[name], 64)
    with torch.autocast(x.device.type, enabled=autocast):
        found = call(nonlin, name)(x, *weights)
        if x.is_cuda and name == "layer_norm" and not autocast:  # torch refuses that mixture.
            expected = call(F, name)(x.float(), *weights).bfloat16()
        else:
            expected = call(F, name)(x, *weights)
    torch.testing.assert_close(found, expected)
    assert "Nonlin" in found.grad_fn.name()


@pytest.mark.parametrize("weight_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("compiled", [False, True])
def test_rms_norm_in_the_cast_orders_of_llama_and_gemma(weight_dtype, compiled):
    x, weight = torch.randn(64, 96).bfloat16(), torch.randn(96).to(weight_dtype)
    normal = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
    norm = torch.compile(nonlin.rms_norm, backend="eager") if compiled else nonlin.rms_norm
    for found, expected in [
        (norm(x, 96, weight, 1e-6, round_first=True), weight * normal.bfloat16()),
        (norm(x, 96, weight, 1e-6, offset=1), (normal * (1 + weight.float())).bfloat16()),
    ]:
        assert found.dtype == expected.dtype
        assert (found != expected).float().mean() < 0.002  # The other order differs in a quarter.


def test_softmax_widens_on_request():
    x = torch.randn(4, 60).bfloat16()
    ours, theirs = (lambda x, s=s: s.softmax(x, -1, dtype=torch.float32) for s in (nonlin, F))
    torch.testing.assert_close(ours(x), theirs(x))
    x.requires_grad_()
    found, expected = (torch.autograd.grad(f(x)[:, 0].sum(), x) for f in (ours, theirs))
    torch.testing.assert_close(found, expected)


@every_name
def test_backward_keeps_one_tensor_of_the_inputs_size(name):
    x = torch.randn(32, 64, requires_grad=True)
    assert saved_bytes(lambda: call(nonlin, name)(x)) == x.nbytes


def test_weight_gradients_do_not_depend_on_the_thread_count():
    x, weight, before = torch.randn(999, 300), torch.randn(300), torch.get_num_threads()
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        y = nonlin.rms_norm(x, 300, weight.requires_grad_())
        results += torch.autograd.grad(y, weight, x)
    torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_shapes_that_do_not_fit_are_refused(name):
    for arguments in [((5,),), ((8,), torch.ones(7))]:
        with pytest.raises((RuntimeError, ValueError), match="normalized_shape"):
            getattr(nonlin, name)(torch.ones(3, 8), *arguments)


@pytest.mark.parametrize(
    ("name", "argument"), [("LayerNorm", 40), ("RMSNorm", 40), ("Softmax", 1), ("LogSoftmax", 1)]
)
def test_modules_stand_in_for_torchs(name, argument):
    ours, theirs = (getattr(space, name)(argument) for space in (nonlin.nn, torch.nn))
    theirs.load_state_dict(ours.state_dict())
    x = torch.randn(3, 40)
    assert isinstance(ours, type(theirs))
    torch.testing.assert_close(ours(x), theirs(x))
    torch.testing.assert_close(torch.compile(ours, fullgraph=True, backend="eager")(x), theirs(x))
    torch.testing.assert_close(torch.func.vmap(ours)(x[None])[0], theirs(x))
    torch.testing.assert_close(torch.fx.symbolic_trace(ours)(x), theirs(x))


@pytest.mark.parametrize("function", [nonlin.softmax, nonlin.log_softmax])
def test_a_softmax_does_not_guess_its_dimension(function):
    x = torch.randn(2, 3, 4)
    assert torch.equal(function(x), function(x, 2))
    with pytest.raises(TypeError, match="as in dim=-1"):
        function(x, None)


@pytest.mark.cpu_only
@every_name
@given(columns=st.sampled_from([5, 24, 32, 64, 96, 100, 768, 2050]), rows=st.integers(2, 70))
@settings(max_examples=12)
def test_a_rows_result_does_not_depend_on_the_others(name, columns, rows):
    x, weights = torch.randn(rows, columns), torch.randn(WEIGHTS[name], columns)
    function = call(nonlin, name)
    assert torch.equal(function(x, *weights)[-1], function(x[-1], *weights))


@pytest.mark.parametrize("shape", [(1,), (1, 1)])
def test_a_layer_norm_of_one_value_gives_its_weight_no_gradient(shape):
    x, weight = torch.randn(4096, *shape) * 1e4, torch.ones(shape, requires_grad=True)
    y = nonlin.layer_norm(x, shape, weight, torch.full(shape, 3.0))
    y.backward(torch.randn_like(y))
    assert (y == 3).all() and weight.grad == 0


def test_a_layer_norm_of_one_value_sums_the_gradient_of_its_bias_in_float32():
    x, bias = torch.randn(4096, 1).bfloat16(), torch.zeros(1).bfloat16().requires_grad_()
    nonlin.layer_norm(x, 1, torch.ones(1).bfloat16(), bias).sum().backward()
    assert bias.grad == 4096
