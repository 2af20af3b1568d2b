"""Turning a data loader's batches into the arguments of a model and of a loss."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nonlin.activations.signature import signature_of
from nonlin.internals import tree_map_only
from nonlin.workloads.inputs import Inputs

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def unwrapped(model: nn.Module) -> nn.Module:
    """The model without its torch.compile and data-parallel wrappers.

    Data parallelism expects a real backward pass, which a diagnosis does not run.
    """
    while True:
        if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def each_batch(batches: object) -> Iterator[Any]:
    """Iterate over batches. A single tensor, dict or tuple such as (x, y) is one batch."""
    if isinstance(batches, Tensor | np.ndarray | Mapping | Inputs):
        return iter([batches])
    if isinstance(batches, torch.utils.data.Dataset) and not isinstance(batches, Iterable):
        raise TypeError("A Dataset yields samples, not batches. Wrap it in a DataLoader.")
    if isinstance(batches, str | bytes) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be an iterable of tensors, tuples or dicts, "
            f"not {type(batches).__name__}."
        )
    is_tuple = isinstance(batches, tuple) and all(isinstance(each, Tensor) for each in batches)
    if is_tuple and len({(each.ndim, each.dtype, each.shape[-1:]) for each in batches}) > 1:
        return iter([batches])
    return iter(batches)


def split(batch: object, model: nn.Module, loss: Any = None) -> tuple[Inputs, tuple[Any, ...]]:
    """The model's arguments, and the targets. Tensors are copied to the model's device."""
    weight = next(model.parameters(), None)
    device = None if weight is None else weight.device

    def to_device(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            value = torch.tensor(value)
            is_real = value.is_floating_point() and weight is not None
            value = value.to(weight.dtype) if is_real else value  # type: ignore[union-attr]
        # A model may take gradients with respect to its input, or modify it in place.
        needs_grad = value.requires_grad and not value.is_inference()
        copy = value.detach().to(device, copy=True)
        return copy.requires_grad_().clone() if needs_grad else copy

    def copied(values: Any) -> Any:
        return tree_map_only((Tensor, np.ndarray), to_device, values)

    parameters = list(signature_of(model.forward).parameters.values())
    if isinstance(batch, Inputs):
        return Inputs(*copied((batch.args, batch.kwargs))), ()
    if isinstance(batch, Mapping):
        batch = copied(dict(batch))
        return _from_dict(batch, parameters), (batch,)
    if isinstance(batch, str | bytes):
        raise TypeError("A batch is text. Turn it into tensors with the model's tokenizer.")
    items = copied(tuple(batch) if isinstance(batch, tuple | list) else (batch,))
    if len(items) > 1 and isinstance(items[0], Mapping):
        return _from_dict(dict(items[0]), parameters), items[1:]
    count = _count_inputs(items, parameters)
    if loss is not None and parameters and parameters[0].kind is parameters[0].VAR_POSITIONAL:
        count = max(count, len(items) - _count_targets(loss))
    return Inputs(items[:count]), items[count:]


def apply_loss(loss: Callable[..., Any], output: Any, targets: tuple[Any, ...]) -> Tensor:
    """The mean of the user's loss, which gets the targets only if it accepts them."""
    try:
        signature_of(getattr(loss, "forward", loss)).bind(output, *targets)
    except TypeError:
        targets = ()  # The loss takes only the output.
    except ValueError:
        pass  # The loss has no signature.
    value = loss(output, *targets)
    if not isinstance(value, Tensor):
        raise TypeError(f"loss must return a tensor, but it returned {type(value).__name__}.")
    return value.mean()


def _from_dict(batch: dict[str, Any], parameters: list[inspect.Parameter]) -> Inputs:
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return Inputs(kwargs=batch)
    known = {each.name: batch[each.name] for each in parameters if each.name in batch}
    # If `forward` names none of the keys, it takes the dict itself.
    return Inputs(kwargs=known) if known else Inputs((batch,))


def _count_inputs(items: tuple[Any, ...], parameters: list[inspect.Parameter]) -> int:
    """How many items go to `forward`: its required arguments and masks. The rest are targets."""
    count = 1
    for item, each in zip(items[1:], parameters[1:], strict=False):
        is_mask = "mask" in each.name and getattr(item, "ndim", 0) >= 2 and _is_binary(item)
        if each.kind not in _POSITIONAL or not (each.default is each.empty or is_mask):
            break
        count += 1
    return count


def _count_targets(loss: Any) -> int:
    """How many arguments the loss requires after the output, but at least one."""
    try:
        parameters = signature_of(getattr(loss, "forward", loss)).parameters.values()
    except ValueError:  # The loss has no signature.
        return 1
    return max(1, sum(e.kind in _POSITIONAL and e.default is e.empty for e in parameters) - 1)


def _is_binary(tensor: Tensor) -> bool:
    return bool(((tensor <= 0) | (tensor == 1)).all())
