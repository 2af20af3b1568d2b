"""A digest of a user's function and everything it reads, so that a store can detect changes."""

import copyreg
import dis
import functools
import hashlib
import importlib
import importlib.util
import inspect
import itertools
import os
import re
import sys
import types
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from nonlin.activations.activation import Activation

_SIMPLE = (bool, int, float, str)
# Files that a function is likelier to read than to write.
_INPUT_SUFFIXES = (
    *(".json", ".yaml", ".yml", ".toml", ".ini", ".cfg"),
    *(".csv", ".tsv", ".parquet", ".npy", ".npz"),
)
_OUTER_STORES = ("STORE_GLOBAL", "STORE_DEREF")
_OUTER_LOAD = re.compile(r"LOAD_\w*(GLOBALS?|NAME|DEREF)")
# What a `lazy import` binds until its first use, from Python 3.15.
_LAZY_IMPORT = getattr(types, "LazyImportType", None)
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
# What Python itself keeps in a class, and may fill in later.
_BOOKKEEPING = {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl"}
_BOOKKEEPING |= {"__dataclass_fields__", "__dataclass_params__", "__doc__"}
_BOOKKEEPING |= {"__annotations__", "__annotate_func__", "__annotations_cache__"}


def fingerprint(value: Any) -> str:
    """A digest that is stable across processes. Installed libraries count only by name."""
    walk = _Walk()
    try:
        return walk.digest(value)
    except Exception as error:  # Copying an object can raise any exception.
        raise ValueError(
            f"Cannot tell whether {' > '.join(walk.path[:6]) or 'the function'} has changed since "
            f'runs were stored ({error}). Pass version="1", and change it with the function or '
            "anything that it reads."
        ) from None


class _Walk:
    def __init__(self) -> None:
        # The names that lead to the current value, for error messages.
        self.path: list[str] = []
        # Each value is kept alive, so that its id is not reused.
        self._seen: dict[int, tuple[Any, str]] = {}

    def digest(self, value: Any) -> str:
        if value is None or type(value) in (bool, int, float, complex):
            return repr(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = value, "a cycle"
            self._seen[id(value)] = value, _hash(repr(self._parts(value)).encode())
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind is str or isinstance(value, PurePath):
            return [str(value), *_named_by(str(value))]
        if kind in (bytes, bytearray):
            return _hash(value)
        if kind in (list, tuple):
            return [kind.__name__, *map(self.digest, value)]
        if isinstance(value, set | frozenset):
            return sorted(map(self.digest, value))
        if kind in (dict, MappingProxyType):
            return [(self.digest(key), self._under(key, each)) for key, each in value.items()]
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            flat = value.detach().cpu().contiguous().view(-1).view(torch.uint8)
            return [str(value.dtype), value.shape, value.requires_grad, _hash(flat.numpy())]
        if kind in (np.ndarray, np.memmap) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, _hash(value.tobytes())]
        if isinstance(value, Activation):
            return [value.name, value.text]
        if isinstance(value, functools.partial | FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            return [self.digest(value.__func__), self.digest(value.__self__)]
        if isinstance(value, CodeType):
            return [value.co_code, value.co_names, self.digest(value.co_consts)]
        if isinstance(value, ModuleType | type):
            return self._namespace(value)
        if isinstance(value, property | functools.cached_property):
            return self.digest(value.fget if isinstance(value, property) else value.func)
        if inspect.ismemberdescriptor(value):
            return value.__name__
        if inspect.getattr_static(value, "__wrapped__", None) is not None:
            return [kind.__name__, self.digest(value.__wrapped__)]
        # For anything else, use the state that `copy` would.
        reduce = copyreg.dispatch_table.get(kind)
        state = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(state, str):
            return state
        return [self.digest([*each] if isinstance(each, Iterator) else each) for each in state]

    def _under(self, name: object, value: Any) -> str:
        self.path.append(f"{name!s:.40}")
        digest = self.digest(value)
        self.path.pop()
        return digest

    def _namespace(self, value: Any) -> Any:
        if _is_library(value):
            return [getattr(value, "__module__", None), value.__name__]
        is_class = isinstance(value, type)
        members = {
            name: _resolved(each)
            for name, each in list(vars(value).items())
            if name not in _BOOKKEEPING and (is_class or not name.startswith("__"))
        }
        return [self.digest(members), self.digest(value.__bases__ if is_class else None)]

    def _function(self, function: Any) -> list[Any]:
        """Stores hold the digest of this list, so its first two items must keep their form."""
        read: list[tuple[Any, Any]] = []
        while isinstance(function, functools.partial):
            read += [*enumerate(function.args), *function.keywords.items()]
            function = function.func
        source, texts = "", []
        if not isinstance(function, FunctionType):
            read.append(("function", function))
        elif _is_installed(function.__code__.co_filename):
            source = f"{function.__module__}.{function.__qualname__}"
            # A decorator holds the user's function here.
            read += _closure(function).items()
        else:
            read += _variables(function).items()
            read += [*enumerate(function.__defaults__ or ()), *vars(function).items()]
            read += (function.__kwdefaults__ or {}).items()
            # The file may have been edited since it was imported, so prefer the bytecode.
            source = (not self.path and _source(function)) or self.digest(function.__code__)
            texts = [each.argval for each in _instructions(function.__code__) if _is_text(each)]
        simple = sorted(repr(pair) for pair in read if isinstance(pair[1], _SIMPLE))
        texts += [value for _, value in read if isinstance(value, str)]
        others = sorted(
            f"{name} {self._under(name, value)}"
            for name, value in read
            if not isinstance(value, _SIMPLE) and not _is_import(name, value)
        )
        return [source, simple, *others, *(each for text in texts for each in _named_by(text))]


def _variables(function: FunctionType) -> dict[str, Any]:
    """The globals and closure variables that it reads, except counters and appended-to logs."""
    instructions = list(_instructions(function.__code__))
    closure, found = _closure(function), {}
    for each, following in itertools.pairwise(instructions):
        scope = closure if each.opname.endswith("DEREF") else function.__globals__
        if (
            _OUTER_LOAD.fullmatch(each.opname)
            and each.argval in scope
            and following.argval != "append"
        ):
            found[each.argval] = _resolved(scope[each.argval])
        elif each.opname == "IMPORT_NAME":
            found |= _imported(each.argval)
    assigned = {each.argval for each in instructions if each.opname in _OUTER_STORES}
    return {k: value for k, value in found.items() if k not in assigned or type(value) is not int}


def _resolved(value: Any) -> Any:
    return value.resolve() if type(value) is _LAZY_IMPORT else value


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # Not assigned yet.
            continue
    return found


def _imported(name: str) -> dict[str, ModuleType]:
    """The module, if it is the user's own and not an installed library."""
    spec = importlib.util.find_spec(name.partition(".")[0]) if name else None
    if spec is None:
        raise ImportError(f"it imports {name or '.'}, which cannot be found from here")
    place = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return {} if _is_installed(place) else {name: importlib.import_module(name)}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """The instructions, including those of nested functions and comprehensions."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _is_text(instruction: dis.Instruction) -> bool:
    return instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str)


def _source(function: FunctionType) -> str | None:
    try:
        source = inspect.getsource(function.__code__)
    except OSError:
        return None
    # Lambdas on one line have the same source.
    return None if function.__name__ == "<lambda>" and source.count("lambda") > 1 else source


def _named_by(text: str) -> Iterable[str]:
    """The value of the environment variable, or digest of the input file, that `text` names."""
    if text.isidentifier() and text in os.environ:
        yield os.environ[text]
    if text.lower().endswith(_INPUT_SUFFIXES) and os.path.isfile(text):
        with open(text, "rb") as file:
            yield hashlib.file_digest(file, "sha256").hexdigest()


def _is_import(name: object, value: Any) -> bool:
    """Whether it is a library's module, or its class or function under the original name.

    The function's source already covers these.
    """
    return _is_library(value) and (isinstance(value, ModuleType) or value.__name__ == name)


def _is_library(value: Any) -> bool:
    if isinstance(value, FunctionType):
        return _is_installed(value.__code__.co_filename) and not value.__closure__
    if isinstance(value, type):
        return value.__module__ in sys.modules and _is_library(sys.modules[value.__module__])
    if not isinstance(value, ModuleType) or value.__name__ == "__main__":
        return False
    top = sys.modules.get(value.__name__.partition(".")[0], value)
    place = getattr(top, "__file__", None) or next(iter(getattr(top, "__path__", ())), None)
    return _is_installed(place) if place else top.__name__ in sys.builtin_module_names


@functools.cache
def _is_installed(file: str) -> bool:
    path = Path(file)
    return (
        file in ("built-in", "frozen")
        or file.startswith("<frozen ")
        or not _LIBRARY_FOLDERS.isdisjoint(path.parts)
        or any(map(path.is_relative_to, (Path(inspect.__file__).parent, Path(__file__).parents[1])))
    )


def _hash(data: Any) -> str:
    return hashlib.sha256(data).hexdigest()
