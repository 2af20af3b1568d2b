"""Layouts, odd tensors and NumPy arrays."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

import nonlin
from nonlin.measure.memory import allocated
from support.catalogue import PLAIN_FORMULAS, gradient

LAYOUTS = {
    "half of a chunk": lambda x: x.chunk(2, -1)[1],
    "transposed": lambda x: x.transpose(0, 3),
    "transposed half": lambda x: x.chunk(2, -1)[0].transpose(1, 3),
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "every third": lambda x: x[..., ::3],
    "expanded": lambda x: x[:, :1].expand(-1, 7, -1, -1),
    "overlapping": lambda x: x.flatten().unfold(0, 20, 3),
    "unaligned": lambda x: x.flatten()[1:],
    "scalar": lambda x: x[1, 1, 1, 1],
    "empty": lambda x: x[:, :0],
}


@pytest.fixture
def x():
    return torch.randn(2, 3, 5, 38)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_contiguous_result_with_torchs_strides(layout, dtype, x):
    view = LAYOUTS[layout](x.to(dtype))
    found = nonlin.silu(view)
    assert torch.equal(found, nonlin.silu(view.contiguous()))
    assert found.stride() == F.silu(view).stride()
    assert torch.equal(gradient(nonlin.silu, view), gradient(nonlin.silu, view.contiguous()))
    torch.testing.assert_close(found, F.silu(view))


@given(st.data())
def test_views_and_broadcast_parameters_agree_with_torch(data):
    shape = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=4))
    order = data.draw(st.permutations(range(len(shape))))
    steps = tuple(slice(None, None, data.draw(st.integers(1, 2))) for _ in shape)
    torch.manual_seed(0)
    x = torch.randn(shape)[steps].permute(order).requires_grad_()
    beta = torch.rand([data.draw(st.sampled_from([1, size])) for size in x.shape]).requires_grad_()
    grad_output = torch.randn(x.shape)
    found, expected = (
        (y, *torch.autograd.grad(y, (x, beta), grad_output))
        for y in (nonlin.swish(x, beta), PLAIN_FORMULAS["swish"](x, beta))
    )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("shape", [(), (38,)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_parameter_promotes_as_in_torch(dtype, shape, x):
    x, beta = x.bfloat16(), torch.full(shape, 0.5, dtype=dtype, requires_grad=True)
    found = nonlin.swish(x, beta)
    assert found.dtype == (x * beta).dtype
    exact = PLAIN_FORMULAS["swish"](x.double(), beta.double())
    torch.testing.assert_close(found, exact.to(found.dtype))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), beta) for y in (found, exact)))


def test_a_negative_bit_view(x):
    view = torch._neg_view(x)
    torch.testing.assert_close(nonlin.silu(view), F.silu(-x))
    torch.testing.assert_close(nonlin.swish(x, view), x * torch.sigmoid(-x * x))
    x.requires_grad_()
    found, expected = (torch.autograd.grad(f(x), x, view) for f in (nonlin.silu, F.silu))
    torch.testing.assert_close(found, expected)


def test_a_zero_tensor_without_storage():
    zeros = torch._efficientzerotensor(64, device=torch.get_default_device())
    assert torch.equal(nonlin.sigmoid(zeros[8:]), torch.full((56,), 0.5))


def test_the_default_device_does_not_move_the_result(x):
    with torch.device("meta"):
        found = nonlin.silu(x), gradient(nonlin.silu, x), nonlin.swish(x, 0.3)
    expected = F.silu(x), gradient(F.silu, x), x * torch.sigmoid(0.3 * x)
    torch.testing.assert_close(found, expected)


def test_a_subclass_keeps_its_type(x):
    class Tagged(torch.Tensor):
        pass

    found = nonlin.silu(x.as_subclass(Tagged))
    assert type(found) is Tagged
    torch.testing.assert_close(found.as_subclass(torch.Tensor), F.silu(x))


def test_a_jagged_tensor():
    parts = [torch.linspace(-3, 3, 8).view(2, 4), torch.linspace(-1, 1, 12).view(3, 4)]
    found = nonlin.silu(torch.nested.nested_tensor(parts, layout=torch.jagged))
    torch.testing.assert_close(list(found.unbind()), [F.silu(part) for part in parts])


@pytest.mark.cpu_only
def test_a_distributed_tensor(x):
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        sharded = DTensor.from_local(x, init_device_mesh("cpu", (1,)), [Shard(0)])
        for name in ("gelu", "silu", "elu", "relu"):
            ours, theirs = nonlin.get(name), getattr(F, name)
            assert ours(sharded).placements == (Shard(0),)
            torch.testing.assert_close(ours(sharded).to_local(), theirs(x))
            torch.testing.assert_close(gradient(ours, sharded).to_local(), gradient(theirs, x))
    finally:
        torch.distributed.destroy_process_group()


def test_more_than_two_to_the_31_elements(pytestconfig):
    if pytestconfig.getoption("device") == "interpreter":
        pytest.skip("Too slow to interpret; tests/cuda reaches as far with a long stride.")
    period = torch.linspace(-4, 4, 1021).bfloat16()  # A prime, so a wrapped offset shows.
    x = period.repeat(2**31 // len(period) + 2)
    nonlin.silu(x, inplace=True)  # In place, to need only 4 GiB.
    expected = nonlin.silu(period)
    rows = x.view(-1, len(period))
    for checked in (rows[::997], rows[-4:]):
        assert torch.equal(checked, expected.expand_as(checked))
    far_apart = x[:: 2**30 + 1]
    assert torch.equal(nonlin.tanh(far_apart), nonlin.tanh(far_apart.contiguous()))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.cpu_only
def test_numpy_in_and_out(dtype):
    array = np.linspace(-4, 4, 60, dtype=dtype).reshape(6, 10)
    wide = array.astype(np.float64)
    for found, exact in [
        (nonlin.sigmoid(array), expit(wide)),
        (nonlin.sigmoid.derivative(array), expit(wide) * expit(-wide)),
        (nonlin.swish(array, array[0]), wide * expit(wide * wide[0])),
    ]:
        assert type(found) is np.ndarray
        assert found.dtype == dtype
        np.testing.assert_allclose(found, exact, rtol=20 * np.finfo(dtype).eps, atol=1e-7)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "view",
    [
        lambda array: array.T,
        lambda array: array[::-1, ::2],
        lambda array: np.broadcast_to(array, (2, 6, 10)),
        lambda array: array.astype(array.dtype.newbyteorder()),
    ],
    ids=["transposed", "reversed", "read-only", "byte-swapped"],
)
@pytest.mark.cpu_only
def test_numpy_views(view):
    array = view(np.linspace(-4, 4, 60, dtype=np.float32).reshape(6, 10))
    np.testing.assert_allclose(nonlin.tanh(array), np.tanh(array), rtol=1e-6)


@pytest.mark.cpu_only
def test_numpy_in_place_writes_into_the_array():
    array = np.linspace(-4, 4, 60, dtype=np.float32)
    expected = np.maximum(array, 0)
    assert np.shares_memory(nonlin.relu(array, inplace=True), array)
    np.testing.assert_array_equal(array, expected)


@pytest.mark.cpu_only
def test_numpy_in_place_on_a_reversed_view_is_never_lost():
    array = np.array([-1.0, 2.0], dtype=np.float32)
    try:
        nonlin.relu(array[::-1], inplace=True)
    except ValueError:
        assert array.tolist() == [-1, 2]
    else:
        assert array.tolist() == [0, 2]


@pytest.mark.cpu_only
def test_numpy_in_place_refuses_a_read_only_array():
    array = np.full(8, -1, dtype=np.float32)
    array.flags.writeable = False
    with pytest.raises(ValueError, match=r"read-only|writ"):
        nonlin.relu(array, inplace=True)
    assert (array == -1).all()


def test_the_torch_route_frees_each_intermediate_after_its_last_use():
    activation = nonlin.get("t = x; " + "t = sin(t) * t + x; " * 50 + "t")
    x = torch.ones(10_000, dtype=torch.float64)
    assert allocated(lambda: activation(x)).peak <= 4 * x.nbytes


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_strided_nested_tensor():
    function = nonlin.activation(lambda x, a=1.0: x * torch.erf(a * x))
    parts = [torch.randn(2, 4), torch.randn(3, 4)]
    found = function(torch.nested.nested_tensor(parts), 2.0)
    torch.testing.assert_close(found.unbind(), [x * torch.erf(2 * x) for x in parts])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "convert",
    [
        lambda x: torch.nested.nested_tensor(list(x)),
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
        torch.Tensor.to_mkldnn,
    ],
    ids=["nested", "coo", "csr", "mkldnn"],
)
@pytest.mark.cpu_only
def test_a_tensor_without_strides_after_a_dense_one(convert):
    x = torch.randn(4, 8)
    expected, odd = nonlin.tanh(x), convert(x)
    found = nonlin.tanh(odd)
    found = torch.stack(found.unbind()) if odd.is_nested else found.to_dense()
    torch.testing.assert_close(found, expected)
