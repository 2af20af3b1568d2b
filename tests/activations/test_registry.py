"""Finding an activation by its name."""

import pickle

import pytest

import nonlin
from nonlin import FormulaError


def test_every_name_and_alias_finds_its_function():
    assert nonlin.names() == sorted(set(nonlin.names()))
    for name in nonlin.names():
        member = getattr(nonlin, name)
        for each in (name, *member.aliases):
            assert nonlin.get(each) is nonlin.get(each.upper()) is member


@pytest.mark.parametrize("name", ["LeakyReLU", "leaky-relu", " leaky_relu\n"])
def test_case_and_separators_do_not_matter(name):
    assert nonlin.get(name) is nonlin.leaky_relu


def test_an_activation_is_its_own_name():
    assert nonlin.get(nonlin.gelu) is nonlin.gelu


@pytest.mark.parametrize(("text", "written"), [("x", "x"), ("-x", "-x"), ("x-1", "x - 1")])
def test_short_formulas_are_not_taken_for_names(text, written):
    assert nonlin.get(text).text == written


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(FormulaError, match=r"No activation is called 'Gleu'\. Did you mean 'gelu'"):
        nonlin.get("Gleu")


def test_a_function_is_sent_to_the_decorator():
    with pytest.raises(TypeError, match=r"use nonlin\.activation"):
        nonlin.get(abs)


def test_a_built_in_is_pickled_by_name():
    assert pickle.loads(pickle.dumps(nonlin.gelu)) is nonlin.gelu


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("SwiGLU", "nonlin.swiglu, or give a FeedForward activation='silu' and gated=True"),
        ("softmax", "Call nonlin.softmax"),
        ("LayerNorm", "Call nonlin.layer_norm"),
    ],
)
def test_a_function_that_is_not_pointwise_is_pointed_to(name, advice):
    with pytest.raises(FormulaError, match=advice):
        nonlin.get(name)
