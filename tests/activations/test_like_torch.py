"""Functions that share a name with torch's: signatures, and torch's own sample inputs."""

import inspect

import pytest
import torch
import torch.nn.functional as F

import nonlin
from nonlin.activations.accuracy import sample_inputs
from nonlin.activations.kinds import ExactInTorch
from nonlin.ops import pointwise
from support.catalogue import CASES, TORCH_CASES, gradient

pytestmark = pytest.mark.cpu_only

every_name = pytest.mark.parametrize("name", [case.name for case in TORCH_CASES])

# torch's C functions have no signature to inspect; these are from its documentation.
BUILTIN_SIGNATURES = {
    "logsigmoid": lambda input: None,
    "prelu": lambda input, weight: None,
    "softplus": lambda input, beta=1, threshold=20: None,
    "gelu": lambda input, approximate="none": None,
    "softshrink": lambda input, lambd=0.5: None,
    "hardshrink": lambda input, lambd=0.5: None,
}


@pytest.fixture(scope="module")
def op_infos():
    # The import freezes the flags of torch.backends for all later tests; this thaws them again.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db

    plain = [info for info in op_db if not info.variant_test_name]
    return {info.name.removeprefix("nn.functional."): info for info in plain}


def arguments(function):
    return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]


@every_name
def test_signature_is_torchs(name):
    ours = arguments(getattr(nonlin, name))
    theirs = arguments(BUILTIN_SIGNATURES.get(name) or getattr(F, name))
    assert ours[: len(theirs)] == theirs
    assert ours[len(theirs) :] in ([], [("inplace", False)])


def samples(info, dtype, requires_grad=False):
    yield from info.sample_inputs("cpu", dtype, requires_grad=requires_grad)
    for sample in info.sample_inputs("cpu", dtype, requires_grad=requires_grad):
        yield sample.noncontiguous()


def run(function, sample):
    torch.manual_seed(0)
    return function(sample.input, *sample.args, **sample.kwargs)


def with_gradients(function, sample):
    output = run(function, sample)
    given = [sample.input, *sample.args, *sample.kwargs.values()]
    tensors = [value for value in given if getattr(value, "requires_grad", False)]
    return output, *torch.autograd.grad(output, tensors, torch.rand(output.shape).to(output.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@every_name
def test_samples_forward_and_backward(name, dtype, op_infos):
    for sample in samples(op_infos[name], dtype, requires_grad=True):
        found = with_gradients(getattr(nonlin, name), sample)
        torch.testing.assert_close(found, with_gradients(getattr(F, name), sample))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@every_name
def test_samples_in_16_bits(name, dtype, op_infos):
    def widened(value):
        return value.float() if isinstance(value, torch.Tensor) else value

    for sample in samples(op_infos[name], dtype):
        if sample.kwargs.get("training"):
            continue  # Random slopes are drawn differently in each dtype.
        # torch rounds after each step of softsign and tanhshrink, so its float32 is the peer.
        expected = run(getattr(F, name), sample.transform(widened)).to(dtype)
        torch.testing.assert_close(run(getattr(nonlin, name), sample), expected)


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.complex64], ids=str)
@pytest.mark.parametrize("name", ["relu", "relu6", "sigmoid", "tanh", "softsign", "tanhshrink"])
def test_samples_in_other_dtypes(name, dtype, op_infos):
    info = op_infos[name]
    if dtype not in info.supported_dtypes("cpu"):
        with pytest.raises((RuntimeError, TypeError)):
            getattr(nonlin, name)(torch.ones(3, dtype=dtype))
        return
    for sample in samples(info, dtype):
        found, expected = (run(getattr(space, name), sample) for space in (nonlin, F))
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("name", ["prelu", "rrelu", "softshrink", "hardtanh", "gelu"])
def test_refuses_what_torch_refuses(name, op_infos):
    errors = list(op_infos[name].error_inputs("cpu"))
    assert errors
    for error in errors:
        # The message must name the argument at fault.
        culprit = "|".join(error.sample_input.kwargs)
        with pytest.raises((error.error_type, ValueError), match=culprit):
            run(getattr(nonlin, name), error.sample_input)


def test_celu_refuses_a_zero_alpha():
    with pytest.raises((RuntimeError, ValueError), match="alpha"):
        nonlin.celu(torch.ones(3), alpha=0.0)


def test_rrelu_draws_a_slope_for_each_element_in_training():
    x = torch.full((10_000,), -2.0, requires_grad=True)
    y = nonlin.rrelu(x, 0.1, 0.3, training=True)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y.detach() / -2)
    assert 0.1 <= x.grad.min() < 0.11
    assert 0.29 < x.grad.max() <= 0.3


@pytest.mark.parametrize(
    "case", [case for case in CASES if isinstance(nonlin.get(case.name), ExactInTorch)], ids=str
)
def test_where_torchs_own_is_called_the_kernel_has_the_same_bits(case):
    activation, values = nonlin.get(case.name), list(case.values.values())
    x = torch.cat([sample_inputs(torch.float32), torch.tensor([*case.kinks, torch.nan])])

    def kernel(x):
        return pointwise(activation.formula, x, *(values or activation.defaults.values()))

    found = kernel(x), gradient(kernel, x[:-1])
    expected = activation(x, *values), gradient(lambda x: activation(x, *values), x[:-1])
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-35, equal_nan=True)
