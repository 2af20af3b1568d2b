"""One model's inference and training step, as calls that can be timed and measured."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from nonlin.workloads.inputs import Inputs


def twin(model: nn.Module) -> nn.Module:
    """A copy of the model that shares its parameters, and so takes next to no memory."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


class Runner:
    """Runs a model on fixed inputs. It never writes a `.grad`, so twins do not meet."""

    def __init__(self, model: nn.Module, inputs: Inputs) -> None:
        self.model = model
        self.inputs = inputs
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._directions: dict[tuple[torch.Size, torch.dtype], Tensor] = {}

    def infer(self) -> list[Tensor]:
        """The outputs in evaluation mode, without gradients."""
        with torch.no_grad():
            return self.forward(training=False)

    def forward(self, training: bool = True) -> list[Tensor]:
        """The floating-point tensors among the model's outputs."""
        if self.model.training != training:
            self.model.train(training)
        inputs = self.inputs.map(torch.clone)  # A model may write into its input.
        return list(float_tensors(self.model(*inputs.args, **inputs.kwargs)))

    def backward(self, outputs: list[Tensor]) -> list[Tensor]:
        """The gradients of the parameters and inputs that need one."""
        sources = self.parameters + [x for x in self.inputs.tensors() if x.requires_grad]
        outputs = [output for output in outputs if output.requires_grad]
        if not outputs or not sources:
            return []
        directions = [self._direction(output) for output in outputs]
        return list(torch.autograd.grad(outputs, sources, directions, materialize_grads=True))

    def training_step(self) -> list[Tensor]:
        """Forward and backward in training mode, without an optimiser."""
        return self.backward(self.forward())

    def _direction(self, output: Tensor) -> Tensor:
        """A fixed random gradient. That of a plain sum would vanish behind a final norm."""
        key = (output.shape, output.dtype)
        if key not in self._directions:
            generator = torch.Generator().manual_seed(0)
            direction = torch.randn(output.shape, generator=generator) / output.numel() ** 0.5
            self._directions[key] = direction.to(output)
        return self._directions[key]


def float_tensors(output: object) -> Iterator[Tensor]:
    if isinstance(output, Tensor):
        if output.is_floating_point() and output.numel():
            yield output
    elif isinstance(output, Mapping):
        yield from float_tensors(list(output.values()))
    elif dataclasses.is_dataclass(output):
        yield from float_tensors(vars(output))
    elif isinstance(output, tuple | list):
        for item in output:
            yield from float_tensors(item)
