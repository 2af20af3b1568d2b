import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import nonlin
from support.models import accelerated, assert_agree, changed, kernel_nodes, module_of, rows, stack

pytestmark = pytest.mark.usefixtures("any_size")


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
    assert "in inference" in entry.reason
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


def test_a_later_change_of_setting_or_global_is_followed():
    gelu, slope = accelerated(nn.GELU()), [1.0]
    gelu.approximate = "tanh"
    assert_agree(gelu, nn.GELU("tanh"), rows())
    swish = accelerated(original := module_of(lambda self, x: x * torch.sigmoid(slope[0] * x)))
    slope[0] = 2.0
    assert_agree(swish, original, rows())


def test_an_instance_level_forward_is_followed():
    module = nn.Sequential(nn.GELU())
    module[0].forward = torch.sin
    assert changed(nonlin.accelerate(module, inputs=rows())) == {"0": "sin(x)"}


def test_twice_is_once_and_restore_undoes_it_and_no_other_model_changes():
    model, other = stack(0.1), stack(0.1)
    attributes, state = [set(vars(each)) for each in model.modules()], torch.get_rng_state()
    first = nonlin.accelerate(model).to_dict()
    assert nonlin.accelerate(model).to_dict() == first
    assert torch.equal(state, torch.get_rng_state())
    assert kernel_nodes(model(rows())) and not kernel_nodes(other(rows()))
    nonlin.restore(model)
    assert not kernel_nodes(model(rows()))
    assert [set(vars(each)) for each in model.modules()] == attributes


def test_a_failure_leaves_the_model_as_it_was():
    model = stack()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        nonlin.accelerate(model, inputs=torch.ones(64, 5))
    assert not kernel_nodes(model(rows()))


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
