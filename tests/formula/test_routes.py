"""Random formulas, shapes, strides and dtypes: a kernel agrees with the fallback."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nonlin
from nonlin.ops import uses_kernel
from support.formulas import texts

# These magnify no error by much, so that one tolerance serves every formula.
NAMES = ("tanh", "sigmoid", "sin", "cos", "atan", "erf", "asinh", "gelu", "mish", "softplus")
UNARY = [*(f"{name}({{}})" for name in NAMES), "exp(-{}**2)", "sqrt(1 + {}**2)", "(-{})"]
BINARY = ["({} + {})", "({} - {})", "({} * tanh({}))", "({} / (2 + cos({})))"]
BINARY += ["where(x > a, {}, {})", "logaddexp({}, {})"]
LEAVES = ["x", "x", "a", "b", "0.3", "relu(x)", "max(x, b)", "abs(a)"]
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])


@st.composite
def tensors(draw, shape, dtype):
    """Random numbers, with the axes in any order in memory and gaps along each."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, 3])) for _ in shape]
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    whole = torch.randn([shape[axis] * steps[axis] for axis in order], generator=generator)
    whole = whole.to(dtype).permute([order.index(axis) for axis in range(len(shape))])
    return whole[tuple(slice(None, None, step) for step in steps)]


@st.composite
def operands(draw):
    """An input and two parameters that broadcast against it."""
    shape = draw(st.lists(st.sampled_from([2, 3, 1, 5, 13, 17]), max_size=3))
    shape.insert(draw(st.integers(0, len(shape))), draw(st.sampled_from([70, 4, 33, 1, 0])))
    dtype = draw(DTYPES)
    drawn = [draw(tensors(shape, dtype))]
    for _ in range(2):
        own = [size if draw(st.booleans()) else 1 for size in shape][draw(st.integers(0, 4)) :]
        drawn.append(draw(tensors(own, draw(st.sampled_from([dtype, torch.float32])))))
    return drawn


@settings(max_examples=50)
@given(texts(UNARY, BINARY[:4], LEAVES, 3), st.sampled_from(BINARY), operands())
def test_values_and_gradients_agree(text, outer, tensors):
    activation = nonlin.get(f"a = None; b = None; {outer.format(text, 'sin(a * x + b)')}")
    leaves = [tensor.requires_grad_() for tensor in tensors]
    assert uses_kernel(*leaves) or not leaves[0].numel()
    value = activation(*leaves)
    grad_output = torch.randn(value.shape, generator=torch.Generator().manual_seed(0)).to(
        value.dtype
    )
    found = value, *torch.autograd.grad(value, leaves, grad_output)

    # The fallback, which vmap takes, runs on the same numbers in the same dtypes.
    def by_torch(*leaves):
        return torch.vmap(lambda _: activation(*leaves))(torch.zeros(1))[0]

    value = by_torch(*leaves)
    expected = value, *torch.autograd.grad(value, leaves, grad_output)
    for own, other in zip(found, expected, strict=True):
        terms = value.numel() / max(other.numel(), 1)
        rounding = 2 * torch.finfo(other.dtype).eps
        # A short polynomial, where a 16-bit result allows one, errs by 2^-13 in each term.
        each = 2e-5 if value.dtype == torch.float32 else 2e-3
        torch.testing.assert_close(own, other, rtol=rounding + each, atol=each * terms**0.5)
