"""A store notices any change in what a function reads, and nothing else."""

import hashlib
import inspect
import subprocess
import sys
import threading

import pytest

import nonlin
from nonlin.studies.fingerprint import fingerprint

pytestmark = pytest.mark.cpu_only

HEAD = """
import argparse, collections, dataclasses, enum, functools, json, logging, os, pathlib, types
import numpy as np, torch
from torch import nn
"""
# Each defines train, with VALUE for a digit.
PROGRAMS = [
    "c = {'a': [VALUE], 'b': {'x', 'y', 'z'}}\ndef train(): return c['a']",
    "c = VALUE\ndef train(): return [c for _ in 'ab']",
    "c = (VALUE,)\ndef helper(): return c\ndef train(): return helper() or train()",
    "@functools.cache\ndef helper(): return VALUE\ndef train(): return helper()",
    "c = [VALUE]\n@torch.no_grad()\ndef train(): return c",
    "def train(*, c={'a': VALUE}): return c",
    "train = functools.partial(lambda c: c, c=np.full(9999, VALUE))",
    "c = torch.full((3,), VALUE).bfloat16()\ndef train(): return c",
    "c = argparse.Namespace(a=VALUE, log=logging.getLogger('a'))\ndef train(): return c",
    "@dataclasses.dataclass\nclass C:\n  a: int = VALUE\ndef train(): return C()",
    "C = collections.namedtuple('C', 'a')\nc = C(VALUE)\ndef train(): return c",
    "class C(enum.Enum):\n  a = 1\n  b = 2\nc = C(VALUE)\ndef train(): return c",
    "class N(nn.Module):\n  def forward(s): super(); return VALUE\ndef train(): return N()",
    "c = nn.Sequential(nn.LeakyReLU(VALUE), nonlin.nn.Swish())\ndef train(): return c",
    "c = [0, torch.optim.SGD, torch.optim.Adam][VALUE]\ndef train(): return c",
    "c = [0, torch.relu, nn.functional.relu][VALUE]\ndef train(): return c",
    "class T:\n  def run(s): return s.a\nt = T(); t.a = VALUE\ntrain = t.run",
    "c = types.ModuleType('settings'); c.a = VALUE\ndef train(): return c.a",
    "c = torch.utils.data.DataLoader(range(9), VALUE)\ndef train(): return c",
    "pathlib.Path('c.json').write_text('VALUE')\ndef train(): return open('c.json')",
    "os.environ['NONLIN_WIDTH'] = 'VALUE'\ndef train(): return os.environ['NONLIN_WIDTH']",
]
SCRIPT = """
import runpy, sys
module = runpy.run_path(sys.argv[1])
print(*(module["digest"](program, 1) for program in module["PROGRAMS"]))
"""


def digest(program, value):
    scope = {"__name__": "__main__", "nonlin": nonlin}
    exec(HEAD + program.replace("VALUE", str(value)), scope)
    return fingerprint(scope["train"])


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NONLIN_WIDTH", "")


@pytest.mark.parametrize("program", PROGRAMS, ids=range(len(PROGRAMS)))
def test_a_change_is_seen(program):
    assert digest(program, 1) == digest(program, 1) != digest(program, 2)


def test_another_process_finds_the_same():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, __file__], text=True)
    assert output.split() == [digest(program, 1) for program in PROGRAMS]


def test_a_module_imported_inside_the_function_counts(tmp_path, monkeypatch):
    (tmp_path / "study_settings.py").write_text("WIDTH = 1")
    monkeypatch.syspath_prepend(tmp_path)
    program = "def train():\n  import scipy\n  from study_settings import WIDTH"
    before = digest(program, 1)
    sys.modules["study_settings"].WIDTH = 2
    assert digest(program, 1) != before
    del sys.modules["study_settings"]


def test_reading_a_class_s_annotations_changes_nothing():
    class Config:
        width: int = 1

    def train():
        return Config.width

    before = fingerprint(train)
    assert Config.__annotations__ == {"width": int}
    assert fingerprint(train) == before


@pytest.mark.skipif(sys.version_info < (3, 15), reason="It has no lazy imports.")
@pytest.mark.parametrize("read", ["dumps(WIDTH)", "lazy_settings.WIDTH"])
def test_a_lazy_import_counts_as_what_it_imports(read, tmp_path, monkeypatch):
    (tmp_path / "lazy_settings.py").write_text("lazy import colorsys\nWIDTH = 1")
    monkeypatch.syspath_prepend(tmp_path)
    imports = ["import lazy_settings", "from lazy_settings import WIDTH", "from json import dumps"]
    train = f"def train(): return {read}"
    lazy = "\n".join([*(f"lazy {each}" for each in imports), train])
    before = digest(lazy, 1)
    assert sys.modules["lazy_settings"].colorsys
    assert digest("\n".join([*imports, train]), 1) == before
    sys.modules["lazy_settings"].WIDTH = 2
    assert digest(lazy, 1) != before
    del sys.modules["lazy_settings"]


def test_a_store_refuses_a_changed_dict_and_resumes_beside_a_log():
    config, log = {"width": 1}, []

    def train(activation, seed, lr):
        log.append(seed)
        return config["width"]

    options = {"higher_is_better": True, "seeds": 2, "lrs": 1, "store": "runs.db"}
    nonlin.compare(train, **options)
    nonlin.compare(train, **options)
    config["width"] = 2
    with pytest.raises(ValueError, match="other values that it reads") as refusal:
        nonlin.compare(train, **options)
    report = nonlin.compare(train, version=str(refusal.value).split("'")[-2], **options)
    assert (len(log), report.entries[0].test) == (10, 1)


def test_what_has_no_fingerprint_needs_a_version_but_only_with_a_store(tmp_path):
    shared = {"lock": threading.Lock()}

    def train(activation, seed, lr):
        return len(shared)

    options = {"higher_is_better": True, "seeds": 2, "lrs": 1}
    with pytest.raises(ValueError, match=r"shared > lock.*version="):
        nonlin.compare(train, store="runs.db", **options)
    assert not (tmp_path / "runs.db").exists()
    assert nonlin.compare(train, **options).entries[0].test == 1
    assert nonlin.search(train, units=2, candidates=2, **options).entries[0].test == 1
    assert nonlin.compare(train, store="runs.db", version="1", **options).entries[0].test == 1


def test_a_function_of_plain_values_keeps_the_digest_that_format_1_gave_it():
    width = 3

    def train(activation, seed, lr):
        return nonlin.gain(activation) * width

    released = repr([inspect.getsource(train), [repr(("width", 3))]])
    assert fingerprint(train) == hashlib.sha256(released.encode()).hexdigest()
