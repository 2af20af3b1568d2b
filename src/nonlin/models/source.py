"""What a module's bytecode appears to call. It affects reports and thresholds, never results."""

import dis
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch import nn

_DROPOUTS = frozenset({"dropout", "dropout_p"})
_MAX_FUNCTIONS = 64


@functools.lru_cache(maxsize=1024)
def names_in_forward(cls: type, with_helpers: bool = False) -> frozenset[str]:
    """The names and keywords in a class's forward, and in the methods that it mentions.

    An attribute of the module is given as "self.name". With `with_helpers`, the global functions
    that this code mentions are searched too.
    """
    mentioned: set[str] = set()
    functions = [inspect.getattr_static(cls, "forward", None)]
    for each in functions:
        function = inspect.unwrap(each) if isinstance(each, FunctionType) else None
        if isinstance(function, FunctionType) and len(functions) < _MAX_FUNCTIONS:
            mentioned.update(names := list(_in_code(function.__code__)))
            found = [
                inspect.getattr_static(cls, name.removeprefix("self."), None) for name in names
            ]
            found += [function.__globals__.get(name) for name in names if with_helpers]
            functions += [f for f in found if isinstance(f, FunctionType) and f not in functions]
    return frozenset(mentioned)


def _in_code(code: CodeType) -> Iterator[str]:
    for previous, step in itertools.pairwise(dis.get_instructions(code)):
        if step.opcode in dis.hasname:
            # From Python 3.13 one instruction may load two variables.
            is_own = previous.argrepr.rpartition(" ")[2] == "self"
            yield f"self.{step.argval}" if is_own else step.argval
    for constant in code.co_consts:
        if isinstance(constant, tuple):
            yield from (word for word in constant if isinstance(word, str))
        elif isinstance(constant, CodeType):
            yield from _in_code(constant)


def may_drop(module: nn.Module) -> bool:
    """Whether the module's own code may apply dropout. True when in doubt."""
    if isinstance(module, nn.Dropout):
        return 0 < module.p < 1
    if isinstance(module, nn.MultiheadAttention | nn.RNNBase):  # No mode sees their dropout.
        return False
    cls: type = type(module)
    mentioned = names_in_forward(cls, with_helpers=True)
    holds_one = "self.dropout" in mentioned and callable(vars(module).get("dropout"))
    if mentioned.isdisjoint(_DROPOUTS) and not holds_one:
        return False
    rates = [v for name, v in vars(module).items() if "drop" in name and isinstance(v, int | float)]
    return not rates or any(rates)
