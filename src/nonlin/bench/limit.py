"""The least time that a job's matrix products can take: the processor's multiply-add limit."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from nonlin.bench.suite import Cell
from nonlin.kernels.cpu import calling, host
from nonlin.measure.timing import interleaved

LIMIT = "limit"
# Two FMA units with a latency of up to six cycles need this many independent sums.
_SUMS = 12
# A few hundredths of a second: long enough for the clock rate to settle.
_MOST_ROUNDS = 2**24


class _Counter(TorchDispatchMode):
    """torch's `FlopCounterMode` also follows modules, by hooks that `autograd.grad` refuses."""

    flops = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if count := flop_registry.get(func.overloadpacket):
            self.flops += count(*args, **kwargs or {}, out_val=result)
        return result


def multiply_adds(eager: Callable[[], object]) -> int:
    """Those of the matrix products that torch runs in this call, attention's among them."""
    with sdpa_kernel(SDPBackend.MATH), _Counter() as counter:
        eager()
    return counter.flops // 2


def beside_limit(
    calls: Mapping[str, Callable[[], object]], work: int, seconds: float, **options: Any
) -> dict[str, float]:
    """`interleaved`, with the time that all threads need for so many float32 multiply-adds."""
    if (target := host()) is None:
        return interleaved(calls, seconds, **options)
    threads = torch.get_num_threads()
    needed = work / (threads * _SUMS * target.lanes)
    rounds, numbers = min(max(round(needed), 1), _MOST_ROUNDS), torch.zeros(256)

    def spin() -> None:
        calling.call("bench.limit:_spin", threads, rounds, numbers)

    times = interleaved({**calls, LIMIT: spin}, seconds, **options)
    return times | {LIMIT: times[LIMIT] * needed / rounds}


def share_of_limit(cell: Cell) -> float | None:
    return cell.ratios("nonlin").get(LIMIT)


def _spin(work: Any, lanes: int) -> None:
    """Nothing but multiply-adds on registers. The sums are stored, or they would be left out."""
    from nonlin.kernels.cpu.builder import F32, POINTER

    b, rounds, numbers = work.builder, work.next_word(), work.next_word(POINTER)
    factor, *sums = (b.read(numbers, index * lanes, F32, lanes) for index in range(_SUMS + 1))
    with b.loop(0, b.mul(rounds, b.sub(work.stop, work.first)), 1, sums) as loop:
        loop.carried = [b.intrinsic("fma", factor, factor, each) for each in loop.carried]
    for index, each in enumerate(loop.carried):
        b.write(each, numbers, index * lanes)
