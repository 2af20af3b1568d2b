import json
import os
import subprocess
import sys
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from nonlin.cli.app import app
from nonlin.cli.bench import parse_count

QUICK = ["--functions", "silu", "--sizes", "64", "--threads", "1", "--seconds", "0"]


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "--no-compile", *QUICK, *arguments])


def test_json_holds_every_chosen_cell_and_progress_goes_to_stderr():
    result = bench("--sizes", "2^10", "--dtypes", "float32,bfloat16", "--json")
    report = json.loads(result.stdout)
    cells = report["suites"]["headline"]["cells"]
    assert {tuple(map(cell["labels"].get, ("size", "dtype", "pass"))) for cell in cells} == {
        (size, dtype, name)
        for size in (64, 1024)
        for dtype in ("float32", "bfloat16")
        for name in ("fwd", "fwd+bwd")
    }
    assert all(list(cell["values"]) == ["nonlin", "eager"] for cell in cells)
    assert report["machine"]["torch"] == version("torch")
    assert "headline 8/8" in result.stderr


def test_tables_and_page_cover_the_suites_that_time_the_function(tmp_path):
    result = bench("all", "--html", str(tmp_path / "bench.html"))
    for text in (result.stdout, (tmp_path / "bench.html").read_text(encoding="utf-8")):
        assert all(word in text for word in ("catalogue", "subnormal", "Machine", "NumPy"))
        assert "formulas" not in text
        assert "startup" not in text
    assert "<svg" in text


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["catalog"], "choose from headline, equal-pages"),
        (["--functions", "selo"], "selu"),
        (["formulas"], "try headline"),
        (["--sizes", "big"], "2^16"),
        (["--sizes", "0"], "from 1 to"),
        (["--sizes", "2^60"], "from 1 to"),
        (["--threads", "1e6"], "thread count"),
        (["--dtypes", "int8"], "bfloat16"),
        (["--seconds", "nan"], "finite"),
    ],
)
def test_bad_input_gets_one_helpful_line(arguments, advice):
    result = bench(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    [line] = result.stderr.splitlines()
    assert advice in line


def test_options_that_leave_nothing_to_measure_are_an_error():
    result = CliRunner().invoke(app, ["bench", "feed-forward", "--sizes", "64"])
    assert result.exit_code == 1
    assert "no cases" in result.stderr


def test_without_a_compiler_the_error_names_the_way_out(tmp_path):
    missing = {"CXX": str(tmp_path / "no-compiler"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "nonlin", "bench", "catalogue", *QUICK]
    result = subprocess.run(command, env=os.environ | missing, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (1, "")
    assert "--no-compile" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(("text", "count"), [("1000", 1000), ("2^16", 65536), ("3e6", 3_000_000)])
def test_parse_count(text, count):
    assert parse_count(text) == count


def test_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"nonlin {version('nonlin')}\n"
