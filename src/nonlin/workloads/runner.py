"""One model's inference and training step, as calls that can be timed and measured."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from nonlin.workloads.inputs import Inputs


def copy_sharing_weights(model: nn.Module) -> nn.Module:
    """A copy of the model that shares its parameters, and so takes almost no memory."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


class Runner:
    """Runs a model on fixed inputs. It never writes `.grad`, so runners can share parameters.

    `autocast` is the device on which forward runs under bfloat16 autocast, if any.
    """

    def __init__(self, model: nn.Module, inputs: Inputs, autocast: str | None = None) -> None:
        self.model = model
        self.inputs = inputs
        self.autocast = autocast
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._grad_outputs: dict[tuple[torch.Size, torch.dtype], Tensor] = {}

    def infer(self) -> list[Tensor]:
        """The outputs in evaluation mode, without gradients."""
        with torch.no_grad():
            return self.forward(training=False)

    def evaluate(self) -> list[Tensor]:
        """The `objective` in evaluation mode, without gradients."""
        with torch.no_grad():
            return self.objective(training=False)

    def forward(self, training: bool = True) -> list[Tensor]:
        """The floating-point tensors among the model's outputs."""
        return list(float_tensors(self.call(training)))

    def objective(self, training: bool = True) -> list[Tensor]:
        """The loss, or all outputs if there is none. As in a trainer, the logits are never read."""
        output = self.call(training)
        return loss_of(output) or list(float_tensors(output))

    def call(self, training: bool) -> object:
        if self.model.training != training:
            self.model.train(training)
        inputs = self.inputs.map(torch.clone)  # A model may write into its input.
        with self.autocasting():
            return self.model(*inputs.args, **inputs.kwargs)

    def autocasting(self) -> AbstractContextManager[object]:
        if self.autocast is None:
            return nullcontext()
        return torch.autocast(torch.device(self.autocast).type, torch.bfloat16)

    def backward(self, outputs: list[Tensor]) -> list[Tensor]:
        """The gradients of the parameters and inputs that need one."""
        sources = self.parameters + [x for x in self.inputs.tensors() if x.requires_grad]
        outputs = [output for output in outputs if output.requires_grad]
        if not outputs or not sources:
            return []
        grad_outputs = [self._grad_output(output) for output in outputs]
        return list(torch.autograd.grad(outputs, sources, grad_outputs, materialize_grads=True))

    def training_step(self) -> list[Tensor]:
        """Forward and backward in training mode, without an optimiser."""
        return self.backward(self.objective())

    def _grad_output(self, output: Tensor) -> Tensor:
        """A fixed random grad_output. With all ones, a final norm would cancel the gradient."""
        if not output.ndim:
            return torch.ones_like(output)
        key = (output.shape, output.dtype)
        if key not in self._grad_outputs:
            generator = torch.Generator().manual_seed(0)
            grad_output = torch.randn(output.shape, generator=generator) / output.numel() ** 0.5
            self._grad_outputs[key] = grad_output.to(output)
        return self._grad_outputs[key]


def loss_of(output: object) -> list[Tensor]:
    """A list with the scalar that is named `loss`, comes first or is the whole output, if any."""
    if isinstance(output, Mapping):
        loss = output.get("loss")
    elif isinstance(output, tuple | list) and output:
        loss = getattr(output, "loss", output[0])
    else:
        loss = getattr(output, "loss", output)
    return [loss] if isinstance(loss, Tensor) and not loss.ndim and loss.is_floating_point() else []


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
