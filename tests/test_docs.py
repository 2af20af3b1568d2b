"""The README and the docs say nothing that fails when it is tried."""

import doctest
import importlib
import itertools
import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch
import typer
from markdown_it import MarkdownIt

from nonlin.cli.app import app

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
GENERATED = runpy.run_path(str(ROOT / "tools" / "catalogue_page.py"))["PAGES"]
MODULES_WITH_EXAMPLES = [
    ".".join(file.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")
    for file in sorted((ROOT / "src").rglob("*.py"))
    if ">>> " in file.read_text(encoding="utf-8")
]


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, *languages):
    return [t for t in tokens(page) if t.type == "fence" and t.info.strip() in languages]


def script(page):
    """The page's Python, each line at the number that it has in the page."""
    text = ""
    for block in blocks(page, "python", "py"):
        text += "\n" * (block.map[0] + 1 - text.count("\n")) + block.content
    return text


@each_page([page for page in PAGES if script(page)])
def test_the_python_runs(page, tmp_path):
    file = tmp_path / f"page_{page.stem}.py"
    file.write_text(script(page), encoding="utf-8")
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "MPLBACKEND": "agg", "PYTHONUTF8": "1"}
    run = subprocess.run(
        [sys.executable, file], cwd=tmp_path, env=environment, capture_output=True, encoding="utf-8"
    )
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("name", MODULES_WITH_EXAMPLES)
def test_the_docstrings_examples_hold(name):
    failed, attempted = doctest.testmod(importlib.import_module(name))
    assert attempted and not failed


def commands(text):
    """The arguments of each call of nonlin in a shell script."""
    for line in text.replace("\\\n", " ").splitlines():
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        for _, group in itertools.groupby(lexer, lambda word: word in ("|", "&&", ";", ">", ">>")):
            words = list(itertools.dropwhile(re.compile(r"\w+=|\$$|python3?$|-m$").match, group))
            if words and Path(words[0]).name == "nonlin":
                yield words[1:]


def parse(arguments):
    """Read the arguments as the real command line does, and run nothing."""
    group = typer.main.get_command(app)
    for command in group.commands.values():
        command.callback = lambda **options: None
    assert not group.main(arguments, standalone_mode=False)


@each_page(PAGES)
def test_the_commands_parse(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    for block in blocks(page, "sh", "bash", "shell"):
        for arguments in commands(block.content):
            parse(arguments)


def test_commands_are_found_and_wrong_ones_refused():
    text = 'make run\nA=1 .venv/bin/nonlin show "x > 0" \\\n --json > out  # nonlin no'
    assert list(commands(text)) == [["show", "x > 0", "--json"]]
    with pytest.raises(Exception, match="No such option"):
        parse(["accelerate", "--quickly"])


def anchors(page):
    """As GitHub names them."""
    headings = [b.content for a, b in itertools.pairwise(tokens(page)) if a.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page(PAGES)
def test_relative_links_resolve(page):
    inline = [child for token in tokens(page) for child in token.children or []]
    links = {each.attrs.get("href") or each.attrs.get("src") for each in inline} - {None}
    broken = []
    for link in map(urlsplit, links):
        target = page.parent / unquote(link.path) if link.path else page
        if link.scheme or link.netloc:
            continue
        needs_anchor = link.fragment and target.suffix == ".md"
        if not target.exists() or (needs_anchor and unquote(link.fragment) not in anchors(target)):
            broken.append(link.geturl())
    assert not broken


@pytest.mark.skipif(
    f"torch=={torch.__version__.partition('+')[0]}" not in (ROOT / "constraints.txt").read_text(),
    reason="The derivatives at kinks follow the installed torch, and the pages the pinned one.",
)
@pytest.mark.parametrize("name", GENERATED)
def test_the_generated_pages_are_current(name):
    written = (ROOT / "docs" / name).read_text(encoding="utf-8")
    assert written == GENERATED[name](), "Run python tools/catalogue_page.py"
