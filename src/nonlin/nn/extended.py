"""Modules for the pointwise activations that torch.nn lacks."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import softplus

from nonlin.activations.catalogue import exponential, others, rectifiers, saturating, self_gated
from nonlin.activations.module import ActivationModule


class Step(ActivationModule):
    """1 if x ≥ `threshold`, else 0."""

    def __init__(self, threshold: float = 0.0, inplace: bool = False) -> None:
        super().__init__(saturating.step, threshold=threshold, inplace=inplace)


class Laplace(ActivationModule):
    """The normal distribution function with mean 0.707107 and standard deviation 0.282095."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(saturating.laplace, inplace=inplace)


class ReLU2(ActivationModule):
    """The square of ReLU."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(rectifiers.relu2, inplace=inplace)


class SqrtSoftplus(ActivationModule):
    """The square root of softplus."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(rectifiers.sqrtsoftplus, inplace=inplace)


class Squareplus(ActivationModule):
    """(x + sqrt(x² + b)) / 2."""

    def __init__(self, b: float = 4.0, inplace: bool = False) -> None:
        super().__init__(rectifiers.squareplus, b=b, inplace=inplace)


class SparsePlus(ActivationModule):
    """0 below -1, x above 1, and (x + 1)² / 4 between them."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(rectifiers.sparse_plus, inplace=inplace)


class SparseSigmoid(ActivationModule):
    """(x + 1) / 2, clamped to [0, 1]."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(rectifiers.sparse_sigmoid, inplace=inplace)


class GELUTanh(ActivationModule):
    """GELU's tanh approximation, as in GPT-2."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(self_gated.gelu_tanh, inplace=inplace)


class QuickGELU(ActivationModule):
    """x · sigmoid(1.702 x), as in CLIP."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(self_gated.quick_gelu, inplace=inplace)


class GELU10(ActivationModule):
    """GELU, clamped to [-10, 10]."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(self_gated.gelu_10, inplace=inplace)


class HardMish(ActivationModule):
    """x · clamp(x + 2, 0, 2) / 2."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(self_gated.hard_mish, inplace=inplace)


class Swish(ActivationModule):
    """x · sigmoid(beta x). `learn="beta"` trains beta, for each of `channels` if given."""

    def __init__(
        self,
        beta: float = 1.0,
        *,
        learn: str | Iterable[str] = (),
        channels: int | None = None,
        dim: int = 1,
        inplace: bool = False,
    ) -> None:
        super().__init__(
            self_gated.swish, beta=beta, learn=learn, channels=channels, dim=dim, inplace=inplace
        )


class Snake(ActivationModule):
    """x + sin²(alpha x) / alpha. `learn="alpha"` trains alpha, for each of `channels` if given."""

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        learn: str | Iterable[str] = (),
        channels: int | None = None,
        dim: int = 1,
        inplace: bool = False,
    ) -> None:
        super().__init__(
            others.snake, alpha=alpha, learn=learn, channels=channels, dim=dim, inplace=inplace
        )


class XIELU(torch.nn.Module):
    """xIELU with learned slopes, stored as transformers stores them so that its checkpoints load.

    The parameters `alpha_p` and `alpha_n` are unconstrained. The slopes in use are
    `softplus(alpha_p)` and `beta + softplus(alpha_n)`, and start at the two `_init` values.
    """

    beta: Tensor
    eps: Tensor

    def __init__(
        self,
        alpha_p_init: float = 0.8,
        alpha_n_init: float = 0.8,
        beta: float = 0.5,
        eps: float = -1e-6,
        dtype: torch.dtype | None = None,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if alpha_p_init <= 0 or alpha_n_init <= beta:
            raise ValueError(
                "XIELU needs alpha_p_init > 0 and alpha_n_init > beta, but got "
                f"alpha_p_init={alpha_p_init}, alpha_n_init={alpha_n_init} and beta={beta}."
            )

        def tensor(value: float) -> Tensor:
            return torch.tensor(float(value), dtype=dtype, device=device)

        self.alpha_p = torch.nn.Parameter(tensor(_inverse_softplus(alpha_p_init)).reshape(1))
        self.alpha_n = torch.nn.Parameter(tensor(_inverse_softplus(alpha_n_init - beta)).reshape(1))
        self.register_buffer("beta", tensor(beta))
        self.register_buffer("eps", tensor(eps))

    def forward(self, input: Tensor) -> Tensor:
        alpha_p = softplus(self.alpha_p)
        alpha_n = self.beta + softplus(self.alpha_n)
        return exponential.xielu(input, alpha_p, alpha_n, self.beta, self.eps)


def _inverse_softplus(value: float) -> float:
    return value + math.log(-math.expm1(-value))
