"""The other tests lower the thresholds. These models are large enough for the shipped ones."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from support.models import accelerated, assert_agree, held, kernel_names

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("name", ["gpt2", "llama", "mixtral"])
def test_a_language_model(name):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": 2000}
    original = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(name, use_cache=False, **sizes)
    )
    model, ids = accelerated(original, dropout=False), torch.randint(2000, (16, 64))
    inputs = {"input_ids": ids, "labels": ids}
    for training in (True, False):
        assert_agree(model, original, inputs, training, tolerance=1e-4)
    assert "NonlinLinearCrossEntropyBackward" in kernel_names(model(**inputs).loss)
    assert held(model, inputs) < 0.7 * held(original, inputs)
