"""The catalogue as test cases: each function with its arguments, its kinks and its peer."""

import math
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

import nonlin
from support import references


def _xielu(x, alpha_p=0.8, alpha_n=0.8, beta=0.5, eps=-1e-6):
    bent = torch.expm1(torch.minimum(x, x.new_tensor(eps))) - x
    return torch.where(x > 0, alpha_p * x * x, alpha_n * bent) + beta * x


# What torch lacks, as people write it in torch's operations.
PLAIN_FORMULAS = {
    "step": lambda x, threshold=0.0: (x >= threshold).to(x.dtype) + 0 * x,
    "laplace": lambda x: (1 + torch.erf((x - 0.707107) / (0.282095 * math.sqrt(2)))) / 2,
    "relu2": lambda x: F.relu(x).square(),
    "sqrtsoftplus": lambda x: F.softplus(x).sqrt(),
    "squareplus": lambda x, b=4.0: (x + torch.sqrt(x * x + b)) / 2,
    "sparse_plus": lambda x: torch.where(x.abs() < 1, (x + 1) ** 2 / 4, F.relu(x)),
    "sparse_sigmoid": lambda x: (x + 1).clamp(0, 2) / 2,
    "xielu": _xielu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "gelu_10": lambda x: F.gelu(x).clamp(-10, 10),
    "swish": lambda x, beta=1.0: x * torch.sigmoid(beta * x),
    "hard_mish": lambda x: 0.5 * x * (x + 2).clamp(0, 2),
    "identity": torch.clone,
    "snake": lambda x, alpha=1.0: x + torch.sin(alpha * x) ** 2 / alpha,
}


@dataclass(frozen=True)
class Case:
    """A function of the catalogue with its arguments, and where it has a kink or a jump."""

    name: str
    values: dict = field(default_factory=dict)
    kinks: tuple = ()

    def __str__(self):
        return "-".join([self.name, *(f"{name}={value}" for name, value in self.values.items())])

    def __call__(self, x, **keywords):
        return getattr(nonlin, self.name)(x, **self._arguments(x), **keywords)

    def derivative(self, x):
        return getattr(nonlin, self.name).derivative(x, **self._arguments(x))

    def peer(self, x):
        """The same function from torch alone."""
        function = PLAIN_FORMULAS.get(self.name) or getattr(F, self.name)
        return function(x, **self._arguments(x))

    def exact(self, x):
        """The value and its first two derivatives, as float64 tensors."""
        parts = references.evaluate(self.name, x.double().numpy(force=True), **self.values)
        return tuple(torch.as_tensor(part, device=x.device) for part in parts)

    def _arguments(self, x):
        if self.name == "prelu":  # torch takes its weight only as a tensor.
            return {"weight": x.new_full((1,), self.values["weight"])}
        return self.values


def gradient(function, x):
    """The derivative of a pointwise `function`, by autograd."""
    x = x.detach().requires_grad_()
    y = function(x)
    return torch.autograd.grad(y, x, torch.ones_like(y))[0]


DEFAULT_CASES = [
    Case("step", kinks=(0,)),
    Case("sigmoid"),
    Case("tanh"),
    Case("softsign"),
    Case("hardsigmoid", kinks=(-3, 3)),
    Case("hardtanh", kinks=(-1, 1)),
    Case("logsigmoid"),
    Case("laplace"),
    Case("relu", kinks=(0,)),
    Case("relu6", kinks=(0, 6)),
    Case("leaky_relu", kinks=(0,)),
    Case("prelu", {"weight": 0.25}, kinks=(0,)),
    Case("rrelu", kinks=(0,)),
    Case("relu2"),
    Case("threshold", {"threshold": 1.0, "value": -2.0}, kinks=(1,)),
    Case("softplus"),
    Case("sqrtsoftplus"),
    Case("squareplus"),
    Case("sparse_plus", kinks=(-1, 1)),
    Case("sparse_sigmoid", kinks=(-1, 1)),
    Case("elu", kinks=(0,)),
    Case("selu", kinks=(0,)),
    Case("celu", kinks=(0,)),
    Case("xielu", kinks=(-1e-6, 0)),
    Case("gelu"),
    Case("gelu_tanh"),
    Case("quick_gelu"),
    Case("gelu_10", kinks=(10,)),
    Case("silu"),
    Case("swish"),
    Case("mish"),
    Case("hardswish", kinks=(-3, 3)),
    Case("hard_mish", kinks=(-2, 0)),
    Case("identity"),
    Case("softshrink", kinks=(-0.5, 0.5)),
    Case("hardshrink", kinks=(-0.5, 0.5)),
    Case("tanhshrink"),
    Case("snake"),
]

# No dtype holds 0.1, 0.3 or 0.7, and each rounds some of them up and some down.
OTHER_CASES = [
    Case("step", {"threshold": 0.1}, kinks=(0.1,)),
    Case("step", {"threshold": 0.7}, kinks=(0.7,)),
    Case("hardtanh", {"min_val": -0.1, "max_val": 0.3}, kinks=(-0.1, 0.3)),
    Case("hardtanh", {"min_val": 0.1, "max_val": 0.7}, kinks=(0.1, 0.7)),
    Case("leaky_relu", {"negative_slope": -1.7}, kinks=(0,)),
    Case("rrelu", {"lower": 0.1, "upper": 0.3}, kinks=(0,)),
    Case("threshold", {"threshold": 0.1, "value": 20.0}, kinks=(0.1,)),
    Case("threshold", {"threshold": 0.3, "value": -0.7}, kinks=(0.3,)),
    Case("softplus", {"beta": 3.0}),
    Case("softplus", {"beta": 2.0, "threshold": 0.3}, kinks=(0.15,)),
    Case("softplus", {"beta": -0.5, "threshold": 1.0}, kinks=(-2,)),
    Case("squareplus", {"b": 0.3}),
    Case("elu", {"alpha": 0.3}, kinks=(0,)),
    Case("celu", {"alpha": 0.3}),
    Case("xielu", {"alpha_p": 0.3, "alpha_n": 1.5, "beta": 0.25}, kinks=(-1e-6, 0)),
    Case("gelu", {"approximate": "tanh"}),
    Case("swish", {"beta": 0.3}),
    Case("swish", {"beta": -2.0}),
    Case("softshrink", {"lambd": 0.1}, kinks=(-0.1, 0.1)),
    Case("softshrink", {"lambd": 0.3}, kinks=(-0.3, 0.3)),
    Case("hardshrink", {"lambd": 0.1}, kinks=(-0.1, 0.1)),
    Case("hardshrink", {"lambd": 0.3}, kinks=(-0.3, 0.3)),
    Case("snake", {"alpha": 0.5}),
]

CASES = DEFAULT_CASES + OTHER_CASES
TORCH_CASES = [case for case in DEFAULT_CASES if case.name not in PLAIN_FORMULAS]
