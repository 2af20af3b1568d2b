"""CSV files, as the standard library and spreadsheets write them."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nonlin.studies import reading
from nonlin.studies.delimited import parse_table

CELL = st.text("ab'\",;|\t \n\\#", max_size=6).map("x{}x".format)


def written(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, lineterminator="\n", **dialect).writerows(rows)
    return file.getvalue()


@given(
    st.lists(st.tuples(CELL, CELL, CELL), min_size=3, max_size=9),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_is_read_back(rows, delimiter, quoting):
    text = written([("a", "b", "c"), *rows], delimiter=delimiter, quoting=quoting)
    assert list(zip(*parse_table(text, "file").values(), strict=True)) == rows


def test_apostrophes_quote_nothing_and_a_first_quote_may_come_late():
    titles = ["'Til Dawn", *["film"] * 30_000, "Dancin'", 'Me, "Myself"']
    found = parse_table(written([("film", "liked"), *((title, 1) for title in titles)]), "file")
    assert found["film"].tolist() == titles


def test_a_footer_is_skipped_with_its_line():
    found = parse_table("name,price\nfig,1\nplum,2\nTotal,3\n\nSource: a survey\n", "file")
    assert found["price"].tolist() == ["1", "2"]
    assert "lines 4, 6." in found.notes[0]


def test_a_category_called_total_is_no_footer():
    assert len(parse_table("loss,cost\ntotal,1\npartial,2\ntotal,3\n", "file")["cost"]) == 3


def test_a_file_past_the_limit_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_MOST_BYTES", 9)
    (tmp_path / "big.csv").write_bytes(b"\xff" * 10)
    with pytest.raises(ValueError, match="the limit is 9"):
        reading.read_table(tmp_path / "big.csv")
