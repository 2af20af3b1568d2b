import json

import pytest
import typer
from typer.testing import CliRunner

from nonlin.cli.output import HtmlOption, JsonOption, emit, stdout_to_stderr, with_plain_errors
from support.reports import FixedReport


def invoke(*arguments, work=lambda: None):
    def command(json: JsonOption = False, html: HtmlOption = None):
        with stdout_to_stderr():
            work()
        emit(FixedReport(), json, html)

    app = typer.Typer()
    app.command()(with_plain_errors(command))
    return CliRunner().invoke(app, list(map(str, arguments)))


def raising(error):
    def work():
        raise error

    return work


def test_tables_are_the_default():
    assert "apple  1,200" in invoke().stdout


def test_json_is_alone_on_stdout_beside_chatter_and_a_page(tmp_path):
    result = invoke("--json", "--html", tmp_path / "page.html", work=lambda: print("loading"))
    assert json.loads(result.stdout) == {"apple": 1200}
    assert result.stderr == "loading\n"
    assert "apple" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("kind", [ValueError, FileNotFoundError, ModuleNotFoundError])
def test_a_user_error_is_one_line(kind):
    result = invoke("--json", work=raising(kind("no [/such]\n  thing")))
    assert (result.exit_code, result.stdout, result.stderr) == (1, "", "error: no [/such] thing\n")


def test_a_bug_is_not_disguised_as_a_user_error():
    assert isinstance(invoke(work=raising(KeyError("bug"))).exception, KeyError)


@pytest.mark.parametrize(("name", "reason"), [("no/page.html", "no folder"), ("", "is a folder")])
def test_a_hopeless_page_path_is_refused_before_the_work(tmp_path, name, reason):
    result = invoke("--html", tmp_path / name, work=raising(KeyError("too late")))
    assert result.exit_code == 1
    assert reason in result.stderr
