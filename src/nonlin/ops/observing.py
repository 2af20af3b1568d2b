"""Showing each use of a formula to an observer, since torch's own modes cannot see a kernel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.autograd import Variable
from torch.compiler import is_compiling

from nonlin.formula import Formula

# Gets the formula, its values, whether the first is overwritten, and a call that gives the result.
type Observer = Callable[[Formula, Sequence[Any], bool, Callable[[], Tensor]], Tensor]

# Those of every thread. While it is empty, a call pays for one test of it and no more.
OBSERVERS: list[Observer] = []
_current: ContextVar[tuple[Observer, ...]] = ContextVar("nonlin observers", default=())


def is_observed() -> bool:
    """Whether someone is watching this thread's activations, so that none may be bypassed."""
    return bool(OBSERVERS) and not is_compiling() and bool(_current.get())


@contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    token = _current.set((*_current.get(), observer))
    OBSERVERS.append(observer)
    try:
        yield
    finally:
        OBSERVERS.remove(observer)
        _current.reset(token)


@contextmanager
def unobserved_by(observer: Observer) -> Iterator[None]:
    token = _current.set(tuple([each for each in _current.get() if each != observer]))
    try:
        yield
    finally:
        _current.reset(token)


def show(
    formula: Formula, values: Sequence[Any], inplace: bool, run: Callable[[], Tensor]
) -> Tensor:
    """Hand a call to the latest observer. What that one runs, only the earlier ones see."""
    latest = _current.get()[-1]
    with unobserved_by(latest):
        return latest(formula, values, inplace, run)


def after_backward(callback: Callable[[], None]) -> None:
    """From a hook: call this when the running backward pass has ended, as DDP does."""
    Variable._execution_engine.queue_callback(callback)
