import json
import sys

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from nonlin.cli.app import app

pytestmark = pytest.mark.cpu_only

TINY = "nonlin.workloads.demo:tiny"
FACTORY = """
from torch import nn

def deep():
    print("building")
    layers = [part for _ in range(6) for part in (nn.Linear(8, 8), nn.Sigmoid())]
    return nn.Sequential(*layers, nn.Linear(8, 1))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "sick_models.py").write_text(FACTORY)
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    sys.modules.pop("sick_models", None)


def run(*arguments):
    return CliRunner().invoke(app, ["diagnose", *arguments])


def report(*arguments):
    result = run(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_bundled_model_is_healthy(folder):
    result = run("--tokens", "16", "--fail-on", "warning", "--html", "page.html")
    assert result.exit_code == 0 and "Findings: healthy" in result.stdout
    assert "<svg" in (folder / "page.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ([], 0),
        (["--fail-on", "warning"], 3),
        (["--fail-on", "error"], 0),
        (["--fail-on", "error", "--batch", "1", "--tokens", "2"], 3),
        (
            [
                "--fail-on",
                "warning",
                "--threshold",
                "vanishing_gradient=1e-9",
                "--threshold",
                "collapse=0",
            ],
            0,
        ),
    ],
)
def test_the_exit_status(arguments, status):
    assert run("sick_models:deep", *arguments).exit_code == status


def test_tensors_from_files():
    from safetensors.numpy import save_file

    x = np.random.default_rng(0).integers(256, size=(50, 8))
    np.save("a.npy", np.asfortranarray(x.astype(">f8")))
    np.savez_compressed("b.npz", x=x.astype("uint8"), y=x[:, 0])
    save_file({"pixels": x.astype("float32")}, "c.safetensors")
    first, *others = (
        report("sick_models:deep", "--data", name) for name in ("a.npy", "b.npz", "c.safetensors")
    )
    assert others == [first, first] and first["layers"][0]["samples"] == 50
    assert first["findings"][0]["kind"] == "input_scale"


def test_text_is_read_the_same_however_it_was_saved(folder):
    text = "Café au lait.\nTwo, please.\n" * 4
    (folder / "a.txt").write_bytes(text.encode())
    (folder / "b.txt").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert report(TINY, "--text", "a.txt") == report(TINY, "--text", "b.txt")


def test_a_saved_language_model_reads_the_bundled_english_without_its_padding(folder):
    from transformers import BertConfig, BertModel, BertTokenizer

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "and", "a", ".", ","]
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=10, num_hidden_layers=1, **sizes)).save_pretrained("bert")
    assert "random" in report("bert")["notes"][-1]
    BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained("bert")
    assert "bundled English" in report("bert")["notes"][-1]
    (folder / "a.txt").write_text("the and " * 20)
    # Two rows, each with its two special tokens.
    assert report("bert", "--text", "a.txt", "--tokens", "32")["layers"][0]["samples"] == 44


def test_a_saved_vision_model_gets_pictures():
    from transformers import ViTConfig, ViTModel

    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2}
    ViTModel(ViTConfig(image_size=32, num_hidden_layers=1, **sizes)).save_pretrained("vit")
    found = report("vit")
    assert found["verdict"] == "healthy" and "pictures" in found["notes"][-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "missing.npy"], "No such file"),
        (["--data", "saved.pt"], ".npy, .npz or .safetensors"),
        (["--data", "objects.npy"], "Object arrays"),
        (["--data", "uneven.npz"], "a is (2,), b is (3,)"),
        (["--data", "narrow.npy"], "cannot run"),
        (["--text", "empty.txt"], "empty"),
        (["--text", "sick_models.py"], "does not read text"),
        (["--text", "narrow.npy"], "not utf-8 text"),
        (["--text", "a", "--data", "b"], "not both"),
        (["--threshold", "dead_units"], "--threshold takes NAME=NUMBER"),
    ],
)
def test_bad_input_gets_one_line(arguments, message, folder):
    torch.save(torch.ones(3), "saved.pt")
    np.save("objects.npy", np.array([{}]))
    np.save("narrow.npy", np.ones((4, 3)))
    np.savez("uneven.npz", a=np.ones(2), b=np.ones(3))
    (folder / "empty.txt").write_text(" \n")
    result = run("sick_models:deep", *arguments)
    assert result.exit_code == 1 and message in result.stderr.splitlines()[-1]
