"""A formula as text: reading it, writing it, and refusing what is not one."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import nonlin
from nonlin import FormulaError
from nonlin.formula.vocabulary import ACTIVATIONS, FUNCTIONS
from support.formulas import assert_like_torch, points, texts

READINGS = {
    "x * sigmoid(2*x)": lambda x: x * torch.sigmoid(2 * x),
    "-x**2 - -x / 2 / 4 + 2**-x": lambda x: -(x**2) + x / 8 + 2**-x,
    "x if 0 < x <= 2 or not x > -3 else e * pi": lambda x: torch.where(
        (x > 0) & (x <= 2) | (x <= -3), x, torch.e * torch.pi
    ),
    "max(x, 0) + min(x, 1)": lambda x: x.max(x.new_zeros(())) + x.min(x.new_ones(())),
    "torch.nn.functional.elu(x, alpha=0.5).abs() * math.sqrt(math.pi)": lambda x: (
        F.elu(x, 0.5).abs() * torch.pi**0.5
    ),
    "F.gelu(x, approximate='tanh')": lambda x: F.gelu(x, approximate="tanh"),
    "beta = -1.5; gate = sigmoid(beta * x); x * gate": lambda x: x * torch.sigmoid(-1.5 * x),
    "x = x + 1; x = x * x; x": lambda x: (x + 1) ** 2,
    "t = x + 1; t.relu_() + t": lambda x: 2 * F.relu(x + 1),
    "\n    a = 2  # a comment\n    a * x\n": lambda x: 2 * x,
}


@pytest.mark.parametrize("text", READINGS)
def test_reading(text):
    assert_like_torch(READINGS[text], activation=nonlin.get(text))


def test_a_constant_has_the_shape_of_the_input():
    for dtype in (torch.float32, torch.float64):
        assert torch.equal(nonlin.get("2")(points(dtype)), torch.full_like(points(dtype), 2))


@pytest.mark.parametrize("name", nonlin.names())
def test_the_catalogue_round_trips(name):
    member = nonlin.get(name)
    again = nonlin.get(f"({member.text})" if ";" not in member.text else member.text)
    assert again.defaults == member.defaults
    x, values = points(), [0.5 if v is None else v for v in member.defaults.values()]
    parameters = [torch.tensor(value, dtype=x.dtype) for value in values]
    torch.testing.assert_close(again(x, *parameters), member(x, *parameters))
    torch.testing.assert_close(again.derivative(x, *parameters), member.derivative(x, *parameters))


UNARY = [f"{name}({{}})" for name in ("abs", "exp", "log", "tanh", "erf", "sigmoid", "relu")]
UNARY += ["(-{})", "(~({} > 1))", "(1 + {})", "(1 - {})", "asin({})", "softplus({})", "sign({})"]
BINARY = [f"({{}} {op} {{}})" for op in ("+", "-", "*", "/", "**", "<", ">=", "==", "!=", "&", "|")]
BINARY += ["max({}, {})", "where({0} > 0, {1}, {0})", "clamp({}, max={})", "({0} * {1} + {0})"]
LEAVES = ["x", "x", "x", "a", "t1", "0", "(-0.0)", "1", "2", "(-0.3)", "1e-20", "inf", "nan"]


@settings(max_examples=400)
@given(texts(UNARY, BINARY, LEAVES, 12))
def test_random_formulas_round_trip(text):
    first = nonlin.get(f"a = -0.5; t1 = None; {text}")
    second = nonlin.get(first.text)
    assert second.formula is first.formula
    assert second.defaults == first.defaults


def test_a_deep_formula_round_trips():
    def deep(x):
        for _ in range(160):
            x = x.sin() + x / 3
        return x

    activation = nonlin.activation(deep)
    assert nonlin.get(activation.text).formula is activation.formula


@pytest.mark.parametrize(
    "template",
    [
        "open({!r}, 'w')",
        "__import__('pathlib').Path({!r}).touch()",
        "torch.save(x, {!r})",
        "(lambda: open({!r}, 'w'))()",
        "import pathlib; pathlib.Path({!r}).touch(); x",
        "x * f'{{open({!r}, chr(119))}}'",
    ],
)
def test_text_is_never_run(template, tmp_path):
    with pytest.raises(FormulaError):
        nonlin.get(template.format(str(tmp_path / "written")))
    assert list(tmp_path.iterdir()) == []


def test_text_reaches_no_attribute():
    for text in ("x.__class__", "x.trace", "x.node()", "x.become(x)", "x.__add__(x)"):
        with pytest.raises(FormulaError):
            nonlin.get(text)


REFUSED = {
    "x *": "not a Python expression",
    "": "must end with an expression",
    "a = 1": "must end with an expression",
    "x * sigmod(x)": "Did you mean 'sigmoid'",
    "beta = 1; x * betta": "Did you mean 'beta'",
    "alpha * x": "`alpha = 1.0; ...`",
    "x = 1; x": "x is taken",
    "x += 1; x": "only assignments",
    "a = 'b'; x": "a number, None or an expression",
    "inplace = 1; x": "cannot be called 'inplace'",
    "inf = 1; x": "cannot be called 'inf'",
    "x ^ 2": r"A power is written \*\*",
    "x % 2": "floor",
    "x[0]": "subscript at column 1",
    "gelu()": "wrong arguments",
    "clone(None)": "wrong arguments",
    "gelu(x, approximate='fast')": "must be one of",
    "elu(x, beta=1)": "takes no 'beta'",
}
TOO_LARGE = {
    "characters": ("x+" * 500_000 + "x", "the limit is 20,000"),
    "brackets": ("(" * 5000 + "x" + ")" * 5000, "nested parentheses|nests deeper"),
    "signs": ("-" * 19_000 + "x", "nests deeper"),
    "terms": ("x+" * 9000 + "x", "nests deeper"),
    "methods": ("x" + ".sin()" * 3000, "nests deeper"),
    "underscores": ("sin" + "_" * 19_000 + "(x)", "not a pointwise operation"),
    "operations": (" or ".join(f"x<{n}" for n in range(300)), "the limit is 500"),
    "inlining": ("tanhshrink(" * 140 + "x" + ")" * 140, "the limit is 500"),
    "parameters": ("".join(f"a{n}=1;" for n in range(33)) + "x", "the limit is 32"),
}


@pytest.mark.parametrize(
    ("text", "advice"),
    [*REFUSED.items(), *(pytest.param(*case, id=name) for name, case in TOO_LARGE.items())],
)
def test_refusal_is_short_and_says_what_to_do(text, advice):
    with pytest.raises(FormulaError, match=advice) as refusal:
        nonlin.get(text)
    assert len(str(refusal.value)) < 400


def read_or_refuse(text):
    """What is accepted must also run."""
    with contextlib.suppress(FormulaError):
        activation = nonlin.get(text)
        x, values = points(), [0.5] * len(activation.defaults)
        assert activation(x, *values).shape == activation.derivative(x, *values).shape == x.shape


TOKENS = [*"x()+-*/,;=<>&|~.[]'\\\n\0é", "**", " if ", " else ", "1", "1e999", "None", "a", "exp"]


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
@settings(max_examples=400)
@given(st.text(max_size=20) | st.lists(st.sampled_from(TOKENS), max_size=12).map("".join))
def test_any_characters_are_read_or_refused(text):
    read_or_refuse(text)


ODD_VALUES = st.sampled_from(["x", "(x > 0)", "0", "-2.5", "None", "True", "'tanh'", "nan", "1j"])
KEYWORDS = st.sampled_from(["", "", "", "input=", "inplace=", "dtype=", "min=", "name=", "self="])
ARGUMENTS = st.lists(st.builds(str.__add__, KEYWORDS, ODD_VALUES), max_size=4).map(", ".join)


@settings(max_examples=800)
@given(st.sampled_from([*FUNCTIONS, *ACTIVATIONS]), st.sampled_from(["", "", "_"]), ARGUMENTS)
def test_any_call_is_read_or_refused(name, suffix, arguments):
    read_or_refuse(f"{name}{suffix}({arguments})")
