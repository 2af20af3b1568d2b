import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import nonlin
from nonlin.models import patch
from support.models import accelerated, assert_agree, changed, kernel_nodes, rows, stack, why

pytestmark = pytest.mark.usefixtures("any_size")


def module_of(function, **attributes):
    module = type("Custom", (nn.Module,), {"forward": function})()
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def wide_rows():
    return (rows().detach() * 6).requires_grad_()


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (nn.GELU(), "gelu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.SiLU(inplace=True), "silu"),
        (nn.Mish(), "mish"),
        (nn.ELU(), "elu"),
        (nn.Softplus(), "softplus"),
    ],
)
def test_torch_modules_are_named_and_run_a_kernel(module, name):
    twin = copy.deepcopy(module)
    assert changed(nonlin.accelerate(twin)) == {"": name}
    assert len(kernel_nodes(twin(rows().clone()))) == 1
    assert_agree(twin, module, wide_rows())


def test_what_saves_its_output_gets_a_kernel_in_inference_only():
    [entry] = nonlin.accelerate(tanh := nn.Tanh()).changed
    assert "inference only" in entry.reason
    assert not kernel_nodes(tanh(rows()))


def test_every_activation_of_transformers_keeps_its_function():
    from transformers.activations import ACT2FN

    names = {}
    for key in ACT2FN:
        original = ACT2FN[key].float()
        twin = copy.deepcopy(original)
        names[key] = changed(nonlin.accelerate(twin)).get("")
        assert_agree(twin, original, wide_rows())
    assert names["gelu_new"] == names["gelu_fast"] == names["gelu_pytorch_tanh"] == "gelu_tanh"
    assert (names["gelu_10"], names["quick_gelu"], names["relu"]) == ("gelu_10", "quick_gelu", None)


def test_every_activation_of_timm_keeps_its_function(timm):
    from timm.layers import create_act

    for layer in {*create_act._ACT_LAYER_DEFAULT.values(), *create_act._ACT_LAYER_ME.values()}:
        original = layer()
        assert_agree(accelerated(original), original, wide_rows())


def test_per_channel_parameters_get_their_gradients():
    alpha = nn.Parameter(torch.rand(16, 1) + 0.5)
    snake = module_of(lambda self, x: x + torch.sin(self.alpha * x) ** 2 / self.alpha, alpha=alpha)
    twin = accelerated(snake)
    assert len(kernel_nodes(twin(rows()))) == 1
    assert_agree(twin, snake, rows())


@settings(max_examples=15)
@given(
    st.lists(
        st.sampled_from([torch.tanh, torch.sin, torch.sigmoid, torch.erf]), min_size=1, max_size=3
    )
)
def test_any_chain_of_functions_is_kept(functions):
    def forward(self, x):
        for function in functions:
            x = x * 0.5 + function(x)
        return x

    twin = accelerated(original := module_of(forward))
    assert kernel_nodes(twin(rows()))
    assert_agree(twin, original, rows())


def counting(self, x):
    self.calls += 1
    return x * torch.sigmoid(x)


@pytest.mark.parametrize(
    ("module", "reason"),
    [
        (nn.ReLU(), "one pass"),
        (module_of(lambda self, x: x * torch.rand(()) if self.training else x.sin()), "random"),
        (nn.Softmax(-1), "not a pointwise formula"),
        (module_of(counting, calls=0), "state"),
        (module_of(lambda self, x: x.sin() if self.training else x.cos()), "in training"),
    ],
)
def test_what_is_left_has_a_reason(module, reason):
    report = nonlin.accelerate(module)
    assert not report.changed
    assert reason in why(report)[""]
    assert getattr(module, "calls", 0) == 0


def test_a_later_change_of_setting_or_global_is_followed():
    gelu, slope = accelerated(nn.GELU()), [1.0]
    gelu.approximate = "tanh"
    assert_agree(gelu, nn.GELU("tanh"), rows())
    swish = accelerated(original := module_of(lambda self, x: x * torch.sigmoid(slope[0] * x)))
    slope[0] = 2.0
    assert_agree(swish, original, rows())


def test_an_instance_level_forward_is_reported():
    module = nn.GELU()
    module.forward = torch.sin
    assert "forward of its own" in why(nonlin.accelerate(module))[""]


def classes(model):
    return [type(module) for module in model.modules()]


def test_twice_is_once_and_restore_undoes_it_and_no_other_model_changes():
    model, other = stack(0.1), stack(0.1)
    before, state = classes(model), torch.get_rng_state()
    first = nonlin.accelerate(model).to_dict()
    once = classes(model)
    assert nonlin.accelerate(model).to_dict() == first
    assert classes(model) == once != before == classes(other)
    assert torch.equal(state, torch.get_rng_state())
    nonlin.restore(model)
    assert classes(model) == before


def test_a_failure_leaves_the_model_as_it_was(monkeypatch):
    model, calls, set_class = stack(), [], patch.set_class
    before = classes(model)

    def failing(module, cls):
        calls.append(module)
        if len(calls) == 4:
            raise KeyboardInterrupt
        set_class(module, cls)

    monkeypatch.setattr(patch, "set_class", failing)
    with pytest.raises(KeyboardInterrupt):
        nonlin.accelerate(model)
    assert classes(model) == before


@pytest.mark.parametrize(
    "context",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
    ],
)
def test_the_callers_context_makes_no_difference(context):
    model = stack(0.1)
    expected = nonlin.accelerate(copy.deepcopy(model)).to_dict()
    with context():
        assert nonlin.accelerate(model).to_dict() == expected


def test_a_model_on_the_meta_device_gets_the_same_changes():
    assert changed(nonlin.accelerate(stack().to("meta"))) == changed(nonlin.accelerate(stack()))


def test_something_else_than_a_module_is_refused():
    with pytest.raises(TypeError, match=r"needs a torch\.nn\.Module, but got str"):
        nonlin.accelerate("gpt2")
