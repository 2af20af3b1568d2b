"""ReLU blocks that skip their inactive units, against the same layers run densely by torch."""

import functools
import importlib.util
import itertools
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import torch
from torch import nn

from nonlin.bench.conditions import settle_allocator, using_threads
from nonlin.bench.inputs import normal
from nonlin.bench.suite import HELD, INFERENCE, TRAINING, Case, Options, Suite, Target
from nonlin.bench.targets import at_least, at_most, ratio, where
from nonlin.loading.workload import as_model_error, load
from nonlin.measure.memory import allocated
from nonlin.measure.timing import interleaved
from nonlin.models import accelerate
from nonlin.nn import FeedForward
from nonlin.workloads.inputs import Inputs, Sizes
from nonlin.workloads.runner import Runner, copy_sharing_weights

_BLOCK, _ENCODER = "block", "t5-small encoder"
_T5, _T5_SIZES = "google-t5/t5-small", Sizes(8, 128)
_TOKENS = 1000
_SPARSE, _HALF = 4, 50

# Width, tokens, and the percentage of active units: against density, then against tokens.
POINTS = (
    *[(512, _TOKENS, percent) for percent in (1, 2, _SPARSE, 8, 12, 16, 20, 25, 35, _HALF, 90)],
    *[(1024, _TOKENS, percent) for percent in (_SPARSE, _HALF)],
    *[(512, tokens, _SPARSE) for tokens in (1, 4, 16, 32, 64, 128, 256, 2048, 8192)],
    *[(512, tokens, _HALF) for tokens in (1, 64, 256)],
)

type Runners = dict[str, Runner]


def block_runners(width: int, tokens: int, percent: int) -> Runners:
    """Each unit's input is standard normal, less a bias that leaves `percent` of them above 0."""
    block = FeedForward(width, activation="relu")
    with torch.no_grad():
        block.up.weight.copy_(normal((4 * width, width), torch.float32, 1) / width**0.5)
        block.up.bias.fill_(NormalDist().inv_cdf(percent / 100))
    x = nn.functional.normalize(normal((tokens, width), torch.float32, 0)) * width**0.5
    inputs = Inputs((x.requires_grad_(),))
    eager = nn.Sequential(block.up, nn.ReLU(), block.down)
    return {"nonlin": Runner(block, inputs), "eager": Runner(eager, inputs)}


def _encoder_runners() -> Runners:
    """The text is the prose of Python's language reference, which every Python has."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    with as_model_error(f"cannot load {_T5}"):
        tokenizer = AutoTokenizer.from_pretrained(_T5, trust_remote_code=False)
    lines = (topics["objects"] + topics["execmodel"]).splitlines()
    text = " ".join(line for line in lines if line[:1].isalpha())
    batch, length = _T5_SIZES.batch, _T5_SIZES.tokens
    ids = tokenizer(text, truncation=True, max_length=batch * length)["input_ids"]
    inputs = Inputs(kwargs={"input_ids": torch.tensor(ids).view(batch, length)})
    encoder = load(_T5, _T5_SIZES).model.get_submodule("encoder")
    accelerate(ours := copy_sharing_weights(encoder))
    return {"nonlin": Runner(ours, inputs), "eager": Runner(encoder, inputs)}


def _cases(options: Options) -> list[Case]:
    """None when the run is about particular functions or sizes, or not about float32."""
    if options.is_about_tensors or "float32" not in (options.dtypes or ["float32"]):
        return []
    subjects: list[tuple[tuple[str | int, ...], Callable[[], Runners]]] = [
        ((_BLOCK, *point), functools.partial(block_runners, *point)) for point in POINTS
    ]
    if importlib.util.find_spec("transformers") is not None:
        tokens = _T5_SIZES.batch * _T5_SIZES.tokens
        subjects.append(((_ENCODER, 512, tokens, "English"), _encoder_runners))
    names = "work", "width", "tokens", "% active", "threads", "measure"
    threads = options.threads or [torch.get_num_threads()]
    return [
        Case(
            dict(zip(names, (*subject, count, measure), strict=True)),
            functools.partial(_measure, build, count, measure, options.seconds),
        )
        for measure, count, (subject, build) in itertools.product(
            (INFERENCE, TRAINING, HELD), threads, subjects
        )
        if measure != HELD or subject[2:] == (_TOKENS, _SPARSE)
    ]


def _measure(
    build: Callable[[], Runners], threads: int, measure: str, seconds: float
) -> dict[str, float]:
    settle_allocator()
    with using_threads(threads):
        runners = build()
        if measure == HELD:
            return {name: _hidden_memory(runner) for name, runner in runners.items()}
        step = Runner.training_step if measure == TRAINING else Runner.infer
        calls = {name: functools.partial(step, runner) for name, runner in runners.items()}
        return interleaved(calls, seconds, min_rounds=7)


def _hidden_memory(runner: Runner) -> int:
    """What is held for backward besides the input and the output."""
    runner.training_step()  # The first step compiles and fills caches.
    (x,) = runner.inputs.args
    return allocated(lambda: [runner.model(x)], then=runner.backward).held - x.nbytes


def _targets() -> list[Target]:
    speed = ratio("eager", "nonlin")
    sparse = {"tokens": _TOKENS, "% active": _SPARSE}
    goals: list[tuple[str, dict[str, Any], float, float]] = [
        (f"{_SPARSE}% active", sparse, 1.6, 2.2),
        (f"{_HALF}% active", {"tokens": _TOKENS, "% active": _HALF}, 0.95, 0.95),
        (_ENCODER, {"work": _ENCODER}, 1.3, 1.6),
        ("worst point", {}, 0.95, 0.95),
    ]
    held = where(ratio("nonlin", "eager"), measure=HELD)
    return [
        *[
            at_least(
                bound, f"{name}: {measure}, over eager", where(speed, measure=measure, **cells)
            )
            for name, cells, *bounds in goals
            for measure, bound in zip((INFERENCE, TRAINING), bounds, strict=True)
        ],
        at_most(0.2, f"{_SPARSE}% active: hidden memory held, of eager's", held),
    ]


SPARSE = Suite(
    "sparse",
    "ReLU feed-forward blocks in float32, against the share of active units and against tokens",
    _cases,
    _targets(),
)
