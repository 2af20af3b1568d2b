"""What `diagnose` and `monitor` add to a model's own forward and backward pass."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from nonlin.bench.conditions import settle_allocator, using_threads
from nonlin.bench.suite import Case, Options, Suite
from nonlin.bench.targets import at_most, ratio, where
from nonlin.measure.timing import interleaved
from nonlin.workloads import demo
from nonlin.workloads.inputs import Inputs
from nonlin.workloads.runner import Runner, copy_sharing_weights

_BATCHES = 8


def _mlp(width: int = 512) -> tuple[nn.Module, Tensor]:
    from nonlin.health import init_

    layers = [part for _ in range(6) for part in (nn.Linear(width, width), nn.ReLU())]
    return init_(nn.Sequential(*layers, nn.Linear(width, 10))), torch.randn(256, width)


def _convolutional() -> tuple[nn.Module, Tensor]:
    layers = [
        part
        for channels in (3, 64, 64, 64)
        for part in (nn.Conv2d(channels, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(True))
    ]
    return nn.Sequential(*layers), torch.randn(8, 3, 32, 32)


def _transformer() -> tuple[nn.Module, Tensor]:
    return demo.Transformer(), torch.randint(demo.VOCABULARY, (2, 128))


# Its step is shorter than the Python overhead of the hooks, so it is shown but has no target.
_TINY = "tiny MLP"
MODELS: dict[str, Callable[[], tuple[nn.Module, Tensor]]] = {
    "MLP": _mlp,
    "convolutional": _convolutional,
    "transformer": _transformer,
    _TINY: functools.partial(_mlp, 64),
}


def _diagnose(model: nn.Module, x: Tensor, seconds: float) -> dict[str, float]:
    from nonlin.health import diagnose

    runner = Runner(model, Inputs((x,)))
    calls: dict[str, Callable[[], object]] = {
        "nonlin": lambda: diagnose(model, [x] * _BATCHES),
        "eager": lambda: [len(runner.training_step()) for _ in range(_BATCHES)],
    }
    return interleaved(calls, seconds)


def _monitor(model: nn.Module, x: Tensor, seconds: float) -> dict[str, float]:
    """The mean step at the default interval, from its parts: a direct timing is too noisy."""
    from nonlin.health.monitoring import EVERY, monitor

    runners = {
        name: Runner(copy_sharing_weights(model), Inputs((x,))) for name in ("plain", "checked")
    }
    empty = {name: nn.Identity() for name in ("unhooked", "hooked")}
    calls: dict[str, Callable[[], object]] = {
        **{name: runner.training_step for name, runner in runners.items()},
        **{name: functools.partial(module, x) for name, module in empty.items()},
    }
    with monitor(runners["checked"].model, 1), monitor(empty["hooked"], 2**62):
        times = interleaved(calls, seconds, min_rounds=15)
    extra = (times["checked"] - times["plain"]) / EVERY + times["hooked"] - times["unhooked"]
    return {"nonlin": times["plain"] + extra, "eager": times["plain"]}


_JOBS = {"diagnose": _diagnose, "monitor": _monitor}


def _measure(job: str, model: str, threads: int, seconds: float) -> dict[str, float]:
    settle_allocator()
    with using_threads(threads):
        return _JOBS[job](*MODELS[model](), seconds)


def _cases(options: Options) -> list[Case]:
    return [
        Case(
            {"job": job, "model": model, "threads": threads},
            functools.partial(_measure, job, model, threads, options.seconds),
        )
        for job in ([] if options.is_about_tensors else _JOBS)
        for model in MODELS
        for threads in options.threads or [torch.get_num_threads()]
    ]


HEALTH = Suite(
    "health",
    f"diagnose on {_BATCHES} batches, and a monitored step, against plain forward and backward",
    _cases,
    [
        at_most(
            bound,
            f"{job} over plain passes, but for the {_TINY}",
            where(ratio("nonlin", "eager"), job=job, model=_TINY.__ne__),
        )
        for job, bound in (("diagnose", 1.5), ("monitor", 1.03))
    ],
    baseline="eager",
)
