"""What people do with a model, done with an accelerated one."""

import copy
import gc
import inspect
import io
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import nonlin
from nonlin.measure.memory import allocated
from support import torchscript
from support.models import (
    Functional,
    Gated,
    accelerated,
    assert_agree,
    assert_same,
    held,
    kernel_nodes,
    results,
    rows,
    stack,
)

pytestmark = pytest.mark.usefixtures("any_size")


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 96, "vocab_size": 50}
    depth = {"num_hidden_layers": 2, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(**sizes, **depth, tie_word_embeddings=True))


def gpt2(rate=0.0):
    from transformers import GPT2Config, GPT2LMHeadModel

    rates = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], rate)
    ends = {"bos_token_id": 1, "eos_token_id": 2}
    return GPT2LMHeadModel(
        GPT2Config(n_embd=32, n_layer=2, n_head=4, vocab_size=50, **rates, **ends)
    )


def tokens():
    return {"input_ids": torch.randint(3, 50, (4, 16)), "use_cache": False}


def through_torch_save(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save]
)
def test_a_copy_is_accelerated_and_has_its_own_weights(duplicate):
    model, x = accelerated(stack(0.2)), rows()
    other, expected = duplicate(model), results(model, x)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    assert_same(results(other, x), expected, tolerance=0)
    assert held(other, x) == held(model, x)


@pytest.mark.cpu_only
def test_a_pickled_model_runs_its_kernels_in_a_new_process():
    block = nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.LayerNorm(512), nn.Dropout())
    script = (
        "import pickle, sys, torch; model = pickle.load(sys.stdin.buffer); "
        "y = model(torch.ones(512, 8)); print(y.grad_fn.name())"
    )
    pickled = pickle.dumps(accelerated(block))
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickled)
    assert printed.decode().strip() == "NonlinBackward"


def test_nothing_waits_for_the_garbage_collector():
    model, inputs = accelerated(gpt2(0.1)), tokens()
    gated, x = accelerated(stack(0.1)), rows()
    gc.disable()
    try:
        for step in (lambda: model(**inputs), lambda: gated(x)):
            step()
            assert allocated(lambda step=step: step() is None, device=x.device.type).held == 0
    finally:
        gc.enable()


def test_keys_ties_classes_and_signatures_stay():
    model = accelerated(original := llama())
    assert list(model.state_dict()) == list(original.state_dict())
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert repr(model) == repr(original)
    for ours, theirs in zip(model.modules(), original.modules(), strict=True):
        assert isinstance(ours, type(theirs))
        assert inspect.signature(ours.forward) == inspect.signature(theirs.forward)


def test_every_hook_still_fires_with_the_same_values():
    original, x, seen = stack(), rows(), []
    for module in original.modules():
        module.register_forward_hook(lambda _, args, out: seen.append(out.detach()))
        module.register_full_backward_hook(lambda _, into, out: seen.append(out[0]))
    results(original, x)
    expected, seen[:] = seen[:], []
    nonlin.accelerate(original)
    results(original, x)
    torch.testing.assert_close(seen, expected)


@pytest.mark.parametrize("make", [llama, gpt2])
def test_generate_and_save_pretrained(make, tmp_path):
    model = accelerated(original := make().eval())
    prompt, options = tokens()["input_ids"], {"max_new_tokens": 5, "pad_token_id": 0}
    assert torch.equal(model.generate(prompt, **options), original.generate(prompt, **options))
    model.save_pretrained(tmp_path)
    loaded = type(original).from_pretrained(tmp_path)
    assert loaded.config.architectures == [type(original).__name__]
    assert_agree(loaded, original, tokens(), tolerance=0)


def with_lora(model):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(2)
    return get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))


@pytest.mark.parametrize("lora_first", [True, False])
def test_lora(lora_first):
    base, inputs = llama(), tokens()
    original = with_lora(copy.deepcopy(base))
    model = accelerated(original) if lora_first else with_lora(accelerated(base))
    assert_agree(model, original, inputs)
    assert held(model, inputs) < 0.75 * held(original, inputs)
    assert_agree(model.merge_and_unload(), original.merge_and_unload(), inputs)


def gradients(model, inputs):
    model.zero_grad()
    torch.manual_seed(3)
    model(**inputs, labels=inputs["input_ids"]).loss.backward()
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("make", [llama, lambda: gpt2(0.2)])
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("autocast", [False, True])
def test_checkpointing_changes_no_gradient(make, reentrant, autocast):
    model, inputs = accelerated(make()), tokens()
    model.forward = torch.autocast(model.device.type, torch.bfloat16, autocast)(model.forward)
    expected, before = gradients(model, inputs), held(model, inputs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(model, inputs), expected)
    assert held(model, inputs) < before / 2


class CheckpointsItself(Functional):
    reentrant = None

    def forward(self, x):
        def inner(x):
            return self.down(functional.dropout(functional.gelu(self.up(x)), self.drop_rate))

        x = functional.gelu(x)
        return checkpoint(inner, x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_inside_a_watched_forward_draws_one_mask(reentrant):
    original = CheckpointsItself(0.5)
    original.reentrant, found = reentrant, []
    assert kernel_nodes(accelerated(original)(rows()))
    for model in (accelerated(original), original):
        torch.manual_seed(0)
        model(x := rows()).sum().backward()
        found.append(x.grad)
    torch.testing.assert_close(*found)


class CheckpointsItsGate(Gated):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def test_a_checkpoint_inside_a_gated_block_saves_the_same_tensors_twice():
    assert_agree(accelerated(original := CheckpointsItsGate()), original, rows())


@pytest.mark.parametrize("make", [llama, gpt2])
def test_autocast_keeps_dtypes_and_saves_memory(make):
    model, inputs = accelerated(original := make()), tokens()
    for each in (model, original):
        each.forward = torch.autocast(each.device.type, torch.bfloat16)(each.forward)
    assert model(**inputs).logits.dtype == torch.bfloat16
    assert_agree(model, original, inputs, tolerance=1e-2)
    assert held(model, inputs) < 0.8 * held(original, inputs)


def test_second_derivatives():
    model, x, found = accelerated(original := stack()), rows(), []
    for each in (model, original):
        (slope,) = torch.autograd.grad(each(x).sin().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), x))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(("make", "inputs"), [(lambda: stack(0.1), rows), (llama, tokens)])
def test_torch_compile_sees_a_small_models_one_graph(make, inputs):
    model, given, graphs = accelerated(original := make()), inputs(), []

    def backend(graph, _):
        graphs.append([node.target for node in graph.graph.nodes if node.op != "placeholder"])
        return graph

    found = []
    for each in (model, original):
        torch.compiler.reset()
        found.append(results(torch.compile(each, backend=backend, fullgraph=True), given))
    assert_same(*found, tolerance=0)
    assert graphs[0] == graphs[1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_gets_standard_operators(dynamo, tmp_path):
    import onnx
    import onnxruntime

    model, x, file = accelerated(stack(0.1)).eval(), rows().detach(), str(tmp_path / "model.onnx")
    torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=dynamo, verbose=False)
    assert {node.domain for node in onnx.load(file).graph.node} == {""}
    other = rows().detach()
    (result,) = onnxruntime.InferenceSession(file).run(None, {"x": other.cpu().numpy()})
    torch.testing.assert_close(torch.tensor(result), model(other), atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("convert", [torch.fx.symbolic_trace, torchscript.script])
def test_fx_and_torchscript(convert):
    original = stack(0.1).eval()
    assert_agree(convert(accelerated(original)), original, rows(), training=False)


def test_export_and_per_sample_gradients():
    model, x = accelerated(original := stack()), rows()
    assert_agree(torch.export.export(model, (x,)).module(), original, x)

    def per_sample(module):
        def loss(weights, sample):
            return torch.func.functional_call(module, weights, sample).sin().sum()

        return torch.vmap(torch.func.grad(loss), (None, 0))(dict(module.named_parameters()), x)

    torch.testing.assert_close(per_sample(model), per_sample(original))


def losses(model, inputs, steps=30):
    optimiser, curve = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    for _ in range(steps):
        loss = model(**inputs, labels=inputs["input_ids"]).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        curve.append(loss.item())
    return curve


@pytest.mark.parametrize(
    ("make", "dropout", "tolerance"),
    [(llama, True, 1e-4), (lambda: gpt2(0.1), False, 1e-4), (lambda: gpt2(0.1), True, 0.06)],
    ids=["no dropout", "torch's masks", "other masks"],
)
def test_loss_curves_match(make, dropout, tolerance):
    model, inputs, curves = accelerated(original := make(), dropout=dropout), tokens(), []
    for each in (model, original):
        torch.manual_seed(0)
        curves.append(losses(each, inputs))
    assert curves[1][-1] < 0.7 * curves[1][0]
    assert curves[0] == pytest.approx(curves[1], rel=tolerance)
