import json
import sys

import pytest
import torch
from typer.testing import CliRunner

from nonlin.cli.app import app

FACTORIES = """
import torch
from torch import nn

def plain():
    print("building")
    return nn.Sequential(nn.Linear(8, 4096), nn.Mish(), nn.Dropout(), nn.Linear(4096, 8))

def with_inputs():
    return nn.GELU(), torch.randn(3, 5)

class WithLoss(nn.Sequential):
    def forward(self, x, target):
        logits = super().forward(x)
        return {"loss": nn.functional.cross_entropy(logits, target), "logits": logits}

def with_loss():
    return WithLoss(*plain()), (torch.randn(64, 8), torch.randint(8, (64,)))

def broken():
    raise KeyError("no such layer")

def not_a_model():
    return 3
"""


def accelerate(*arguments):
    sizes = ["--batch", "2", "--tokens", "32", "--seconds", "0"]
    return CliRunner().invoke(app, ["accelerate", *sizes, *map(str, arguments)])


@pytest.fixture
def factories(tmp_path, monkeypatch):
    (tmp_path / "factories.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    yield
    sys.modules.pop("factories", None)


def test_without_an_argument_it_runs_the_bundled_transformer(tmp_path):
    result = accelerate("--tokens", 128, "--html", tmp_path / "report.html")
    assert result.exit_code == 0
    for text in (result.stdout, (tmp_path / "report.html").read_text(encoding="utf-8")):
        assert all(words in text for words in ("gelu_tanh", "gradients", "held for backward"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_local_folder(tmp_path, dtype):
    from transformers import GPT2Config, GPT2Model

    torch.manual_seed(0)
    GPT2Model(GPT2Config(n_embd=256, n_layer=1, n_head=2, vocab_size=50)).save_pretrained(tmp_path)
    report = json.loads(accelerate(tmp_path, "--dtype", dtype, "--tokens", 128, "--json").stdout)
    assert report["agrees"] and report["agreement"]["gradients"]["tolerance"] < 0.05
    assert {"h.0.mlp.act", "h.0.ln_1"} <= {entry["path"] for entry in report["changed"]}
    before, after = (report[side]["held_for_backward_bytes"] for side in ("before", "after"))
    assert after < 0.7 * before


@pytest.fixture
def language_model(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(n_embd=256, n_layer=3, n_head=2, vocab_size=2000)
    GPT2LMHeadModel(config).save_pretrained(tmp_path)
    return tmp_path


def test_each_option_changes_the_step_that_is_measured(language_model):
    def peak(*options):
        report = json.loads(accelerate(language_model, "--tokens", 128, "--json", *options).stdout)
        assert report["agrees"] and report["kernels_checked"]
        assert report["has_loss"] == ("loss" in report["agreement"]) == ("--no-head" not in options)
        return report["before"]["training_peak_bytes"]

    plain, lora = peak(), peak("--lora")
    assert peak("--no-head") < plain and lora < plain
    assert peak("--lora", "--checkpointing") < 0.6 * lora
    assert peak("--lora", "--autocast") < lora


def test_the_report_leads_with_the_verdict_and_says_what_it_leaves_out(language_model):
    printed = " ".join(accelerate(language_model, "--memory", "1MiB").stdout.split())
    assert printed.startswith(f"{language_model}: a training step peaks at ")
    for words in ("causal language-model head", "leaves out the weights", "Not even one sample"):
        assert words in printed
    assert "No loss is included" in accelerate().stdout


def test_a_file_anywhere_whose_model_returns_its_loss(tmp_path):
    (tmp_path / "neighbour_of_random.py").write_text(FACTORIES)
    (tmp_path / "random.py").write_text("from neighbour_of_random import with_loss")
    result = accelerate(f"{tmp_path}/random.py:with_loss", "--json", "--memory", "1GiB")
    report = json.loads(result.stdout)
    assert report["agrees"] and report["has_loss"]
    largest = report["capacity"]["largest_batch"]
    assert 64 < largest["before"] < largest["after"]
    assert hasattr(sys.modules["random"], "shuffle")


def test_it_warns_of_a_cpu_that_is_slow_in_16_bits(monkeypatch):
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)
    assert "no fast 16-bit" in accelerate("--tokens", 2, "--autocast").stderr
    assert "no fast 16-bit" not in accelerate("--tokens", 2).stderr


def test_it_says_when_no_kernel_ran():
    printed = accelerate("--tokens", 2).stdout
    assert "No kernel ran in Transformer" in printed and "proves nothing" in printed


@pytest.mark.usefixtures("factories")
def test_a_factory_whose_printing_stays_out_of_the_json():
    report = json.loads(accelerate("factories:plain", "--json", "--no-dropout").stdout)
    assert report["agrees"] and not report["changes_random_stream"]
    assert json.loads(accelerate("factories:with_inputs", "--json").stdout)["inputs"] == "3 × 5"


@pytest.mark.usefixtures("factories")
@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["not a/valid/name"], "cannot load not a/valid/name"),
        (["./missing"], "no such folder"),
        (["."], "config.json"),
        (["factories.py"], "it is a file"),
        (["no_such_package:make"], "no_such_package"),
        (["factories:missing"], "missing"),
        (["factories:broken"], "no such layer"),
        (["factories:not_a_model"], "not int"),
        (["factories:plain", "--input-shape", "2,3"], "cannot run"),
        (["--input-shape", "big"], "8,3,224,224"),
        (["missing.py:plain"], "no such file"),
        (["--memory", "8"], "8GiB"),
        (["--device", "gpu"], "cpu, cuda or cuda:N"),
        (["--device", "cuda:99"], "no device cuda:99"),
        (["--checkpointing"], "needs a transformers model"),
    ],
)
def test_a_model_that_cannot_be_loaded_gets_one_line(arguments, cause):
    result = accelerate(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    [line] = [line for line in result.stderr.splitlines() if line != "building"]
    assert cause in line
