"""A config cannot choose code from the hub, and no repository is sent for conversion."""

import json
import os

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import modeling_utils

import nonlin
from nonlin.loading.workload import load

pytestmark = pytest.mark.cpu_only

LOADERS = [
    lambda source: load(str(source)).model,
    lambda source: nonlin.from_pretrained(transformers.AutoModel, source),
]


def save(folder, swapped=False, **fields):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 32}
    model = transformers.LlamaModel(transformers.LlamaConfig(num_attention_heads=2, **sizes))
    if swapped:
        nonlin.swap(model, "silu", "relu", layers="*.0")
    model.save_pretrained(folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("field", ["attn_implementation", "_attn_implementation"])
@pytest.mark.parametrize("value", ["someone/kernel", "flash_attention_2"])
def test_a_config_chooses_no_kernel(loader, swapped, field, value, tmp_path, monkeypatch):
    monkeypatch.setattr(modeling_utils, "lazy_import_flash_attention", pytest.fail)
    save(tmp_path, swapped, **{field: value})
    assert loader(tmp_path).config._attn_implementation == "sdpa"


@pytest.mark.parametrize("loader", LOADERS)
def test_a_config_may_choose_what_is_built_in(loader, tmp_path):
    save(tmp_path, attn_implementation="eager")
    assert loader(tmp_path).config._attn_implementation == "eager"


def test_a_repository_without_safetensors_is_refused(tmp_path, monkeypatch):
    save(tmp_path)
    monkeypatch.setattr(modeling_utils, "is_offline_mode", lambda: False)
    monkeypatch.setattr(modeling_utils, "cached_file", lambda *args, **kwargs: None)
    monkeypatch.setattr(
        modeling_utils, "maybe_load_adapters", lambda name, *a, **k: (None, name, {})
    )
    monkeypatch.setattr(modeling_utils, "resolve_revision", lambda *a, **k: "main", raising=False)
    monkeypatch.setattr(modeling_utils, "auto_conversion", pytest.fail)
    config, before = transformers.AutoConfig.from_pretrained(tmp_path), dict(os.environ)
    with pytest.raises(OSError, match="safetensors"):
        nonlin.from_pretrained(
            transformers.LlamaModel, "someone/model", config=config, local_files_only=True
        )
    assert os.environ == before


@pytest.mark.parametrize("loader", LOADERS)
def test_a_quantized_model_is_refused_where_it_could_fetch_kernels(loader, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.utils, "is_kernels_available", lambda: True)
    save(tmp_path, quantization_config={"quant_method": "mxfp4"})
    with pytest.raises(ValueError, match="use_kernels=True"):
        loader(tmp_path)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("named_by", ["config", "index"])
def test_no_file_can_name_a_pickle(loader, named_by, tmp_path, monkeypatch):
    name = "adapter_model.bin"
    save(tmp_path, **{"transformers_weights": name} if named_by == "config" else {})
    weights = load_file(tmp_path / "model.safetensors")
    torch.save(weights, tmp_path / name)
    (tmp_path / "model.safetensors").unlink()
    index = {"metadata": {}, "weight_map": dict.fromkeys(weights, name)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    monkeypatch.setattr(torch, "load", pytest.fail)
    with pytest.raises(ValueError, match="only safetensors"):
        loader(tmp_path)
