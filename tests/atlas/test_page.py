import re

import numpy as np
import pytest
from scipy.special import expit

import nonlin
from nonlin.atlas import Atlas
from support.browser import opened

pytestmark = pytest.mark.cpu_only

MARKUP = "</body><script>alert(1)</script><img src=x>"


def assert_draws(plot, function):
    """The curve, read back through the plot's own labels, is within a pixel of the function."""
    high, low = map(float, plot.locator("text[text-anchor=end]").all_text_contents()[:2])
    path = plot.locator("path[data-curves]").get_attribute("d")
    across, down = np.array(re.findall(r"([\d.]+),([\d.]+)", path), float).T
    x, y = across / 60 - 4, high - down / 280 * (high - low)
    assert len(x) > 50
    np.testing.assert_allclose(y, function(x), atol=(high - low) / 280)


def slide(form, name, value):
    label = form.locator("label", has_text=name)
    stops = label.locator("input").get_attribute("data-stops").split("|")
    label.locator("input").fill(str(stops.index(value)))
    assert label.locator("output").text_content() == value


def test_sliders_select_the_right_curves_and_text_stays_text(tmp_path):
    def own(x):
        return 2 * x

    own.__name__ = own.__doc__ = MARKUP
    Atlas(["swish", "swiglu", "hardtanh", nonlin.activation(own)]).save(tmp_path / "atlas.html")
    with opened(tmp_path / "atlas.html") as page:
        swish, swiglu, hardtanh, _ = page.locator("form").all()
        value, slope = swish.locator("svg").all()
        assert_draws(value, lambda x: x * expit(x))
        slide(swish, "beta", "0")
        assert_draws(value, lambda x: x / 2)
        assert_draws(slope, lambda x: 0.5)
        slide(swish, "beta", "50")
        assert_draws(value, lambda x: np.maximum(x, 0))

        slide(swiglu, "a", "-0.5")
        assert_draws(swiglu.locator("svg").first, lambda x: -0.5 * x * expit(-0.5 * x) * x)
        slide(swiglu, "b", "1.5")
        assert_draws(swiglu.locator("svg").first, lambda x: -0.75 * x * expit(-0.5 * x) * x)

        slide(hardtanh, "min_val", "1")
        assert hardtanh.locator("p").is_hidden()
        slide(hardtanh, "max_val", "0")
        assert hardtanh.locator("p").is_visible()

        assert page.get_by_text(MARKUP, exact=True).count() == 2
        assert page.locator("script").count() == 1


def test_many_parameters_do_not_multiply_the_page():
    names = "abcdefgh"
    text = "".join(f"{name} = 1; " for name in names) + f"x * ({' + '.join(names)})"
    html = Atlas([text]).to_html()
    assert html.count("<input") == 4
    assert len(html) < 500_000
