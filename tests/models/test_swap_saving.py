import copy
import json
import pickle

import pytest
import torch
import transformers as tf
from torch import nn

import nonlin
from nonlin.loading.workload import load

pytestmark = pytest.mark.cpu_only

IDS = torch.arange(3, 11).view(1, 8)
PIXELS = torch.linspace(-3, 3, 192).view(1, 3, 8, 8)
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.5}
TEXT = SIZES | {"vocab_size": 32, "bos_token_id": 1, "eos_token_id": 2}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8}
T5 = {"vocab_size": 32, "d_model": 16, "d_ff": 24, "d_kv": 8, "num_layers": 1, "num_heads": 2}
BART = {"vocab_size": 32, "d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.5}
MODELS = {
    "gpt2": ("GPT2LMHeadModel", TEXT),
    "bert": ("BertModel", TEXT),
    "mlm": ("BertForMaskedLM", TEXT),
    "llama": ("LlamaForCausalLM", DECODER),
    "gemma": ("GemmaForCausalLM", DECODER),
    "mixtral": ("MixtralForCausalLM", DECODER),
    "t5": ("T5ForConditionalGeneration", T5),
    "gated_t5": ("T5ForConditionalGeneration", T5 | {"feed_forward_proj": "gated-gelu"}),
    "bart": ("BartForConditionalGeneration", BART),
    "vit": ("ViTForImageClassification", VISION),
    "distilbert": ("DistilBertForSequenceClassification", TEXT | {"hidden_dim": 24}),
    "clip": ("CLIPModel", {"text_config": TEXT, "vision_config": VISION}),
    "roberta": ("RobertaForSequenceClassification", TEXT),
}


def make(kind):
    name, sizes = MODELS[kind]
    cls = getattr(tf, name)
    torch.manual_seed(0)
    return cls(cls.config_class(**copy.deepcopy(sizes))).eval()


def output(model):
    inputs = {"input_ids": IDS} if model.main_input_name == "input_ids" else {}
    if model.config.model_type in ("vit", "clip"):
        inputs["pixel_values"] = PIXELS
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = IDS
    with torch.no_grad():
        return [each for each in model(**inputs).values() if isinstance(each, torch.Tensor)]


def assert_same(one, other):
    torch.testing.assert_close(output(one), output(other), atol=2e-4, rtol=2e-4)


def reloaded(model, folder, *, is_named, auto=tf.AutoModel, **kwargs):
    """Saved and loaded: by transformers if the config names the activation, or else by nonlin."""
    model.save_pretrained(folder)
    cls = getattr(tf, type(model).__name__)
    if is_named:
        assert "nonlin" not in (folder / "config.json").read_text()
        again = cls.from_pretrained(folder)
    else:
        for plain in (cls, auto):
            with pytest.raises(ValueError, match=r"nonlin\.from_pretrained"):
                plain.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
        again = nonlin.from_pretrained(cls, folder, **kwargs)
    assert type(again).__name__ == cls.__name__
    assert_same(again, model)
    return again


def train_activations(model):
    for name, parameter in model.named_parameters():
        if ".act." in name or "act_fn." in name:
            parameter.data.uniform_(0.5, 2)


@pytest.mark.parametrize(
    ("kind", "old", "new", "is_named"),
    [
        ("gpt2", "gelu", "relu", True),
        ("gpt2", "gelu", nn.SiLU(), True),
        ("gpt2", "gelu", nn.PReLU(), True),
        ("gpt2", "gelu", "x * tanh(softplus(x))", True),
        ("gpt2", "gelu", "x * sigmoid(3 * x)", False),
        ("gpt2", "gelu", nn.LeakyReLU(0.3), False),
        ("gpt2", "gelu", nn.RReLU(), False),
        ("gpt2", "gelu", nn.PReLU(8), False),
        ("gpt2", "gelu", nonlin.nn.XIELU(), False),
        ("gpt2", "gelu", nonlin.swish.module(beta=2.5), False),
        ("gpt2", "gelu", nonlin.nn.Snake(learn="alpha", channels=64, dim=-1), False),
        ("bert", "gelu", "silu", True),
        ("bert", "tanh", "relu", False),
        ("mlm", "gelu", "relu2", True),
        ("llama", "silu", "gelu_tanh", True),
        ("gemma", "gelu", "gelu", True),
        ("mixtral", "silu", nonlin.nn.Swish(learn="beta"), False),
        ("t5", "relu", "gelu", True),
        ("t5", "relu", "elu", False),
        ("gated_t5", "gelu", "silu", True),
        ("bart", "gelu", "relu", True),
        ("vit", "gelu", nonlin.nn.Swish(learn="beta"), False),
        ("distilbert", "gelu", "mish", True),
        ("clip", "quick_gelu", "relu", True),
        ("clip", "quick_gelu", "elu", False),
        ("roberta", "tanh", "softsign", False),
    ],
    ids=str,
)
def test_a_saved_model_is_the_same_function_or_refuses_to_load(kind, old, new, is_named, tmp_path):
    model = make(kind)
    nonlin.swap(model, old, new)
    train_activations(model)
    again = reloaded(model, tmp_path / "first", is_named=is_named)
    reloaded(again, tmp_path / "second", is_named=is_named)


def test_a_part_is_swapped_and_other_classes_load_it(tmp_path):
    model = make("mlm")
    nonlin.swap(model.bert.encoder.layer[1], "gelu", nonlin.nn.Swish(learn="beta"))
    nonlin.swap(model.cls, "gelu", "relu")
    train_activations(model)
    reloaded(model, tmp_path, is_named=False)
    assert_same(nonlin.from_pretrained(tf.AutoModelForMaskedLM, tmp_path), model)
    expected = output(model.bert)[0]
    torch.testing.assert_close(output(nonlin.from_pretrained(tf.AutoModel, tmp_path))[0], expected)
    both = nonlin.from_pretrained(tf.BertForPreTraining, tmp_path)
    torch.testing.assert_close(output(both)[0], output(model)[0])
    other = nonlin.from_pretrained(tf.AutoModelForSequenceClassification, tmp_path, num_labels=5)
    assert other.num_labels == 5
    torch.testing.assert_close(output(other.bert)[0], expected)
    model.bert.save_pretrained(tmp_path / "base")
    base = nonlin.from_pretrained(tf.AutoModel, tmp_path / "base", dtype=torch.float64)
    torch.testing.assert_close(output(base)[0].float(), expected, atol=1e-4, rtol=1e-4)


def test_one_tower_of_a_composite(tmp_path):
    model = make("clip")
    nonlin.swap(model.vision_model, "quick_gelu", "relu")
    reloaded(model, tmp_path, is_named=True)
    nonlin.swap(model, "quick_gelu", "elu")
    reloaded(model, tmp_path, is_named=False)
    with pytest.raises(ValueError, match=r"nonlin\.from_pretrained"):
        tf.CLIPTextModel.from_pretrained(tmp_path)
    text = nonlin.from_pretrained(tf.CLIPTextModel, tmp_path)
    torch.testing.assert_close(text(IDS)[0], model.text_model(IDS)[0])


@pytest.mark.parametrize("layers", ["*.0", None])
def test_a_composite_that_is_put_together_after_the_swap(tmp_path, layers):
    encoder = make("bert")
    decoder = tf.BertLMHeadModel(tf.BertConfig(**TEXT, is_decoder=True, add_cross_attention=True))
    nonlin.swap(encoder, "gelu", "relu", layers=layers)
    model = tf.EncoderDecoderModel(encoder=encoder, decoder=decoder).eval()
    reloaded(model, tmp_path / "both", is_named=layers is None, auto=tf.AutoModelForSeq2SeqLM)
    reloaded(make("bert"), tmp_path / "unrelated", is_named=True)


def test_swaps_in_a_row_and_back(tmp_path):
    model = make("gpt2")
    nonlin.swap(model, "gelu", "relu", layers="*.0")
    model = reloaded(model, tmp_path / "half", is_named=False)
    nonlin.swap(model, "gelu", "relu")
    assert model.config.activation_function == "relu"
    nonlin.swap(model, "relu", "elu")
    model = reloaded(pickle.loads(pickle.dumps(model)), tmp_path / "elu", is_named=False)
    nonlin.swap(model, "elu", "gelu_tanh")
    assert_same(reloaded(model, tmp_path / "back", is_named=True), make("gpt2"))


@pytest.mark.parametrize("new", ["relu", "elu"])
def test_no_other_model_changes_and_a_failed_swap_changes_nothing(new):
    model = make("gpt2")
    config, other = model.config, type(model)(model.config)
    before, random_state = config.to_dict(), torch.get_rng_state()
    with pytest.raises(RuntimeError):
        nonlin.swap(model, "gelu", nn.PReLU(5), inputs=IDS)
    assert model.config is config
    nonlin.swap(model.transformer, "gelu", new)
    assert other.config is config and config.to_dict() == before
    assert model.config is model.transformer.config
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("wrap", [nn.Sequential, lambda m: torch.compile(m, backend="eager")])
@pytest.mark.parametrize("new", ["relu", "elu"])
def test_wrapped_and_accelerated(wrap, new, tmp_path):
    model = make("llama")
    nonlin.accelerate(model)
    nonlin.swap(wrap(model), "silu", new)
    nonlin.accelerate(model)
    reloaded(model, tmp_path, is_named=new == "relu")


class Mixer(nn.Module):
    def __init__(self, power):
        super().__init__()
        self.power, self.beta = power, nn.Parameter(torch.ones(()))
        self.register_buffer("shift", torch.tensor(0.25), persistent=False)

    def forward(self, x):
        return (x * self.beta).softmax(-1) ** self.power + self.shift


def test_code_must_be_supplied(tmp_path):
    model = make("gpt2")
    nonlin.swap(model, "gelu", Mixer(1), layers="*.0")
    nonlin.swap(model, "gelu", Mixer(2))
    train_activations(model)
    reloaded(model, tmp_path, is_named=False, custom=[Mixer(2), Mixer(1)])
    with pytest.raises(ValueError, match=r"Mixer, which is code.*custom="):
        nonlin.from_pretrained(tf.AutoModel, tmp_path, custom=[Mixer(1)])


class StraightThrough(nn.Module):
    def forward(self, x):
        smooth = nn.functional.softplus(x)
        return (x.relu() - smooth).detach() + smooth


@pytest.mark.parametrize(
    "leaky",
    [nonlin.activation(lambda x: x.relu(), derivative=lambda x: x.sigmoid()), StraightThrough()],
)
def test_a_surrogate_gradient_is_not_named_relu(leaky, tmp_path):
    model = make("gpt2")
    nonlin.swap(model, "gelu", leaky)
    again = reloaded(model, tmp_path, is_named=False, custom=[leaky])
    x = torch.tensor([-1.0], requires_grad=True)
    again.transformer.h[0].mlp.act(x).backward()
    torch.testing.assert_close(x.grad, x.detach().sigmoid())


def test_a_file_cannot_name_code(tmp_path):
    model = make("gpt2")
    nonlin.swap(model, "gelu", "elu")
    model.save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    file.write_text(file.read_text().replace('"elu"', json.dumps("__import__('os').getpid()")))
    with pytest.raises(nonlin.FormulaError):
        nonlin.from_pretrained(tf.AutoModel, tmp_path)


def test_an_adapter_does_not_name_a_base_without_the_swap(tmp_path):
    import peft

    make("llama").save_pretrained(tmp_path / "plain")
    base = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "plain")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    model = peft.get_peft_model(base, lora).eval()
    nonlin.swap(model, "silu", "elu")
    model.save_pretrained(tmp_path / "adapter")
    with pytest.raises(ValueError, match="does not name a base model"):
        load(str(tmp_path / "adapter"))
    reloaded(model.merge_and_unload(), tmp_path / "merged", is_named=False)


def test_a_trainers_checkpoint_and_the_commands_loader(tmp_path):
    model = make("gpt2")
    nonlin.swap(model, "gelu", nonlin.nn.Swish(learn="beta"))
    options = {"max_steps": 1, "learning_rate": 0.1, "use_cpu": True, "report_to": []}
    data = [{"input_ids": IDS[0], "labels": IDS[0]}]
    tf.Trainer(model, tf.TrainingArguments(str(tmp_path), **options), train_dataset=data).train()
    folder = tmp_path / "checkpoint-1"
    assert tf.AutoConfig.from_pretrained(folder).n_embd == 16  # As a tokenizer reads it.
    assert model.transformer.h[0].mlp.act.beta != 1
    assert_same(load(str(folder)).model, model.eval().transformer)


def test_a_layer_that_is_removed_after_a_partial_swap_fails_the_load(tmp_path):
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    model = LlamaModel(LlamaConfig(num_hidden_layers=2, **sizes))
    nonlin.swap(model, "silu", "relu", layers="layers.0")
    del model.layers[0]
    model.config.num_hidden_layers = 1
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="had 2 layers"):
        nonlin.from_pretrained(LlamaModel, tmp_path)
