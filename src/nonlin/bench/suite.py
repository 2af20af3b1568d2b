"""What a benchmark is made of: suites, their cases, the measured cells, and targets."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass

type Labels = dict[str, str | int]

DTYPES = ("float32", "bfloat16", "float16", "float64")

# Values of the label "measure". A cell whose measure ends in "memory" is in bytes, not seconds.
HELD, PEAK, TRAINING, INFERENCE = "held memory", "peak memory", "training step", "inference"

# The contenders against which a cell can be a loss. The others are lower bounds, or nonlin itself.
PEERS = ("eager", "compile", "onnxruntime", "openvino", "jax")

# In float32 this is 1 GiB a tensor, and an eager formula holds about ten of them.
_LARGEST_SIZE = 2**28


@dataclass(frozen=True)
class Options:
    """How to run the suites. An empty sequence means each suite's default."""

    functions: Sequence[str] = ()
    sizes: Sequence[int] = ()
    dtypes: Sequence[str] = ()
    threads: Sequence[int] = ()
    compile: bool = True
    # Whether torch.compile builds a graph for each shape even in suites with many.
    static: bool = False
    seconds: float = 0.3

    def __post_init__(self) -> None:
        _check_counts("size", self.sizes, most=_LARGEST_SIZE)
        _check_counts("thread count", self.threads, most=os.cpu_count() or 1)
        for dtype in self.dtypes:
            if dtype not in DTYPES:
                raise ValueError(f"unknown dtype {dtype!r}; choose from {', '.join(DTYPES)}")
        if not 0 <= self.seconds < math.inf:
            raise ValueError(f"seconds must be finite and not negative, got {self.seconds}")

    @property
    def is_about_tensors(self) -> bool:
        """Whether it names functions or sizes, which the suites of whole jobs do not have."""
        return bool(self.functions or self.sizes)


def _check_counts(name: str, counts: Sequence[int], most: int) -> None:
    for count in counts:
        if not 1 <= count <= most:
            raise ValueError(f"a {name} must be from 1 to {most}, got {count}")


@dataclass(frozen=True)
class Case:
    """One row to be measured. `measure` returns each contender's seconds, or bytes."""

    labels: Labels
    measure: Callable[[], dict[str, float]]


type Cases = Callable[[Options], list[Case]]


def combined(*parts: Cases) -> Cases:
    """The cases of all the parts. One that the options make several parts give is run once."""

    def cases(options: Options) -> list[Case]:
        unique = {(*case.labels.items(),): case for part in parts for case in part(options)}
        return list(unique.values())

    return cases


@dataclass(frozen=True)
class Cell:
    """A measured case."""

    labels: Labels
    values: dict[str, float]

    @property
    def unit(self) -> str:
        return "B" if str(self.labels.get("measure")).endswith("memory") else "s"

    @property
    def lead(self) -> float | None:
        """The best peer's value over nonlin's: below 1 is a loss. None if there is no such pair."""
        peers = [self.values[name] for name in PEERS if name in self.values]
        return min(peers) / self.values["nonlin"] if peers and "nonlin" in self.values else None

    @property
    def is_loss(self) -> bool:
        return self.lead is not None and self.lead < 1

    def ratios(self, baseline: str) -> dict[str, float]:
        """Every other contender's value, as a multiple of the baseline's."""
        return {
            name: value / self.values[baseline]
            for name, value in self.values.items()
            if name != baseline
        }


@dataclass(frozen=True)
class Target:
    """A figure drawn from a suite's cells, and the bound that it should keep.

    The figure is NaN if it covers no cell. The unit is "x" for a ratio, "s" or "B".
    """

    description: str
    figure: Callable[[Sequence[Cell]], float]
    bound: float
    higher_is_better: bool
    unit: str = "x"

    def is_met(self, figure: float) -> bool:
        return figure >= self.bound if self.higher_is_better else figure <= self.bound


@dataclass(frozen=True)
class Suite:
    """Cases that answer one question. Ratios are taken to the `baseline` contender, if any."""

    name: str
    description: str
    cases: Cases
    targets: Sequence[Target] = ()
    baseline: str | None = "nonlin"
