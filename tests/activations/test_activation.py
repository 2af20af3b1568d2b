"""A user's activation: its arguments, its stated derivative, and its copies."""

import copy
import functools
import inspect
import pickle
import subprocess
import sys
from typing import Literal

import numpy as np
import pytest
import torch

import nonlin
from nonlin import FormulaError
from support.formulas import assert_like_torch, points, value_and_gradients

BOTH_ROUTES = (torch.float64, torch.float32)


def plain_snake(t, alpha=1.0):
    """Periodic."""
    return t + torch.sin(alpha * t) ** 2 / alpha


snake = nonlin.activation(plain_snake)


def test_it_describes_itself():
    assert (snake.name, snake.__doc__) == ("plain_snake", "Periodic.")
    assert snake.text == "alpha = 1; x + sin(alpha * x)**2 / alpha"
    assert str(inspect.signature(snake)) == "(input, alpha=1.0, inplace=False)"
    assert nonlin.activation(snake) is snake


@pytest.mark.parametrize("alpha", [1, 0.5, True, np.float32(0.5), np.array(2.0), torch.tensor(0.5)])
def test_a_parameter_is_any_kind_of_number(alpha):
    x = points(torch.float32)
    for found in (snake(x, alpha), snake(x, alpha=alpha), snake(input=x, alpha=alpha)):
        torch.testing.assert_close(found, plain_snake(x, float(alpha)))


@pytest.mark.parametrize("alpha", [torch.tensor(0.7), torch.tensor([[0.5], [2.0]])])
def test_a_tensor_parameter_gets_its_gradient(alpha):
    assert_like_torch(plain_snake, alpha, activation=snake, dtypes=BOTH_ROUTES)


def test_derivative():
    torch.testing.assert_close(snake.derivative(points(), 0.5), 1 + torch.sin(points()))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: snake(x, alpah=1), TypeError, "Did you mean 'alpha'"),
        (lambda x: snake(x, 1, alpha=1), TypeError, "alpha twice"),
        (lambda x: snake(x, 1, False, 2), TypeError, "got 4 arguments"),
        (lambda x: snake(x, "1"), TypeError, "a number or a tensor for alpha"),
        (lambda x: snake(x, torch.ones(2)), ValueError, "does not broadcast"),
        (lambda x: snake(x.tolist()), TypeError, "torch.as_tensor"),
        (lambda x: nonlin.get("a = None; a * x")(x), TypeError, "for a, but got nothing"),
        (lambda x: nonlin.gelu(x, "fast"), ValueError, "must be one of"),
    ],
)
def test_a_bad_call_says_what_is_wrong(call, error, message):
    with pytest.raises(error, match=message):
        call(points())


def test_options_choose_between_formulas():
    def series(
        x: "OnlyForTypeCheckers",  # noqa: F821
        wave: "Literal['cos', 'sin']" = "sin",
        terms: Literal[1, 3] = 3,
        *,
        scale=2.0,
        residual=False,
    ):
        total = sum(getattr(torch, wave)(k * x) for k in range(1, terms + 1))
        return scale * total + x if residual else scale * total

    activation, x = nonlin.activation(series), points()
    assert activation.options == {
        "wave": ("sin", "cos"),
        "terms": (3, 1),
        "residual": (False, True),
    }
    for given in ({}, {"wave": "cos", "scale": 0.5}, {"terms": 1, "residual": True}):
        torch.testing.assert_close(activation(x, **given), series(x, **given))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="It evaluates annotations at once.")
def test_annotations_may_name_what_only_a_type_checker_imports():
    program = "def wave(x: Tensor, k: Literal[1, -3] = 1, a: Value = 2.0) -> Tensor: return k*a*x"
    exec(program, scope := {})
    activation = nonlin.activation(scope["wave"])
    assert (activation.options, activation.defaults) == ({"k": (1, -3)}, {"a": 2.0})


def test_the_choices_of_an_option_may_have_an_alias():
    type Terms = Literal[1, 3]

    def power(x, terms: Terms = 3):
        return x**terms

    assert nonlin.activation(power).options == {"terms": (3, 1)}


def test_positional_only_and_bound_arguments():
    def shifted(x, shift=1.0, /, side="up"):
        return x + shift if side == "up" else x - shift

    activation = nonlin.activation(functools.partial(shifted, side="down"))
    assert activation(torch.zeros(()), shift=3).item() == -3


def test_only_the_caller_decides_on_inplace():
    activation = nonlin.activation(lambda x, inplace: x.mul_(2))
    x = torch.ones(3)
    assert activation(x).tolist() == [2, 2, 2]
    assert x.tolist() == [1, 1, 1]
    assert activation(x, inplace=True) is x
    assert x.tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: 0, "takes no arguments"),
        (lambda t, x=1.0: t, "cannot be called 'x'"),
        (lambda x, eps=None: x, "The default of eps is None"),
        (lambda x, mode="a": x, r"mode: Literal\['a', ...\]"),
        (lambda x, a=True, b=True, c=True, d=True, e=True, f=True: x, "more than 32 ways"),
    ],
)
def test_a_bad_signature_says_what_to_change(function, message):
    with pytest.raises(FormulaError, match=message):
        nonlin.activation(function)


def test_only_a_function_is_taken():
    with pytest.raises(TypeError, match="made from a function"):
        nonlin.activation("x * x")


@pytest.mark.parametrize("dtype", BOTH_ROUTES)
def test_a_stated_derivative_replaces_only_the_slope_along_the_input(dtype):
    @nonlin.activation(derivative=lambda x, height: height * (x.abs() <= 1))
    def binary(x, height=1.0):
        return height * torch.sign(x)

    x, height = torch.tensor([-2, 0.5, 1, 3], dtype=dtype), torch.tensor(3, dtype=dtype)
    found = value_and_gradients(binary, x, height)
    assert [each.tolist() for each in found] == [[-3, 3, 3, 3], [0, 3, 3, 0], 2]
    inlined = nonlin.activation(lambda x: binary(x / 2))
    assert inlined.derivative(x).tolist() == [0.5, 0.5, 0.5, 0]
    assert nonlin.get(binary.text).formula is binary.formula


def test_a_stated_derivative_may_be_a_number():
    straight_through = nonlin.activation(torch.round, derivative=lambda x: 1)
    found = value_and_gradients(straight_through, torch.tensor([0.4, 2.5]))
    assert [each.tolist() for each in found] == [[0, 2], [1, 1]]


def test_a_stated_derivative_takes_the_same_arguments():
    with pytest.raises(FormulaError, match=r"derivative must be a function of \(x, alpha\)"):
        nonlin.activation(plain_snake, derivative=lambda x: x)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda a: pickle.loads(pickle.dumps(a))])
def test_copies(duplicate):
    local = nonlin.activation(lambda x, scale=2.0, flip=False: scale * (-x if flip else x))
    assert duplicate(local)(torch.ones(()), 3.0, flip=True).item() == -3
    module = local.module(learn="scale")
    other = duplicate(module)
    module.scale.data.zero_()
    assert other(torch.ones(1)).tolist() == [2]


def test_a_pickle_loads_where_the_function_does_not_exist():
    factor = 3
    pickled = pickle.dumps(nonlin.activation(lambda x, shift=1.0: factor * x + shift))
    script = "import pickle, sys, torch; print(pickle.load(sys.stdin.buffer)(torch.ones(()), 2))"
    assert subprocess.check_output([sys.executable, "-c", script], input=pickled).strip() == (
        b"tensor(5.)"
    )
