"""The user's own `train(activation, seed, lr)`."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import torch

from nonlin.studies.candidate import Candidate
from nonlin.studies.fingerprint import fingerprint
from nonlin.studies.task import Result, Run, Task


class FunctionTask(Task):
    metric = "score"
    has_steps = False

    def __init__(
        self,
        function: Callable[..., Any],
        higher_is_better: bool | None = None,
        version: str | None = None,
    ) -> None:
        """If `version` is given, a store uses it instead of the function's fingerprint."""
        if higher_is_better not in (True, False):
            raise ValueError(
                "A function needs a direction: pass higher_is_better=True for an accuracy, "
                f"or higher_is_better=False for a loss. Got {higher_is_better!r}."
            )
        self.function, self.higher_is_better = function, bool(higher_is_better)
        self.version = version
        named = getattr(function, "func", function)
        self.name = getattr(named, "__name__", type(named).__name__)
        self.description = f"The function {self.name}."

    @functools.cached_property
    def settings(self) -> dict[str, Any]:  # type: ignore[override]
        """Computed only for a store. Without one, the function needs no fingerprint."""
        version = fingerprint(self.function) if self.version is None else str(self.version)
        return {"task": "function", "function": version}

    def check(self, candidate: Candidate) -> None:
        """Accept any candidate: the function builds and initialises its own model."""

    def train(self, runs: Sequence[Run]) -> list[Result]:
        (run,) = runs
        start = perf_counter()
        # A function that forgets to use its seed is still repeatable, and paired.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(run.seed)
            scores = self.function(_argument(run.candidate), run.seed, run.lr)
        seconds = perf_counter() - start
        if not isinstance(scores, Mapping):
            return [Result(_number(scores), seconds=seconds)]
        if not {"validation", "test"} <= scores.keys():
            raise ValueError(f"A dict of scores needs 'validation' and 'test', got {list(scores)}.")
        train = _number(scores["train"]) if "train" in scores else None
        test = [_number(scores["test"])] if run.tested else []
        curve = [(step, _number(loss)) for step, loss in enumerate(scores.get("curve", ()), 1)]
        return [Result(_number(scores["validation"]), test, train, curve, seconds)]


def _argument(candidate: Candidate) -> Callable[..., Any]:
    """What the user's function gets as `activation`."""
    if candidate.original is not None:
        return copy.deepcopy(candidate.original)
    if not candidate.values and not candidate.learned:
        return candidate.activation.gated if candidate.gated else candidate.activation
    return candidate.module().gated if candidate.gated else candidate.module()


def _number(score: Any) -> float:
    try:
        return float(score.detach() if isinstance(score, torch.Tensor) else score)
    except (TypeError, ValueError, RuntimeError):
        raise ValueError(f"train must return one number as a score, got {score!r:.80}.") from None
