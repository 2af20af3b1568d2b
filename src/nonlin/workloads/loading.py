"""From a name on the command line to a model with inputs that it accepts."""

import contextlib
import importlib.util
import pkgutil
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from nonlin.workloads import demo
from nonlin.workloads.inputs import Inputs, Sizes, make_inputs

_FACTORY = re.compile(r"[\w.]+:[\w.]+")


class ModelError(ValueError):
    """A model could not be found, loaded or run. The message is one line."""


@dataclass(frozen=True)
class Workload:
    """A model on the CPU, and the inputs to run it on."""

    name: str
    model: nn.Module
    inputs: Inputs
    dtype: torch.dtype = torch.float32


def load(
    source: str | None = None, sizes: Sizes | None = None, dtype: torch.dtype = torch.float32
) -> Workload:
    """Load a hub name, a local folder, `package.module:factory`, or the bundled transformer.

    A transformers model comes without its output head, from safetensors only, and never with code
    from its repository. A factory returns a model or `(model, inputs)`. Random weights and inputs
    are the same each time.
    """
    name = "the bundled transformer" if source is None else source
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        with blaming_the_model(f"cannot load {name}"):
            model, given = _build(source, dtype)
            inputs = make_inputs(model, sizes or Sizes()) if given is None else Inputs.of(given)
            inputs = inputs.map(lambda tensor: tensor.to("cpu", dtype))
    return Workload(name, model, inputs, dtype)


@contextlib.contextmanager
def blaming_the_model(problem: str) -> Iterator[None]:
    """Turn whatever someone else's code raises into a `ModelError` of one line."""
    try:
        yield
    except Exception as error:
        lines = str(error).strip().splitlines()
        own_words = isinstance(error, ValueError | OSError) and lines
        cause = lines[0] if own_words else ": ".join([type(error).__name__, *lines[:1]])
        raise ModelError(f"{problem}: {cause}") from error


def _build(source: str | None, dtype: torch.dtype) -> tuple[nn.Module, object]:
    if source is None:
        return demo.Transformer().to(dtype), None
    if _FACTORY.fullmatch(source) and not Path(source).exists():
        model, inputs = _call_factory(source)
        return model.to("cpu", dtype), inputs
    return _load_pretrained(source, dtype), None


def _call_factory(source: str) -> tuple[nn.Module, object]:
    # As with `python -m`, a module in the current folder can be named.
    folder = str(Path.cwd())
    sys.path.insert(0, folder)
    try:
        made = pkgutil.resolve_name(source)()
    finally:
        sys.path.remove(folder)
    match made:
        case nn.Module():
            return made, None
        case (nn.Module() as model, inputs):
            return model, inputs
    raise ValueError(
        f"a factory returns a torch.nn.Module or (module, inputs), not {type(made).__name__}"
    )


def _load_pretrained(source: str, dtype: torch.dtype) -> nn.Module:
    path = Path(source).expanduser()
    _check_local_path(source, path)
    if importlib.util.find_spec("transformers") is None:
        raise ValueError('it needs transformers. In a clone: pip install ".[transformers]"')
    import transformers

    # The output head is dropped on purpose, so its unused weights are not worth a warning.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        return transformers.AutoModel.from_pretrained(
            str(path) if path.is_dir() else source,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
        )
    finally:
        transformers.logging.set_verbosity(verbosity)


def _check_local_path(source: str, path: Path) -> None:
    if path.is_file():
        raise ValueError("it is a file: give the model's folder, or package.module:factory")
    if path.is_dir() and not (path / "config.json").is_file():
        raise ValueError("the folder has no config.json, which save_pretrained would have written")
    if not path.is_dir() and (path.is_absolute() or source.startswith(".")):
        raise ValueError("there is no such folder")
