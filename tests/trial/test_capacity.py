import copy

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import nonlin
from nonlin.loading.training import Recipe, load_for_training
from nonlin.measure.memory import allocated
from nonlin.trial.comparison import run_trial


def real_peak(model, batch):
    """Of two steps with AdamW, from the making of the weights on."""

    def train():
        trained = copy.deepcopy(model).train()
        optimiser = torch.optim.AdamW(trained.parameters())
        tokens = torch.randint(2000, (batch, 128))
        for _ in range(2):
            trained(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
            optimiser.step()
            optimiser.zero_grad()

    return allocated(train).peak


@pytest.mark.parametrize(("lean", "memory"), [(False, 150 * 2**20), (True, 50 * 2**20)])
def test_the_estimate_is_within_a_tenth_of_what_really_fits(tmp_path, lean, memory):
    # At the measured batches a full step peaks among its gradients, unlike at the estimated one.
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "vocab_size": 2000}
    config = LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes)
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    recipe = Recipe(batch=2, tokens=128, lora=lean, checkpointing=lean)
    workload = load_for_training(str(tmp_path), recipe)
    largest = run_trial(workload, recipe, seconds=0, memory=memory).capacity.largest_batch
    for side in ("before", "after"):
        fits, too_many = largest[side], int(1.1 * largest[side]) + 1
        assert real_peak(workload.model, fits) <= memory < real_peak(workload.model, too_many)
        nonlin.accelerate(workload.model)
