"""The float64 references, against textbook definitions in 400-digit arithmetic."""

import mpmath as mp
import pytest

from support import references
from support.catalogue import CASES

pytestmark = pytest.mark.cpu_only


def clip(x, low, high):
    return min(max(x, low), high)


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x, beta=1, threshold=mp.inf):
    return x if beta * x > threshold else mp.log(1 + mp.exp(beta * x)) / beta


def elu(x, alpha=1):
    return x if x > 0 else alpha * (mp.exp(x) - 1)


def xielu(x, alpha_p=0.8, alpha_n=0.8, beta=0.5, eps=-1e-6):
    if x > 0:
        return alpha_p * x**2 + beta * x
    return alpha_n * (mp.expm1(min(x, eps)) - x) + beta * x


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x * (1 + mp.tanh(mp.sqrt(2 / mp.pi) * (x + 0.044715 * x**3))) / 2
    return x * mp.ncdf(x)


DEFINITIONS = {
    "step": lambda x, threshold=0: mp.mpf(x >= threshold),
    "sigmoid": sigmoid,
    "tanh": mp.tanh,
    "softsign": lambda x: x / (1 + abs(x)),
    "hardsigmoid": lambda x: clip(x / 6 + 0.5, 0, 1),
    "hardtanh": lambda x, min_val=-1, max_val=1: clip(x, min_val, max_val),
    "logsigmoid": lambda x: mp.log(sigmoid(x)),
    "laplace": lambda x: mp.ncdf(x, 0.707107, 0.282095),
    "relu": lambda x: max(x, 0),
    "relu6": lambda x: clip(x, 0, 6),
    "leaky_relu": lambda x, negative_slope=0.01: max(x, 0) + negative_slope * min(x, 0),
    "prelu": lambda x, weight: max(x, 0) + weight * min(x, 0),
    "rrelu": lambda x, lower=1 / 8, upper=1 / 3: max(x, x * (lower + upper) / 2),
    "relu2": lambda x: max(x, 0) ** 2,
    "threshold": lambda x, threshold, value: x if x > threshold else value,
    "softplus": lambda x, beta=1, threshold=20: softplus(x, beta, threshold),
    "sqrtsoftplus": lambda x: mp.sqrt(softplus(x)),
    "squareplus": lambda x, b=4: (x + mp.sqrt(x**2 + b)) / 2,
    "sparse_plus": lambda x: x if x >= 1 else max(x + 1, 0) ** 2 / 4,
    "sparse_sigmoid": lambda x: clip(x + 1, 0, 2) / 2,
    "elu": elu,
    "selu": lambda x: 1.0507009873554804934 * elu(x, 1.6732632423543772848),
    "celu": lambda x, alpha=1: alpha * elu(x / alpha),
    "xielu": xielu,
    "gelu": gelu,
    "gelu_tanh": lambda x: gelu(x, "tanh"),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "gelu_10": lambda x: clip(gelu(x), -10, 10),
    "silu": lambda x: x * sigmoid(x),
    "swish": lambda x, beta=1: x * sigmoid(beta * x),
    "mish": lambda x: x * mp.tanh(softplus(x)),
    "hardswish": lambda x: x * clip(x + 3, 0, 6) / 6,
    "hard_mish": lambda x: x * clip(x + 2, 0, 2) / 2,
    "identity": lambda x: x,
    "softshrink": lambda x, lambd=0.5: x - clip(x, -lambd, lambd),
    "hardshrink": lambda x, lambd=0.5: x if abs(x) > lambd else 0,
    "tanhshrink": lambda x: x - mp.tanh(x),
    "snake": lambda x, alpha=1: x + mp.sin(alpha * x) ** 2 / alpha,
}

SIZES = [1e-12, 1e-4, 0.049, 0.051, 0.4, 0.9, 1.7, 2.7, 5.5, 9.0, 13.0, 41.0, 150.0, 1e4]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_reference_agrees_with_mpmath(case):
    for x in (sign * size for size in SIZES for sign in (1, -1)):
        with mp.workdps(400):
            step = mp.mpf("1e-60")
            below, at, above = (
                mp.mpf(DEFINITIONS[case.name](x + steps * step, **case.values))
                for steps in (-1, 0, 1)
            )
            expected = [at, (above - below) / (2 * step), (above - 2 * at + below) / step**2]
        found = [float(part) for part in references.evaluate(case.name, x, **case.values)]
        assert found == pytest.approx([float(part) for part in expected], rel=1e-11, abs=1e-200), x
