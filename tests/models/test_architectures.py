"""Tiny versions of many architectures, none of which the library has any code for."""

import copy

import pytest
import torch

import nonlin
from nonlin.workloads.inputs import Sizes, make_inputs
from support.models import accelerated, assert_agree, assert_same, held, kernel_nodes, results

pytestmark = [pytest.mark.usefixtures("any_size"), pytest.mark.filterwarnings("ignore")]

ARCHITECTURES = """
    albert apertus arcee bart beit bert biogpt bitnet bloom clip_text_model cohere convbert
    convnext deberta-v2 deit dinov2 distilbert electra ernie esm exaone4 falcon gemma gemma2
    gemma3_text glm4 gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite helium llama marian mbart
    mistral mixtral modernbert mpnet mpt mt5 nemotron olmo olmo2 opt pegasus persimmon phi phi3
    qwen2 qwen2_moe qwen3 qwen3_moe roberta roformer siglip_vision_model smollm3 stablelm starcoder2
    swin t5 vit whisper xglm
""".split()  # noqa: SIM905

TINY = {
    32: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size "
    "image_size",
    64: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim vocab_size "
    "moe_intermediate_size shared_expert_intermediate_size",
    2: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_experts_per_tok eos_token_id",
    4: "num_attention_heads num_key_value_heads num_heads encoder_attention_heads rotary_dim "
    "decoder_attention_heads num_local_experts num_experts",
    8: "head_dim d_kv patch_size max_source_positions",
    1: "pad_token_id bos_token_id decoder_start_token_id",
}
SPECIAL = {
    "convnext": {"hidden_sizes": [8, 16], "depths": [1, 1], "num_stages": 2},
    "swin": {"embed_dim": 8, "depths": [1, 1], "num_heads": [2, 2], "window_size": 2},
    "esm": {"vocab_size": 64},
    "gpt_oss": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}},
}


def build(name, auto="AutoModel", **changes):
    import transformers
    from transformers import AutoConfig

    default = AutoConfig.for_model(name)
    known = default.to_dict().keys() | default.attribute_map.keys()
    sizes = {key: size for size, keys in TINY.items() for key in keys.split() if key in known}
    if name in ("convnext", "swin"):
        sizes = {"image_size": 32}
    config = AutoConfig.for_model(name, **sizes | SPECIAL.get(name, {}) | changes)
    model = getattr(transformers, auto).from_config(config)
    return shaken(model), make_inputs(model, Sizes(2, 12)).kwargs


def shaken(model):
    """Fresh norm weights are all 1 and fresh biases 0, which would hide a mix-up."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.float()


def check(original, inputs):
    model = accelerated(original, dropout=False)
    assert_agree(model, original, inputs, tolerance=1e-4)

    nonlin.accelerate(model)
    assert_agree(model, original, inputs, training=False, tolerance=1e-4)
    with torch.autograd.graph.save_on_cpu():  # Hooked tensors are never released.
        stored = results(model, inputs)
    assert_same(results(model, inputs), stored, tolerance=1e-6)
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_transformers(name):
    original, inputs = build(name)
    model = check(original, inputs)
    assert kernel_nodes(model(**inputs)[0])
    assert held(model, inputs) < held(original, inputs)


HEADS = {
    "CausalLM": "apertus biogpt bloom cohere falcon gemma gemma2 gemma3_text glm4 gpt2 gpt_neox "
    "gpt_oss gptj granite llama mistral mixtral mpt olmo2 opt phi phi3 qwen2 qwen3 xglm",
    "MaskedLM": "albert bert convbert deberta-v2 distilbert electra modernbert roberta roformer",
    "Seq2SeqLM": "bart marian mbart mt5 pegasus t5",
    "SpeechSeq2Seq": "whisper",
    "ImageClassification": "convnext dinov2 swin vit",
    "SequenceClassification": "bert distilbert roberta",
    "TokenClassification": "bert",
}


@pytest.mark.parametrize(
    ("head", "name"), [(head, name) for head, names in HEADS.items() for name in names.split()]
)
def test_heads(head, name):
    classes = {"num_labels" if "Classification" in head else "vocab_size": 1200}
    original, inputs = build(name, f"AutoModelFor{head}", **classes)
    labels = torch.randint(1200, (2,) if head.startswith(("Image", "Sequence")) else (2, 12))
    model, found = accelerated(original, dropout=False), []
    for each in (model, original):
        output = each.eval()(**inputs, labels=labels)
        nodes = [node.name() for node in kernel_nodes(output.loss)]
        assert ("NonlinLinearCrossEntropyBackward" in nodes) == (each is model)
        weights = [weight for weight in each.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(output.loss, weights, materialize_grads=True)
        found.append([[output.loss, output.logits], gradients])
    assert_same(*found, tolerance=1e-4)


@pytest.mark.parametrize(
    ("name", "gate"),
    [
        ("llama", "gated silu"),
        ("phi3", "gated silu"),
        ("gemma", "gated gelu_tanh"),
        ("mt5", "gated gelu_tanh"),
        ("modernbert", "gated gelu"),
    ],
)
def test_every_gate_and_norm_is_found(name, gate):
    model, inputs = build(name)
    found = [entry.formula for entry in nonlin.accelerate(model, inputs=inputs).changed]
    norms = [module for module in model.modules() if "Norm" in type(module).__name__]
    assert found.count(gate) == (4 if name == "mt5" else 2)
    assert found.count("rms_norm") + found.count("layer_norm") == len(norms)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("test_vit", {"proj_drop_rate": 0.1, "attn_drop_rate": 0.1}),
        ("test_convnext", {}),
        ("test_efficientnet", {}),
        ("test_nfnet", {}),
        ("test_resnet", {}),
        ("test_mambaout", {}),
        ("eva02_tiny_patch14_224", {"depth": 2, "img_size": 56}),
        ("gmixer_12_224", {"img_size": 32}),
    ],
)
def test_timm(timm, name, options):
    size = options.get("img_size", 160 if name == "test_vit" else 64)
    original, images = shaken(timm.create_model(name, **options)), torch.randn(2, 3, size, size)
    model = check(copy.deepcopy(original), images)
    in_place = any(getattr(module, "inplace", False) for module in model.modules())
    assert held(model, images) <= held(original, images) * (1 if in_place else 0.95)


def test_a_diffusion_u_net():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    original = shaken(UNet2DModel(block_out_channels=(8, 16), norm_num_groups=4, **blocks))
    inputs = torch.randn(2, 3, 32, 32), torch.arange(2)
    model = check(original, inputs)
    assert held(model, inputs) < (0.6 if inputs[0].is_cpu else 1) * held(original, inputs)
