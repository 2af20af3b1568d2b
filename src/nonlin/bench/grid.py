"""Cases that time workloads over every pass, size, dtype and thread count."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from nonlin.bench import inputs
from nonlin.bench.conditions import settle_allocator, using_threads
from nonlin.bench.suite import Case, Labels, Options
from nonlin.bench.workloads import Workload
from nonlin.measure.timing import interleaved

type Calls = dict[str, Callable[[], object]]

FORWARD, RECORDED, BOTH_PASSES = "fwd", "fwd with grad", "fwd+bwd"


@dataclass(frozen=True)
class Point:
    """One combination of a grid's choices."""

    workload: Workload
    dtype: torch.dtype
    threads: int
    pass_: str
    size: int

    @property
    def backward(self) -> bool:
        return self.pass_ == BOTH_PASSES

    @property
    def labels(self) -> Labels:
        return {
            "function": self.workload.name,
            **self.workload.variant,
            "dtype": str(self.dtype).removeprefix("torch."),
            "threads": self.threads,
            "pass": self.pass_,
            "size": self.size,
        }

    @property
    def exists(self) -> bool:
        if self.workload.inputs is inputs.array and self.dtype == torch.bfloat16:
            return False  # NumPy has no such type.
        return self.workload.has_gradient or self.pass_ == FORWARD

    def arguments(self) -> list[Any]:
        arguments = self.workload.inputs(self.size, self.dtype)
        return (
            [each.requires_grad_() for each in arguments] if self.pass_ == RECORDED else arguments
        )


type Contenders = Callable[[Point, Options], Calls]


@dataclass(frozen=True)
class Grid:
    """A suite's cases. `contenders` gives the calls that compete at each point."""

    workloads: Sequence[Workload]
    contenders: Contenders
    sizes: Sequence[int] = (inputs.SMALL, inputs.MEDIUM, inputs.LARGE)
    dtypes: Sequence[str] = ("float32",)
    passes: Sequence[str] = (FORWARD, BOTH_PASSES)
    # Empty means torch's thread count.
    threads: Sequence[int] = ()
    # The pause before each turn, for contenders with thread pools of their own.
    rest: float = 0.0

    def __call__(self, options: Options) -> list[Case]:
        # The size varies fastest, so that one compiled graph serves consecutive cases.
        choices = itertools.product(
            [each for each in self.workloads if each.name in (options.functions or [each.name])],
            [getattr(torch, name) for name in options.dtypes or self.dtypes],
            options.threads or self.threads or [torch.get_num_threads()],
            self.passes,
            options.sizes or self.sizes,
        )
        return [
            Case(point.labels, functools.partial(self._measure, point, options))
            for point in itertools.starmap(Point, choices)
            if point.exists
        ]

    def _measure(self, point: Point, options: Options) -> dict[str, float]:
        settle_allocator()
        with using_threads(point.threads):
            return interleaved(self.contenders(point, options), options.seconds, rest=self.rest)
