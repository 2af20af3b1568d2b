import json

import peft
import pytest
import torch
import transformers

from nonlin.loading.sizing import typical_sizes
from nonlin.loading.training import Recipe, load_for_training
from nonlin.loading.workload import ModelError, load
from nonlin.workloads.inputs import Inputs
from nonlin.workloads.runner import Runner

LAYERS = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
LAYERS["intermediate_size"] = 32
TEXT = LAYERS | {"vocab_size": 60, "max_position_embeddings": 40}
IMAGES = LAYERS | {"image_size": 16, "patch_size": 8}
BART = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": 60}
CLIP = {"text_config": TEXT | {"max_position_embeddings": 77}, "vision_config": IMAGES}


def save(folder, name, settings):
    kind = getattr(transformers, name)
    kind(kind.config_class(**settings)).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("name", "settings", "words", "inputs"),
    [
        ("LlamaForCausalLM", TEXT, "causal", "4 × 40"),
        ("BertForMaskedLM", TEXT, "masked", "4 × 40"),
        ("RobertaForMaskedLM", TEXT, "masked", "4 × 38"),
        (
            "BartForConditionalGeneration",
            BART | {"max_position_embeddings": 9},
            "sequence-to-sequence",
            "4 × 9, 4 × 9",
        ),
        ("BertForSequenceClassification", TEXT, "sequence-classification", "4 × 40"),
        ("BertForSequenceClassification", TEXT | {"num_labels": 1}, "classification", "4 × 40"),
        ("BertForTokenClassification", TEXT, "token-classification", "4 × 40"),
        ("ViTForImageClassification", IMAGES, "image-classification", "4 × 3 × 16 × 16"),
        ("CLIPModel", CLIP, "contrastive", "4 × 77, 4 × 3 × 16 × 16"),
    ],
)
def test_a_model_keeps_its_head_and_gets_inputs_that_fit(tmp_path, name, settings, words, inputs):
    workload = load_for_training(save(tmp_path, name, settings), Recipe())
    [note] = workload.notes
    assert (type(workload.model).__name__, workload.inputs.describe()) == (name, inputs)
    assert words in note
    runner = Runner(workload.model, workload.inputs)
    [loss] = runner.objective()
    assert loss.isfinite() and any(gradient.any() for gradient in runner.backward([loss]))


def test_a_masked_model_has_labels_for_15_percent_of_each_sample(tmp_path):
    workload = load_for_training(save(tmp_path, "BertForMaskedLM", TEXT), Recipe())
    assert (workload.inputs.kwargs["labels"] != -100).sum(1).tolist() == [6] * 4


def test_a_head_that_is_untrained_or_left_out_is_named(tmp_path):
    source = save(tmp_path, "BertModel", TEXT)
    assert not load_for_training(source, Recipe()).notes
    config = json.loads((tmp_path / "config.json").read_text())
    for name, words in (
        ("BertForSequenceClassification", "Untrained, since the checkpoint lacks them: classifier"),
        ("BertForQuestionAnswering", "BertForQuestionAnswering is left out"),
    ):
        (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": [name]}))
        assert words in load_for_training(source, Recipe()).notes[-1]


def test_more_tokens_than_learned_positions_are_refused(tmp_path):
    with pytest.raises(ModelError, match="it has 40 positions, but --tokens is 41"):
        load_for_training(save(tmp_path, "BertModel", TEXT), Recipe(tokens=41))
    rotary = load_for_training(save(tmp_path, "LlamaModel", TEXT), Recipe(tokens=41))
    assert rotary.inputs.describe() == "4 × 41"


@pytest.mark.parametrize(
    ("layers", "batch", "tokens"), [(1, 4, 512), (8, 2, 512), (16, 1, 512), (100, 1, 128)]
)
def test_a_larger_model_gets_a_smaller_input(layers, batch, tokens):
    with torch.device("meta"):
        config = transformers.GPT2Config(n_layer=layers, n_embd=1024, n_head=8, vocab_size=100)
        sizes = typical_sizes(transformers.GPT2Model(config), None, None, None)
    assert (sizes.batch, sizes.tokens) == (batch, tokens)


def adapter(folder, name, task, safe=True, **settings):
    base = save(folder / "base", "LlamaForCausalLM", TEXT | {"pad_token_id": 0})
    model = getattr(transformers, name).from_pretrained(base, **settings)
    lora = peft.LoraConfig(task_type=task, target_modules=["up_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, lora)
    model.save_pretrained(folder / "adapter", safe_serialization=safe)
    return model.eval(), str(folder / "adapter")


@pytest.mark.parametrize(
    ("name", "task", "settings"),
    [
        ("LlamaForCausalLM", "CAUSAL_LM", {}),
        ("LlamaForCausalLM", None, {}),
        ("LlamaForSequenceClassification", "SEQ_CLS", {"num_labels": 5}),
    ],
)
def test_an_adapter_is_loaded_as_it_was_trained(tmp_path, name, task, settings):
    original, source = adapter(tmp_path, name, task, **settings)
    workload = load_for_training(source, Recipe(checkpointing=True))
    ours, theirs = (Runner(each, workload.inputs) for each in (workload.model, original))
    torch.testing.assert_close(ours.infer(), theirs.infer())
    torch.testing.assert_close(ours.training_step(), theirs.training_step())
    assert len(workload.notes) == 1
    assert type(load(source).model).__name__ == "LlamaModel"
    with pytest.raises(ModelError, match="has an adapter already"):
        load_for_training(source, Recipe(lora=True))


def test_a_pickled_adapter_is_refused(tmp_path):
    _, source = adapter(tmp_path, "LlamaForCausalLM", "CAUSAL_LM", safe=False)
    with pytest.raises(ModelError, match="pickles are not read"):
        load_for_training(source, Recipe())


def test_a_step_with_a_loss_does_not_touch_the_logits():
    class Untouchable(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise AssertionError("the logits were read")

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"logits": x.as_subclass(Untouchable), "loss": super().forward(x).sum()}

    inputs = Inputs.of(torch.ones(3, 2))
    runner = Runner(Model(2, 1, bias=False), inputs)
    assert runner.training_step()[0].tolist() == [[3, 3]]
    assert len(runner.evaluate()) == 1
