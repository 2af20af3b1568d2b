"""Many small multilayer perceptrons as one model, each with its own activation, seed and rate."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nonlin.kernels.plain import evaluate
from nonlin.studies.candidate import Candidate
from nonlin.studies.task import Run


@dataclass(frozen=True)
class LayerSizes:
    inputs: int
    hidden: tuple[int, ...]
    outputs: int
    gated: bool = False

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """Each layer's outputs and inputs. In a gated layer the gate's rows come first."""
        rows = [*(width * (1 + self.gated) for width in self.hidden), self.outputs]
        return list(zip(rows, [self.inputs, *self.hidden], strict=True))

    @property
    def parameters(self) -> int:
        return sum(rows * (columns + 1) for rows, columns in self.matrices)

    def as_gated(self) -> "LayerSizes":
        """The gated network, narrowed in proportion to the nearest number of parameters."""
        widths = [1] * len(self.hidden)
        shapes = [LayerSizes(self.inputs, tuple(widths), self.outputs, gated=True)]
        while shapes[-1].parameters < self.parameters:
            widths[min(range(len(widths)), key=lambda i: widths[i] / self.hidden[i])] += 1
            shapes = [shapes[-1], LayerSizes(self.inputs, tuple(widths), self.outputs, gated=True)]
        return min(shapes, key=lambda shape: abs(shape.parameters - self.parameters))


def initial_weights(shape: LayerSizes, run: Run) -> list[Tensor]:
    """Normal draws that depend on the seed alone, times the gain after each activation.

    The last layer starts small, or the heavy tails of gated units would begin with a huge loss.
    """
    generator = torch.Generator().manual_seed(run.seed)
    gains = [1.0, *[run.candidate.gain] * len(shape.hidden)]
    gains[-1] /= shape.hidden[-1] ** 0.5
    return [
        torch.randn(size, generator=generator, dtype=torch.float32) * (gain / size[1] ** 0.5)
        for size, gain in zip(shape.matrices, gains, strict=True)
    ]


class Stack:
    """Maps (network, feature, row) to (network, output, row).

    With the rows last, a softmax over a few classes runs along whole vectors. With `is_short`,
    activations run as torch operations, since compiling their kernels would take longer than it
    saves.
    """

    def __init__(self, shape: LayerSizes, runs: Sequence[Run], is_short: bool = False) -> None:
        self._activate = _without_compiling if is_short else _activate
        layers = zip(*(initial_weights(shape, run) for run in runs), strict=True)
        self.weights = [torch.stack(layer).requires_grad_() for layer in layers]
        self.biases = [w.new_zeros(*w.shape[:2], 1).requires_grad_() for w in self.weights]
        lrs = self.weights[0].new_tensor([run.lr for run in runs]).view(-1, 1, 1)
        self.trained = [(tensor, lrs) for tensor in self.weights + self.biases]

        groups = itertools.groupby(run.candidate for run in runs)
        self._candidates, self._sizes = zip(*[(c, len([*g])) for c, g in groups], strict=True)
        parts = list(zip(self._candidates, lrs.split(self._sizes), strict=True))
        self._values = [[self._initial_values(*part) for part in parts] for _ in shape.hidden]

    def _initial_values(self, candidate: Candidate, lrs: Tensor) -> dict[str, object]:
        values = dict(candidate.values)
        for name in candidate.learned:
            values[name] = torch.full_like(lrs, candidate.start[name], requires_grad=True)
            self.trained.append((values[name], lrs))
        return values

    def __call__(self, x: Tensor) -> Tensor:
        for weight, bias, values in zip(self.weights, self.biases, self._values):  # noqa: B905
            x = torch.bmm(weight, x).add_(bias)
            if len(self._sizes) == 1:
                x = self._activate(self._candidates[0], x, values[0])
            else:
                x = torch.cat(
                    [*map(self._activate, self._candidates, x.split(self._sizes), values)]
                )
        return torch.bmm(self.weights[-1], x).add_(self.biases[-1])


def _activate(candidate: Candidate, x: Tensor, values: dict) -> Tensor:
    if candidate.gated:
        return candidate.activation.gated(x, layout="first", dim=1, **values)
    return candidate.activation(x, **values)


def _without_compiling(candidate: Candidate, x: Tensor, values: dict) -> Tensor:
    bound = None if candidate.gated else candidate.activation.bound(**values)
    if bound is None:
        return _activate(candidate, x, values)
    return evaluate(bound[0].key, (x, *bound[1]), x.dtype)
