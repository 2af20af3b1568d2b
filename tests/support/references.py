"""The catalogue in float64 NumPy and SciPy, sharing no code with nonlin.

Each function returns the value, the first derivative and the second, in forms that keep their
relative accuracy in the tails. They say nothing about the derivative exactly at a kink.
"""

import numpy as np
from scipy.special import expit, log_expit, ndtr

SELU_ALPHA = 1.6732632423543772848
SELU_SCALE = 1.0507009873554804934


def evaluate(name, x, **values):
    """(f, f', f'') of the catalogue's function `name`, as float64 arrays shaped like `x`."""
    x = np.asarray(x, dtype=np.float64)
    with np.errstate(all="ignore"):  # A branch that is not taken may overflow.
        return tuple(part + np.zeros_like(x) for part in globals()[name](x, **values))


def _where(condition, chosen, otherwise):
    return tuple(np.where(condition, *pair) for pair in zip(chosen, otherwise, strict=True))


def _line(x, slope=1.0, offset=0.0):
    return slope * x + offset, slope, 0.0


def _constant(value):
    return value, 0.0, 0.0


def _clipped(function, low, high):
    inside = _where(function[0] > high, _constant(high), function)
    return _where(function[0] < low, _constant(low), inside)


def _scaled(function, factor):
    return tuple(factor * part for part in function)


def _chain(outer, inner):
    """outer(inner(x)), where `outer` is a reference and `inner` has been evaluated."""
    value, first, second = outer(inner[0])
    return value, first * inner[1], second * inner[1] ** 2 + first * inner[2]


def _times_x(x, gate):
    return x * gate[0], gate[0] + x * gate[1], 2 * gate[1] + x * gate[2]


def _normal(x):
    density = np.exp(-x * x / 2) / np.sqrt(2 * np.pi)
    return ndtr(x), density, -x * density


def _log_one_plus_exp(x):
    rising = expit(x)
    return -log_expit(-x), rising, rising * expit(-x)


# Saturating


def step(x, threshold=0.0):
    return _where(x >= threshold, _constant(1.0), _constant(0.0))


def sigmoid(x):
    value = expit(x)
    first = value * expit(-x)
    return value, first, -first * np.tanh(x / 2)


def tanh(x):
    value = np.tanh(x)
    first = 1 / np.cosh(x) ** 2
    return value, first, -2 * value * first


def softsign(x):
    size = 1 + np.abs(x)
    return x / size, 1 / size**2, -2 * np.sign(x) / (size * size * size)


def hardsigmoid(x):
    return _scaled(_clipped(_line(x, offset=3.0), 0.0, 6.0), 1 / 6)


def hardtanh(x, min_val=-1.0, max_val=1.0):
    return _clipped(_line(x), min_val, max_val)


def logsigmoid(x):
    return _scaled(_chain(_log_one_plus_exp, _line(x, -1.0)), -1.0)


def laplace(x):
    return _chain(_normal, ((x - 0.707107) / 0.282095, 1 / 0.282095, 0.0))


# Rectifiers


def relu(x):
    return _where(x > 0, _line(x), _constant(0.0))


def relu6(x):
    return hardtanh(x, 0.0, 6.0)


def leaky_relu(x, negative_slope=0.01):
    return _where(x > 0, _line(x), _line(x, negative_slope))


def prelu(x, weight):
    return leaky_relu(x, weight)


def rrelu(x, lower=1 / 8, upper=1 / 3):
    return leaky_relu(x, (lower + upper) / 2)


def relu2(x):
    return _times_x(x, relu(x))


def threshold(x, threshold, value):
    return _where(x > threshold, _line(x), _constant(value))


def softplus(x, beta=1.0, threshold=20.0):
    smooth = _scaled(_chain(_log_one_plus_exp, _line(x, beta)), 1 / beta)
    return _where(beta * x > threshold, _line(x), smooth)


def sqrtsoftplus(x):
    inner, rising, _ = _log_one_plus_exp(x)
    # Below -40, softplus and sigmoid are both exp(x) to the last bit, and may underflow.
    value = np.where(x < -40, np.exp(x / 2), np.sqrt(inner))
    ratio = np.where(x < -40, 1.0, rising / inner)
    first = value * ratio / 2
    return value, first, first * (expit(-x) - ratio / 2)


def squareplus(x, b=4.0):
    root = np.sqrt(x * x + b)
    value = np.where(x < 0, b / (root - x), x + root) / 2
    return value, value / root, b / (2 * root * root * root)


def sparse_plus(x):
    parabola = (x + 1) ** 2 / 4, (x + 1) / 2, 0.5
    return _where(np.abs(x) < 1, parabola, relu(x))


def sparse_sigmoid(x):
    return _clipped(_line(x, 0.5, 0.5), 0.0, 1.0)


# Exponential


def _exp_minus_one(x):
    growth = np.exp(x)
    return np.expm1(x), growth, growth


def elu(x, alpha=1.0):
    return _where(x > 0, _line(x), _scaled(_exp_minus_one(x), alpha))


def selu(x):
    return _scaled(elu(x, SELU_ALPHA), SELU_SCALE)


def celu(x, alpha=1.0):
    return _where(x > 0, _line(x), _scaled(_chain(_exp_minus_one, _line(x, 1 / alpha)), alpha))


def xielu(x, alpha_p=0.8, alpha_n=0.8, beta=0.5, eps=-1e-6):
    positive = alpha_p * x * x + beta * x, 2 * alpha_p * x + beta, 2 * alpha_p
    value, first, second = _where(x < eps, _exp_minus_one(x), _constant(np.expm1(eps)))
    negative = alpha_n * (value - x) + beta * x, alpha_n * (first - 1) + beta, alpha_n * second
    return _where(x > 0, positive, negative)


# Self-gated


def gelu(x, approximate="none"):
    return gelu_tanh(x) if approximate == "tanh" else _times_x(x, _normal(x))


def gelu_tanh(x):
    cubic = x + 0.044715 * x * x * x, 1 + 3 * 0.044715 * x * x, 6 * 0.044715 * x
    return _times_x(x, _chain(sigmoid, _scaled(cubic, np.sqrt(8 / np.pi))))


def quick_gelu(x):
    return swish(x, 1.702)


def gelu_10(x):
    return _clipped(gelu(x), -10.0, 10.0)


def silu(x):
    return _times_x(x, sigmoid(x))


def swish(x, beta=1.0):
    return _times_x(x, _chain(sigmoid, _line(x, beta)))


def mish(x):
    return _times_x(x, _chain(tanh, _log_one_plus_exp(x)))


def hardswish(x):
    return _times_x(x, hardsigmoid(x))


def hard_mish(x):
    return _times_x(x, _where(x > 0, _constant(1.0), sparse_sigmoid(x + 1)))


# Others


def identity(x):
    return _line(x)


def softshrink(x, lambd=0.5):
    return _where(np.abs(x) > lambd, _line(x, offset=-np.sign(x) * lambd), _constant(0.0))


def hardshrink(x, lambd=0.5):
    return _where(np.abs(x) > lambd, _line(x), _constant(0.0))


def tanhshrink(x):
    value, first, _ = tanh(x)
    # Below 0.05 the difference cancels, and five terms of the series are exact to 1e-15.
    series = np.polyval([1382 / 155925, -62 / 2835, 17 / 315, -2 / 15, 1 / 3], x * x) * x * x * x
    return np.where(np.abs(x) < 0.05, series, x - value), value**2, 2 * value * first


def snake(x, alpha=1.0):
    sine, cosine = np.sin(alpha * x), np.cos(alpha * x)
    return x + sine**2 / alpha, (sine + cosine) ** 2, 2 * alpha * (cosine - sine) * (cosine + sine)
