"""Observers that intercept each call of a formula, since torch's modes cannot see a kernel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from nonlin.formula import Formula

# Takes the formula, its values, `inplace`, and a function that computes the result.
type Observer = Callable[[Formula, Sequence[Any], bool, Callable[[], Tensor]], Tensor]

# The observers of all threads. While there are none, a call costs only one test of this list.
OBSERVERS: list[Observer] = []
_current: ContextVar[tuple[Observer, ...]] = ContextVar("nonlin observers", default=())


def is_observed() -> bool:
    """Whether this thread has an observer, in which case no activation may be fused away."""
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


def call_observer(
    formula: Formula, values: Sequence[Any], inplace: bool, run: Callable[[], Tensor]
) -> Tensor:
    """Pass a call to the innermost observer. Calls that it makes go to the outer observers."""
    latest = _current.get()[-1]
    with unobserved_by(latest):
        return latest(formula, values, inplace, run)
