"""The user's own `train(activation, seed, lr)`."""

import dis
import functools
import hashlib
import inspect
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import torch

from nonlin.studies.contestant import Contestant
from nonlin.studies.task import Result, Run, Task

_SIMPLE = (bool, int, float, str)


class FunctionTask(Task):
    metric = "score"
    has_steps = False

    def __init__(
        self,
        function: Callable[..., Any],
        higher_is_better: bool = True,
        version: str | None = None,
    ) -> None:
        """A `version` stands for the function in a store, in place of its source."""
        self.function, self.higher_is_better = function, higher_is_better
        self.description = f"The function {getattr(function, '__name__', type(function).__name__)}."
        self.settings = {
            "task": "function",
            "function": _digest(function) if version is None else str(version),
        }

    def check(self, contestant: Contestant) -> None:
        """Initialisation is the function's own affair."""

    def train(self, runs: Sequence[Run]) -> list[Result]:
        (run,) = runs
        start = perf_counter()
        # A function that forgets to use its seed is still repeatable, and paired.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(run.seed)
            scores = self.function(_argument(run.contestant), run.seed, run.lr)
        seconds = perf_counter() - start
        if not isinstance(scores, Mapping):
            return [Result(_number(scores), seconds=seconds)]
        if not {"validation", "test"} <= scores.keys():
            raise ValueError(f"A dict of scores needs 'validation' and 'test', got {list(scores)}.")
        train = _number(scores["train"]) if "train" in scores else None
        test = [_number(scores["test"])] if run.tested else []
        curve = [(step, _number(loss)) for step, loss in enumerate(scores.get("curve", ()), 1)]
        return [Result(_number(scores["validation"]), test, train, curve, seconds)]


def _argument(contestant: Contestant) -> Callable[..., Any]:
    if not contestant.values and not contestant.learned:
        return contestant.activation.gated if contestant.gated else contestant.activation
    return contestant.module().gated if contestant.gated else contestant.module()


def _number(score: Any) -> float:
    try:
        return float(score.detach() if isinstance(score, torch.Tensor) else score)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"train must return one number as a score, got {score!r:.80}.") from None


def _digest(function: Any) -> str:
    """Of its source, and of the plain numbers and strings that it is bound to or reads."""
    bound: list[Any] = []
    while isinstance(function, functools.partial):
        bound += [*enumerate(function.args), *function.keywords.items()]
        function = function.func
    if inspect.isfunction(function):
        seen = inspect.getclosurevars(function)
        # What it assigns itself, such as a count of calls, is no setting.
        own = {each.argval for each in dis.get_instructions(function) if "STORE" in each.opname}
        bound += [pair for pair in {**seen.globals, **seen.nonlocals}.items() if pair[0] not in own]
        bound += enumerate(function.__defaults__ or ())
    code = function if inspect.isroutine(function) else type(function)
    try:
        source = inspect.getsource(code)
    except (OSError, TypeError):
        compiled = getattr(code, "__code__", None)
        source = compiled.co_code.hex() if compiled else code.__qualname__
        bound += enumerate(compiled.co_consts if compiled else ())
    simple = sorted(repr(pair) for pair in bound if isinstance(pair[1], _SIMPLE))
    return hashlib.sha256(repr([source, simple]).encode()).hexdigest()
