from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from nonlin.display import Table
from nonlin.display.markdown import markdown
from support.reports import FRUIT


def test_numbers_align_to_the_right_and_notes_follow():
    rows = "| name | count |\n|---|--:|\n| apple | 1,200 |\n| fig | 3 |"
    assert markdown(FRUIT) == f"{rows}\n\nCounted twice."


@settings(derandomize=True)
@given(st.text("a_*`|[]()<>&;~!\\", min_size=1))
def test_a_parser_reads_each_cell_back_as_plain_text(text):
    tokens = MarkdownIt("js-default").parse(markdown(Table("", ["a", "b"], [[text, "end"]])))
    cells = [token.children for token in tokens if token.type == "inline"]
    assert [[part.content for part in cell] for cell in cells] == [["a"], ["b"], [text], ["end"]]
