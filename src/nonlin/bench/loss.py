"""An output head with its loss, both passes, beside the other ways to compute that."""

import functools
import importlib
import importlib.util
import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import nonlin
from nonlin.bench.compiled import compiled
from nonlin.bench.conditions import settle_allocator
from nonlin.bench.suite import PEAK, TRAINING, Case, Options, Suite
from nonlin.bench.targets import at_least, at_most, ratio, value, where
from nonlin.measure.memory import allocated
from nonlin.measure.timing import interleaved

type Loss = Callable[[Tensor, Tensor, Tensor], Tensor]

_ALL, _FEW = "100%", "15%"


@dataclass(frozen=True)
class Head:
    """The default is SmolLM2's."""

    tokens: int = 2048
    width: int = 576
    classes: int = 49_152
    dtype: torch.dtype = torch.float32
    device: str = "cpu"

    def steps(self, labelled: float, compile: bool) -> dict[str, Callable[[], object]]:
        """For each contender, a call that gives the gradients of the input and the weight."""
        x, weight = (
            torch.randn(rows, self.width, dtype=self.dtype, device=self.device)
            for rows in (self.tokens, self.classes)
        )
        leaves = [x.requires_grad_(), weight.mul_(self.width**-0.5).requires_grad_()]
        labels = torch.randint(self.classes, (self.tokens,), device=self.device)
        labels[torch.randperm(self.tokens)[round(labelled * self.tokens) :]] = -100

        def step(loss: Loss) -> object:
            return torch.autograd.grad(loss(x, weight, labels), leaves)

        losses = self._contenders()
        if compile:
            losses["compile"] = compiled(losses["eager"], step, dynamic=False)
        return {name: functools.partial(step, loss) for name, loss in losses.items()}

    def beyond_gradients(self, step: Callable[[], object]) -> int:
        step()  # The first call compiles and fills caches.
        gradients = (self.tokens + self.classes) * self.width * self.dtype.itemsize
        return allocated(step, device=self.device).peak - gradients

    def _contenders(self) -> dict[str, Loss]:
        losses: dict[str, Loss] = {
            "nonlin": nonlin.linear_cross_entropy,
            "eager": lambda x, weight, labels: F.cross_entropy(F.linear(x, weight).float(), labels),
        }
        if hasattr(F, "linear_cross_entropy"):
            options = torch.nn.LinearCrossEntropyOptions()
            losses["chunked"] = functools.partial(F.linear_cross_entropy, options=options)
        if self.device != "cpu" and importlib.util.find_spec("liger_kernel"):
            liger = importlib.import_module("liger_kernel.transformers.functional")
            losses["liger"] = liger.liger_fused_linear_cross_entropy
        return losses


def loss_cases(options: Options, head: Head | None = None) -> list[Case]:
    if options.is_about_tensors:
        return []
    return [
        Case(
            {"labelled": labelled, "measure": measure},
            functools.partial(_measure, head or Head(), labelled, measure, options),
        )
        for labelled, measure in itertools.product((_ALL, _FEW), (TRAINING, PEAK))
    ]


def _measure(head: Head, labelled: str, measure: str, options: Options) -> dict[str, float]:
    settle_allocator()
    steps = head.steps(float(labelled.removesuffix("%")) / 100, options.compile)
    if measure == PEAK:
        return {name: head.beyond_gradients(step) for name, step in steps.items()}
    return interleaved(steps, options.seconds)


LOSS = Suite(
    "loss",
    f"head and loss, both passes: {Head.tokens:,} tokens, width {Head.width}, {Head.classes:,} "
    "classes, float32; memory is what is needed beyond the gradients",
    loss_cases,
    [
        at_most(
            64 * 2**20,
            "memory beyond the gradients",
            where(value("nonlin"), measure=PEAK),
            "B",
        ),
        *[
            at_least(
                bound,
                f"speed-up over {peer}, {labelled} labelled",
                where(ratio(peer, "nonlin"), labelled=labelled, measure=TRAINING),
            )
            for bound, peer, labelled in [
                (1, "eager", _ALL),
                (1, "compile", _ALL),
                (1, "chunked", _ALL),
                (4, "eager", _FEW),
            ]
        ],
    ],
    baseline="eager",
)
