import pytest
from hypothesis import given
from hypothesis import strategies as st

from nonlin.display.table import Table, cell_text, printable


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, ""),
        (True, "yes"),
        (1234567, "1,234,567"),
        (0.123456, "0.123"),
        (1234.5678, "1,235"),
        (1.5e20, "1.5e+20"),
        (float("nan"), "nan"),
        ("µs\x1b[2J", "µs\\x1b[2J"),
    ],
)
def test_cell_text(value, text):
    assert cell_text(value) == text


@given(st.text())
def test_no_control_character_survives(text):
    assert printable(text).replace("\n", "").isprintable()


def test_only_columns_of_quantities_are_numeric():
    rows = [["1.5x", "12 µs", "relu", "3 layers", 7], ["2^20", None, 1, "4 layers", -1e-9]]
    assert Table("", list("abcde"), rows).numeric_columns() == [True, True, False, False, True]


def test_a_ragged_row_is_refused():
    with pytest.raises(ValueError, match="has 2 columns"):
        Table("Fruit", ["name", "count"], [["apple"]])
