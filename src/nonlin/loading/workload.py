"""Turning a name on the command line into a model with inputs that it accepts."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from nonlin.loading.factories import call_factory, is_factory
from nonlin.loading.pretrained import load_pretrained
from nonlin.workloads import demo
from nonlin.workloads.inputs import Inputs, Sizes, make_inputs


class ModelError(ValueError):
    """A model could not be found, loaded or run. The message is one line."""


@dataclass(frozen=True)
class Workload:
    """A model, the inputs to run it on, and notes on any parts that are missing."""

    name: str
    model: nn.Module
    inputs: Inputs
    dtype: torch.dtype = torch.float32
    notes: Sequence[str] = ()


def load(
    source: str | None = None, sizes: Sizes | None = None, dtype: torch.dtype = torch.float32
) -> Workload:
    """Load a hub name, a model's or adapter's folder, a factory, or the bundled transformer.

    The model is on the CPU, and one from transformers comes without its output head.
    """
    with loading(source) as name:
        model, given, notes = build(source, dtype, head=False)
        inputs = make_inputs(model, sizes or Sizes()) if given is None else given
        return Workload(name, model, inputs.to("cpu", dtype), dtype, notes)


@contextlib.contextmanager
def loading(source: str | None) -> Iterator[str]:
    """Yield the model's display name. Inside, the seed is fixed and errors become `ModelError`."""
    name = "the bundled transformer" if source is None else source
    with torch.random.fork_rng(devices=[]), as_model_error(f"cannot load {name}"):
        torch.default_generator.manual_seed(0)
        yield name


def build(
    source: str | None, dtype: torch.dtype, head: bool
) -> tuple[nn.Module, Inputs | None, list[str]]:
    """A model on the CPU, the inputs that its factory gave, and notes on any missing parts."""
    if source is None:
        return demo.Transformer().to(dtype), None, []
    if is_factory(source):
        model, given = call_factory(source)
        return model.to("cpu", dtype), None if given is None else Inputs.of(given), []
    model, notes = load_pretrained(source, dtype, head)
    return model, None, notes


@contextlib.contextmanager
def as_model_error(problem: str) -> Iterator[None]:
    """Turn any exception from the user's code into a one-line `ModelError`."""
    try:
        yield
    except Exception as error:
        lines = str(error).strip().splitlines()
        is_readable = isinstance(error, ValueError | OSError | ImportError) and lines
        cause = lines[0] if is_readable else ": ".join([type(error).__name__, *lines[:1]])
        raise ModelError(f"{problem}: {cause}") from error
