"""A module's settings when it was examined, to notice later that they have changed."""

import dis
import functools
import inspect
import math
from collections.abc import Iterator
from dataclasses import dataclass
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

import torch
from torch import nn

from nonlin.models.patch import original_class
from nonlin.ops.guard import is_watched

# What every module has: its mode, and its tables of parameters, children and hooks.
BOOKKEEPING = frozenset(vars(nn.Module()))

_MISSING = object()


@dataclass(frozen=True)
class Settings:
    """A module's class and simple attributes, and the same for each of its children."""

    module_class: type[nn.Module]
    attributes: tuple[tuple[str, object], ...]
    children: tuple[tuple[str, "Settings"], ...]

    @classmethod
    def of(cls, module: nn.Module) -> "Settings":
        attributes = tuple(
            (name, value)
            for name, value in vars(module).items()
            if name not in BOOKKEEPING and _is_simple(value)
        )
        children = tuple(
            (name, cls.of(child)) for name, child in module._modules.items() if child is not None
        )
        return cls(original_class(module), attributes, children)

    def hold_for(self, module: nn.Module) -> bool:
        """Whether nothing has changed, and no hook expects to see a child being called."""
        present = vars(module)
        for name, value in self.attributes:
            now = present.get(name, _MISSING)
            if now is not value and (type(now) is not type(value) or now != value):
                return False
        for name, settings in self.children:
            child = module._modules.get(name)
            if child is None or original_class(child) is not settings.module_class:
                return False
            if is_watched(child) or not settings.hold_for(child):
                return False
        return True

    def cover(self, module: nn.Module) -> bool:
        """Whether they include each plain attribute that the forward mentions."""
        uncovered = vars(module).keys() - BOOKKEEPING - dict(self.attributes).keys()
        return uncovered.isdisjoint(words_in_forward(original_class(module)))

    def decide_the_formula(self) -> bool:
        """Whether the forward is straight-line code that reads only torch and these attributes.

        Any other might read a global, a class attribute or a configuration that changes later.
        """
        forward = self.module_class.forward
        if not isinstance(forward, FunctionType) or forward.__closure__ or forward.__defaults__:
            return False
        attributes = dict(self.attributes)
        own_name = forward.__code__.co_varnames[0]
        after_self = False
        for step in dis.get_instructions(forward):
            if step.opcode in dis.hasjrel or step.opname in ("MAKE_FUNCTION", "IMPORT_NAME"):
                return False
            if step.opname == "LOAD_GLOBAL" and not _is_torch_namespace(forward, step.argval):
                return False
            if after_self and not (step.opcode in dis.hasname and step.argval in attributes):
                return False
            # From Python 3.13 one instruction may load two variables.
            names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
            after_self = "LOAD_FAST" in step.opname and own_name in names
        return not forward.__kwdefaults__


@functools.lru_cache(maxsize=1024)
def words_in_forward(cls: type) -> tuple[str, ...]:
    """The names and keywords in a class's forward, and in the methods that it mentions."""
    words, pending = {"forward": None}, ["forward"]
    while pending:
        method = inspect.getattr_static(cls, pending.pop(), None)
        if isinstance(method, FunctionType) and hasattr(inspect.unwrap(method), "__code__"):
            new = [word for word in _in_code(inspect.unwrap(method).__code__) if word not in words]
            words |= dict.fromkeys(new)
            pending += new
    return tuple(words)


def _in_code(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, tuple):
            yield from (word for word in constant if isinstance(word, str))


def _is_torch_function(value: object) -> bool:
    if not isinstance(value, FunctionType | BuiltinFunctionType):
        return False
    return _is_in_torch(value.__module__ or "")


def _is_simple(value: object) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(_is_simple, value))  # type: ignore[call-overload]
    return value is None or type(value) in (bool, int, float, str) or _is_torch_function(value)


def _is_torch_namespace(function: FunctionType, name: str) -> bool:
    value = function.__globals__.get(name)
    return value is math or (isinstance(value, ModuleType) and _is_in_torch(value.__name__))


def _is_in_torch(dotted_name: str) -> bool:
    return dotted_name.partition(".")[0] == "torch"
