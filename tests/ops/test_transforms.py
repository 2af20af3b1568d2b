"""torch.compile, export, ONNX, torch.func and the tracers, over the whole catalogue."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.func import grad, hessian, jvp, vmap
from torch.fx.experimental.proxy_tensor import make_fx

import nonlin
from support import torchscript
from support.catalogue import DEFAULT_CASES, PLAIN_FORMULAS, gradient

every_case = pytest.mark.parametrize("case", DEFAULT_CASES, ids=str)

# A tracer that missed an operation would repeat its result for EXAMPLE when given X.
EXAMPLE = torch.ones(4, 24)
X = torch.linspace(-7, 7, 96).view(4, 24)


class Catalogue(torch.nn.Module):
    """Every function in one graph, which is much quicker to trace than a graph for each."""

    def forward(self, x):
        return tuple([case(x) for case in DEFAULT_CASES])


def by_name(results):
    return {case.name: result for case, result in zip(DEFAULT_CASES, results, strict=True)}


def exact(order, x=X):
    return by_name(case.exact(x)[order].float() for case in DEFAULT_CASES)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_compile_gives_values_and_gradients_without_a_graph_break():
    def each(inputs):
        return [case(x) for case, x in zip(DEFAULT_CASES, inputs, strict=True)]

    inputs = [X.clone().requires_grad_() for _ in DEFAULT_CASES]
    outputs = torch.compile(each, fullgraph=True, backend="aot_eager")(inputs)
    torch.testing.assert_close(by_name(outputs), exact(0))
    gradients = torch.autograd.grad(outputs, inputs, [torch.ones_like(X)] * len(inputs))
    torch.testing.assert_close(by_name(gradients), exact(1))


def test_inductor_keeps_the_tails_and_leaks_no_nan():
    def three(x):
        return torch.stack([nonlin.gelu(x[0]), nonlin.elu(x[1]), nonlin.mish(x[2])])

    x = torch.tensor([-100.0, -6.0, -1.0, 0.5, 100.0]).repeat(3, 8).requires_grad_()
    y = torch.compile(three, fullgraph=True)(x)
    y.sum().backward()
    cases = {case.name: case for case in DEFAULT_CASES}
    for row, name in enumerate(["gelu", "elu", "mish"]):
        expected = [part.float() for part in cases[name].exact(x[row])[:2]]
        torch.testing.assert_close([y[row], x.grad[row]], expected, rtol=1e-5, atol=1e-35)


def test_compile_a_formula_that_has_never_run():
    @nonlin.activation
    def bump(x, width=1.0):
        return x * torch.exp(-x * x / width)

    compiled = torch.compile(lambda x: bump(x, 3.0), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(X), X * torch.exp(-X * X / 3))


def test_compile_an_activation_itself():
    compiled = torch.compile(nonlin.silu, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(X), F.silu(X))


def test_compile_with_dynamic_shapes_and_a_changing_parameter():
    compiled = torch.compile(
        lambda x, alpha: nonlin.elu(x, alpha), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for rows, alpha in [(4, 0.5), (3, 2.0), (2, 0.3)]:
        torch.testing.assert_close(compiled(X[:rows], alpha), F.elu(X[:rows], alpha))


def test_compile_in_place_and_derivative():
    def both(x):
        return nonlin.silu(x * 2, inplace=True) + nonlin.gelu.derivative(x)

    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(X), F.silu(X * 2) + gradient(F.gelu, X))
    torch.testing.assert_close(gradient(compiled, X), gradient(both, X))


@pytest.mark.parametrize("strict", [False, True])
def test_export_holds_only_standard_operators(strict):
    rows = {"x": {0: torch.export.Dim("rows")}}
    program = torch.export.export(Catalogue(), (EXAMPLE,), dynamic_shapes=rows, strict=strict)
    assert "nonlin" not in " ".join(str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(by_name(program.module()(X[:3])), exact(0, X[:3]))


@pytest.mark.cpu_only
def test_onnx_holds_only_standard_operators():
    program = torch.onnx.export(Catalogue().eval(), (EXAMPLE,), dynamo=True, verbose=False)
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    torch.testing.assert_close(by_name(program(X)), exact(0))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda module: torchscript.trace(module, EXAMPLE),
        lambda module: make_fx(module)(EXAMPLE),
        lambda module: make_fx(module, pre_dispatch=True)(EXAMPLE),
        torch.fx.symbolic_trace,
    ],
    ids=["jit.trace", "make_fx", "make_fx before dispatch", "fx"],
)
def test_a_tracer_records_every_function(trace):
    torch.testing.assert_close(by_name(trace(Catalogue())(X)), exact(0))


def test_make_fx_records_the_backward_of_an_earlier_forward():
    x = X.clone().requires_grad_()
    y = nonlin.silu(x)
    traced = make_fx(lambda grad_output: torch.autograd.grad(y, x, grad_output)[0])(EXAMPLE)
    torch.testing.assert_close(traced(X), X * gradient(F.silu, X))


@every_case
def test_torch_func(case):
    x = X.flatten()
    value, first, second = (part.float() for part in case.exact(x))
    ones = torch.ones_like(x)
    torch.testing.assert_close(vmap(case, in_dims=1, out_dims=1)(X).flatten(), value)
    torch.testing.assert_close(vmap(grad(case))(x), first)
    torch.testing.assert_close(jvp(case, (x,), (ones,)), (value, first))
    torch.testing.assert_close(vmap(grad(grad(case)))(x), second)
    torch.testing.assert_close(hessian(lambda x: case(x).sum())(x), second.diag())


def test_forward_mode_over_forward_mode():
    def slope(function):
        return lambda x: jvp(function, (x,), (torch.ones_like(x),))[1]

    expected = slope(slope(PLAIN_FORMULAS["swish"]))(X)
    torch.testing.assert_close(slope(slope(nonlin.silu))(X), expected)


def test_vmap_over_a_parameter_alone():
    def per_alpha(snake):
        return vmap(grad(lambda alpha: snake(X, alpha).mean()))(torch.tensor([0.5, 1.0, 2.0]))

    torch.testing.assert_close(per_alpha(nonlin.snake), per_alpha(PLAIN_FORMULAS["snake"]))


def test_functionalize_in_place():
    function = torch.func.functionalize(lambda x: nonlin.silu(x.clone(), inplace=True))
    torch.testing.assert_close(function(X), F.silu(X))


@pytest.mark.parametrize(
    "mode", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"]
)
def test_tensors_without_data(mode):
    with mode():
        x = torch.empty(4, 24, dtype=torch.bfloat16).T
        for case in DEFAULT_CASES:
            for found in (case(x), case.derivative(x), gradient(case, x)):
                assert type(found) is type(x)
                assert (found.shape, found.dtype, found.device) == (x.shape, x.dtype, x.device)


@pytest.mark.cpu_only
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_traced_relu6_keeps_torchs_slope_at_its_bounds():
    x = torch.tensor([0.0, 3.0, 6.0])
    assert gradient(torchscript.trace(lambda x: nonlin.relu6(x), x), x).tolist() == [0, 1, 0]
