"""Indices, masks and sums, on awkward sizes and strides, against torch in float64."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import nonlin
from nonlin.kernels.cuda import blocks
from support.comparing import assert_same_function

pytestmark = pytest.mark.usefixtures("through_triton")


def swish(x, beta):
    return x * torch.sigmoid(beta * x)


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("length", [1, 7, 8, 2047, 2048, 2049, 4104])
def test_writes_its_elements_and_no_others(length, start):
    whole = torch.randn(length + 4096)
    expected = whole.clone()
    F.silu(expected[start : start + length], inplace=True)
    nonlin.silu(whole[start : start + length], inplace=True)
    torch.testing.assert_close(whole, expected)


@pytest.mark.parametrize("shape", [(3, 33), (65, 24), (5, 500), (2, 2049)])
def test_writes_its_rows_and_no_others(shape):
    whole = torch.randn(shape[0] + 64, shape[1] + 40)
    expected = whole.clone()
    F.silu(expected[: shape[0], : shape[1]], inplace=True)
    nonlin.silu(whole[: shape[0], : shape[1]], inplace=True)
    torch.testing.assert_close(whole, expected)


@settings(max_examples=30)
@given(st.data())
def test_any_view_with_any_broadcast_parameter(data):
    shape = [*data.draw(st.lists(st.integers(1, 7), max_size=3)), data.draw(st.integers(1, 70))]
    steps = tuple(slice(None, None, data.draw(st.integers(1, 3))) for _ in shape)
    order = data.draw(st.permutations(range(len(shape))))
    torch.manual_seed(0)
    x = torch.randn(shape)[steps].permute(order)
    beta = torch.rand([data.draw(st.sampled_from([1, size])) for size in x.shape])
    assert_same_function(nonlin.swish, swish, x, beta, twice=False)


@pytest.mark.parametrize(
    ("shape", "parameter"),
    [
        ((4099,), ()),
        ((600, 33), (33,)),
        ((9, 4096), (4096,)),
        ((2, 3, 4000), (3, 1)),
        ((3, 5, 40), (3, 1, 40)),
    ],
)
def test_a_parameters_gradient_is_summed_across_tiles(shape, parameter):
    x, beta = torch.randn(shape), torch.rand(parameter)
    assert_same_function(nonlin.swish, swish, x, beta, twice=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", ["first", "second", "interleaved"])
def test_packed_halves(layout, dtype):
    def peer(x):
        first, second = (x[:, ::2], x[:, 1::2]) if layout == "interleaved" else x.chunk(2, -1)
        return first * F.silu(second) if layout == "second" else F.silu(first) * second

    x = torch.randn(19, 2 * 52, dtype=dtype)
    assert_same_function(lambda x: nonlin.swiglu(x, layout=layout), peer, x, twice=False)


ROW_OPERATIONS = {"layer_norm": 2, "rms_norm": 1, "softmax": 0, "log_softmax": 0}


@pytest.mark.parametrize(
    "shape", [(2,), (3, 90, 33), (9, 1000), (5, 2049), (5, 8200), (2, 16385)], ids=str
)
@pytest.mark.parametrize("name", ROW_OPERATIONS)
def test_rows_that_share_a_block_fill_one_or_need_several(name, shape):
    def call(space):
        function = getattr(space, name)
        if ROW_OPERATIONS[name]:
            return lambda x, *weights: function(x, shape[-1:], *weights, eps=1e-3)
        return lambda x: function(x, -1)

    weights = torch.randn(ROW_OPERATIONS[name], shape[-1])
    assert_same_function(call(nonlin), call(F), torch.randn(shape), *weights, twice=False)


@pytest.mark.parametrize("columns", [45, 16385])
def test_nan_spoils_its_own_row_and_minus_infinity_none(columns):
    x = torch.randn(3, columns) - 1000
    x[0, : columns // 2], x[1, -1] = -math.inf, math.nan
    torch.testing.assert_close(nonlin.softmax(x), x.softmax(-1), equal_nan=True)


@pytest.mark.parametrize("columns", [64, 16392])
def test_norms_of_rows_whose_squares_overflow(columns):
    x = torch.randn(2, columns) * torch.tensor([[1e30], [1]])
    for name in ("layer_norm", "rms_norm"):
        expected = getattr(F, name)(x.double(), (columns,), eps=1e-5).float()
        torch.testing.assert_close(getattr(nonlin, name)(x, columns, eps=1e-5), expected)


@pytest.mark.parametrize("columns", [64, 4096, 8200, 16392])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_sums_that_only_some_rows_of_a_tile_need(name, columns):
    def call(space):
        return lambda x, weight: getattr(space, name)(x, (columns,), weight, eps=1e-5)

    x = torch.randn(5, columns)
    x[1] *= 1e20
    x[3] += 3
    assert_same_function(call(nonlin), call(F), x, torch.randn(columns), twice=False)


def test_offsets_beyond_32_bits():
    memory = torch.empty(2**31 + 2**20, dtype=torch.bfloat16)  # Few of its pages are touched.
    far = 2**30 + 8
    for shape, strides in [((3,), (far,)), ((3, 40), (far, 1)), ((3, 2048), (far, 1))]:
        x = memory.as_strided(shape, strides).normal_()
        torch.testing.assert_close(nonlin.silu(x), F.silu(x.contiguous()))
        torch.testing.assert_close(nonlin.softmax(x), x.contiguous().softmax(-1))


def test_dropout_has_one_mask_whatever_the_strides_and_again_in_backward():
    x = torch.ones(70, 200)[:, :100].requires_grad_()
    results = []
    for each in (x, x.contiguous()):
        torch.manual_seed(1)
        results.append(nonlin.dropout(each, 0.25))
    assert torch.equal(*results)
    assert (results[0] == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(torch.autograd.grad(results[0].sum(), x)[0], results[0])


@pytest.mark.parametrize("shape", [(), (1,), (5,)])
def test_seeds_in_tensors_do_not_widen_the_result(shape):
    found = nonlin.dropout(torch.ones(shape, dtype=torch.bfloat16))
    assert (found.shape, found.dtype) == (shape, torch.bfloat16)


def test_a_feed_forward_block_recomputes_its_hidden_tensor():
    block = nonlin.nn.FeedForward(24, 40, "silu", gated=True, dropout=0.2)
    x, hidden = torch.randn(50, 24), []
    block.down.register_forward_pre_hook(
        lambda _, inputs: hidden.append(inputs[0].detach().clone())
    )
    grad_output = torch.randn(50, 24)
    block(x).backward(grad_output)
    torch.testing.assert_close(block.down.weight.grad, grad_output.T @ hidden[0])


@given(st.integers(1, 2**18), st.integers(1, 2**18), st.booleans(), st.booleans())
def test_tiles_are_whole_blocks_and_fit_the_grid(rows, columns, whole_rows, sums_columns):
    layout = blocks.Layout((rows, columns), ((columns, 1),))
    tiling = blocks.tile(layout, whole_rows, sums_columns)
    assert tiling.columns.bit_count() == 1
    assert tiling.rows * tiling.columns % blocks.BLOCK_ELEMENTS == 0 or tiling.rows == 1
    assert tiling.columns >= columns or not whole_rows
    assert math.prod(tiling.counts(layout)) < 2**31
