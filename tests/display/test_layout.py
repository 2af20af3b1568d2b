import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from nonlin.display import Table
from nonlin.display.layout import wrap
from nonlin.display.terminal import Stacked
from support.browser import opened
from support.reports import FixedReport

WHOLE = [
    "1,234,567",
    "-1.5e-07",
    "88.9 µs",
    "-0.5260 to 0.2543",
    "x * tanh(softplus(x))",
    "max(x, 0.1 * x)",
    "beta = 1; beta2 = 0.5; exp(-beta * (beta2 - erf(x)) ** 2)",
    "model.encoder.layers.11.feed_forward.intermediate_act_fn",
    "激活函数",
]
PROSE = "From here on all samples look alike, and they differ by 8.6e-06 of their size."


@given(
    st.integers(1, 14).flatmap(
        lambda columns: st.lists(
            st.tuples(*[st.sampled_from([*WHOLE, PROSE])] * columns), max_size=4
        )
    )
)
def test_at_80_columns_nothing_is_lost_and_no_number_or_formula_breaks(rows):
    table = Table("Title", ["a heading"] * len(rows[0] if rows else ()), rows)
    lines = [line.plain for line in Stacked([table]).lines(80)]
    assert max(map(cell_len, lines)) <= 80
    for text in WHOLE:
        assert "\n".join(lines).count(text) >= sum(row.count(text) for row in rows)


@given(st.sampled_from(WHOLE), st.integers(0, 40))
def test_nor_does_one_in_a_sentence(text, words):
    assert any(text in line for line in wrap("a " * words + f"{text}. And so on.", 80))


def test_print_fits_the_window(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert max(map(len, str(FixedReport(Table("", ["a"], [[PROSE * 2]]))).splitlines())) <= 80


@pytest.mark.parametrize("row", [WHOLE, [PROSE, *WHOLE * 2], [1234567] * 30, ["x" * 300] * 9])
def test_at_1100_pixels_no_column_is_clipped(row, tmp_path):
    FixedReport(Table("x" * 200, ["a heading"] * len(row), [row])).save(tmp_path / "page.html")
    with opened(tmp_path / "page.html") as page:
        page.set_viewport_size({"width": 1100, "height": 800})
        edges = page.locator("td").evaluate_all("e => e.map(c => c.getBoundingClientRect().right)")
        assert len(edges) >= len(row)
        assert max(edges) <= 1100 - 16
