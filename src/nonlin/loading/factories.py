"""Calling a function that builds a model: `package.module:function` or `file.py:function`."""

import importlib.util
import operator
import pkgutil
import re
import sys
from pathlib import Path
from types import ModuleType

from torch import nn

_FACTORY = re.compile(r"([\w.]+|.+\.py):[\w.]+")


def is_factory(source: str) -> bool:
    return _FACTORY.fullmatch(source) is not None and not Path(source).exists()


def call_factory(source: str) -> tuple[nn.Module, object]:
    """The model, and the inputs that the factory returned with it or None."""
    place, _, name = source.rpartition(":")
    file = Path(place).expanduser().absolute() if place.endswith(".py") else None
    # As with `python file.py` and `python -m`, the modules beside it can be imported.
    folder = str(file.parent if file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        module = _import_file(file) if file else pkgutil.resolve_name(f"{place}:")
        made = operator.attrgetter(name)(module)()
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


def _import_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise ValueError("there is no such file")
    # Under its bare name, a file such as `random.py` would replace a module that is in use.
    spec = importlib.util.spec_from_file_location(f"_nonlin_factory_{file.stem}", file)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
