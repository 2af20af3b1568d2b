import sys
from xml.etree import ElementTree

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from nonlin.display import Figure
from support.reports import FixedReport


def titled(text):
    return Figure("<i>Growth</i>", lambda figure: figure.suptitle(text), "a & b", size=(2, 1))


class Plotted(FixedReport):
    def figures(self):
        return [titled("Apples")]


@pytest.mark.parametrize("render", [Plotted.to_html, Plotted._repr_html_])
def test_pages_and_notebooks_hold_the_plot_inline(render):
    html = render(Plotted())
    assert html.index("&lt;i&gt;Growth") < html.index(">Apples</text>") < html.index("a &amp; b")
    assert "<?xml" not in html


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.text("<>&\"'$\\^_{}ax", min_size=1))
@example("</text><script>alert(1)</script>")
@example(r"$\nonsense$")
def test_text_stays_text(text):
    root = ElementTree.fromstring(titled(text).svg())
    assert [element.text for element in root.findall(".//{*}text")] == [text]


@pytest.mark.filterwarnings("ignore:Glyph")
def test_control_characters_do_not_break_the_svg():
    assert "ab" in ElementTree.fromstring(titled("a\x1bb").svg()).itertext()


def test_the_same_plot_gives_the_same_text():
    figure = Figure("Line", lambda figure: figure.subplots().plot([1, 2]))
    assert figure.svg() == figure.svg()


def test_without_matplotlib_the_page_says_what_to_install_and_keeps_its_tables(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plots\]"'):
        titled("Apples").svg()
    html = Plotted().to_html()
    assert "pip install &quot;.[plots]&quot;" in html
    assert "1,200" in html
    assert "plots" not in str(Plotted()) + Plotted().to_json()
