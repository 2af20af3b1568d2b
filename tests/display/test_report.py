import io
import json
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from nonlin.display import Table
from support.reports import FixedReport


class Page(HTMLParser):
    """The tags and the text that a browser would find."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.texts.append(data)


def saying(text):
    report = FixedReport(Table(text, [text], [[text]], notes=[text]))
    report.title = text
    return report


def printed(report, width):
    console = Console(file=io.StringIO(), width=width)
    console.print(report)
    return console.file.getvalue()


def test_text_has_title_aligned_rows_and_notes():
    title, header, _, *rest = str(FixedReport()).splitlines()
    assert (title, header) == ("Fruit", "name   count")
    assert rest == ["apple  1,200", "fig        3", "Counted twice."]


def test_a_dataclass_report_still_shows_its_tables_at_the_prompt():
    assert repr(FixedReport()) == str(FixedReport())
    assert "1,200" in repr(FixedReport())


def test_a_table_without_rows_keeps_its_title_and_notes():
    report = FixedReport(Table("Left alone", ["layer"], [], notes=["Nothing."]))
    assert str(report) == "Left alone\nNothing."
    assert "table" not in Page(report.to_html()).tags


@pytest.mark.parametrize("text", ["[bold]x[/bold]", "[/oops]", ":smile:", "x[i]"])
def test_rich_markup_stays_text(text):
    assert printed(saying(text), width=80).count(text) == 4


def test_a_narrow_terminal_loses_no_characters():
    report = FixedReport(Table("", ["a", "b"], [["x" * 50, "y" * 50]]))
    output = printed(report, width=30)
    assert (output.count("x"), output.count("y")) == (50, 50)


@given(st.lists(st.sampled_from(["<b>", "</td>", "<script>", "&amp;", '"', "<!--"]), min_size=1))
def test_html_markup_stays_text(pieces):
    text = "".join(pieces)
    page = Page(saying(text).to_html())
    assert page.tags == Page(saying("plain").to_html()).tags
    assert page.texts.count(text) == 6


def test_the_saved_page_stands_alone(tmp_path):
    saying("12 µs").save(tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert html.startswith("<!DOCTYPE html>")
    assert "12 µs" in Page(html).texts
    assert not {"link", "script", "img"} & set(Page(html).tags)


def test_a_notebook_gets_tables_without_the_page_and_its_styles():
    tags = Page(FixedReport()._repr_html_()).tags
    assert "table" in tags
    assert not {"html", "style"} & set(tags)


def test_saved_json_is_strict(tmp_path):
    report = FixedReport(data={"errors": [0.1, float("nan"), -float("inf")], "name": "NaN"})
    report.save(str(tmp_path / "report.json"))
    saved = json.loads((tmp_path / "report.json").read_text())
    assert saved == {"errors": [0.1, None, None], "name": "NaN"}
