import copy
import importlib

import pytest
import torch
from torch import nn

import nonlin
from support.models import (
    WIDTH,
    RMSNorm,
    accelerated,
    assert_agree,
    changed,
    kernel_nodes,
    rows,
)

pytestmark = pytest.mark.usefixtures("any_size")


def from_transformers(family, name):
    source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    return getattr(source, name)(WIDTH)


NORMS = {
    "torch layer": lambda: nn.LayerNorm(WIDTH, eps=1e-12),
    "torch layer, no bias": lambda: nn.LayerNorm(WIDTH, bias=False),
    "torch layer, no weights": lambda: nn.LayerNorm(WIDTH, elementwise_affine=False),
    "torch rms": lambda: nn.RMSNorm(WIDTH),
    "llama rms": lambda: from_transformers("llama", "LlamaRMSNorm"),
    "gemma rms": lambda: from_transformers("gemma", "GemmaRMSNorm"),
    "olmo2 rms": lambda: from_transformers("olmo2", "Olmo2RMSNorm"),
    "t5 rms": lambda: from_transformers("t5", "T5LayerNorm"),
    "cohere layer": lambda: from_transformers("cohere", "CohereLayerNorm"),
}


def pair(name):
    original = NORMS[name]()
    twin = accelerated(original)
    # The weights move after the module was recognised, as they do in training.
    for parameter in original.parameters():
        nn.init.normal_(parameter)
    twin.load_state_dict(original.state_dict())
    return twin, original


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e3])
def test_norms_are_fused_with_their_own_epsilon(name, scale):
    twin, original = pair(name)
    assert len(kernel_nodes(twin(rows()))) == 1
    assert_agree(twin, original, (rows().detach() * scale).requires_grad_())


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32])
def test_the_cast_order_and_the_output_dtype_are_kept(name, weights):
    twin, original = (module.to(weights) for module in pair(name))
    x = rows().bfloat16()
    result, expected = twin(x), original(x)
    assert result.dtype == expected.dtype
    # The other order would change about a quarter of the values.
    assert (~torch.isclose(result, expected, rtol=1e-5, atol=0)).float().mean() < 0.02
    assert len(kernel_nodes(result)) == 1


class Clamped(RMSNorm):
    def forward(self, x):
        return super().forward(x).clamp(-1e4, 1e4)


class Detached(RMSNorm):
    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps).detach()


class EpsilonOutside(RMSNorm):
    def forward(self, x):
        return self.weight * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps)


class Unbiased(RMSNorm):
    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        return self.weight * centred * torch.rsqrt(x.var(-1, keepdim=True) + self.eps)


class SecondDimension(RMSNorm):
    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + self.eps)


class OnlyShortInputs(RMSNorm):
    def forward(self, x):
        return super().forward(x) if x.shape[0] < 100 else x


@pytest.mark.parametrize(
    "near_miss", [Clamped, Detached, EpsilonOutside, Unbiased, SecondDimension, OnlyShortInputs]
)
def test_what_is_nearly_a_norm_keeps_its_own_function(near_miss):
    assert_agree(accelerated(original := near_miss()), original, rows())


def test_a_later_epsilon_is_followed():
    twin = copy.deepcopy(original := RMSNorm())
    assert changed(nonlin.accelerate(twin)) == {"": "rms_norm"}
    twin.eps = original.eps = 0.5
    assert_agree(twin, original, rows())


@pytest.mark.parametrize("affine", [True, False])
def test_a_wrong_width_is_still_refused(affine):
    with pytest.raises(RuntimeError, match="normalized_shape"):
        accelerated(nn.LayerNorm(WIDTH, elementwise_affine=affine))(torch.ones(4, WIDTH + 1))


@pytest.mark.parametrize("accelerate_first", [True, False])
def test_a_weight_that_is_no_longer_a_parameter_still_counts(accelerate_first):
    module = nn.LayerNorm(WIDTH, bias=False)
    module = accelerated(module) if accelerate_first else module
    del module.weight
    module.weight = torch.ones(WIDTH, requires_grad=True)
    if not accelerate_first:
        nonlin.accelerate(module)
    module(x := rows()).sum().backward()
    torch.testing.assert_close(module.weight.grad, torch.layer_norm(x, [WIDTH]).sum((0, 1)))


class Configured(RMSNorm):
    def normalised(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.config["eps"])

    def forward(self, x):
        return self.weight * self.normalised(x)


def test_a_norm_that_reads_a_configuration_follows_it():
    original = Configured()
    original.config = {"eps": 1e-6}
    twin = accelerated(original)
    assert kernel_nodes(twin(rows()))
    twin.config["eps"] = original.config["eps"] = 0.3
    assert_agree(twin, original, rows())
