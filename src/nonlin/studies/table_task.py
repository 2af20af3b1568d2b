"""Classification or regression on a table, by multilayer perceptrons that train together."""

import hashlib
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from time import perf_counter

import torch
from torch import Tensor

from nonlin.studies.adam import StackedAdam
from nonlin.studies.candidate import Candidate
from nonlin.studies.checks import count, listed, one_of
from nonlin.studies.dataset import Dataset
from nonlin.studies.splits import Split, make_splits, split_rows
from nonlin.studies.stack import LayerSizes, Stack
from nonlin.studies.task import DIVERGED, Result, Run, Task, block_scores

# The limit on a job's parameters plus one batch's activations, so that they fit in the cache.
_JOB_ELEMENTS = 2**20
# Up to this many activation calls and total elements, torch operations cost less than compiling.
_SHORT_CALLS, _SHORT_ELEMENTS = 400, 2**20
_MAX_PARAMETERS = 10**8
# Random rows on which the training score and the learning curves are measured.
TRAIN_ROWS, CURVE_ROWS = 1024, 256
_RANGES = {"log_loss": (0, math.inf), "r2": (-math.inf, 1)}


def batch_rows(seed: int, rows: int, batch: int) -> Iterator[Tensor]:
    """Row indices for 100 steps at a time, from a generator separate from the weights'."""
    generator = torch.Generator().manual_seed(seed + 2**31)
    while True:
        yield torch.randint(rows, (100, batch), generator=generator)


def _balanced(is_right: Tensor, y: Tensor) -> Tensor:
    """Per-row scores whose mean is the balanced accuracy.

    Each is the mean recall, plus the row's weighted difference from its own class's recall.
    """
    _, codes, counts = y.unique(return_inverse=True, return_counts=True)
    recalls = is_right.new_zeros(len(is_right), len(counts)).index_add_(1, codes, is_right) / counts
    weights = len(y) / (len(counts) * counts.double())
    return recalls.mean(1, keepdim=True) + weights[codes] * (is_right - recalls[:, codes])


class TableTask(Task):
    def __init__(
        self,
        dataset: Dataset,
        hidden: int | Sequence[int] = (64, 64),
        steps: int = 500,
        batch: int = 32,
        metric: str | None = None,
    ) -> None:
        widths = tuple(count("A hidden width", each, 1, 2**14) for each in listed(hidden))
        count("The number of hidden layers", len(widths), 1, 64)
        self.steps, self.batch = count("steps", steps, 1, 10**7), count("batch", batch, 1, 2**16)
        self.classes, self.notes = dataset.classes, dataset.notes
        metrics = ("accuracy", "log_loss", "balanced_accuracy") if self.classes else ("r2",)
        self.metric = metric or metrics[0]
        one_of("metric", self.metric, metrics)
        self.higher_is_better = self.metric != "log_loss"
        self.score_range = _RANGES.get(self.metric, (0, 1))

        parts, groups = split_rows(dataset), dataset.groups
        self.training, self.validation, self.test = make_splits(dataset, parts)
        self._test_groups = None if groups is None else torch.from_numpy(groups[parts[2]])
        plain = LayerSizes(self.training.x.shape[1], widths, self.classes or 1)
        count("The number of parameters", plain.parameters, 1, _MAX_PARAMETERS)
        self.shapes = {False: plain, True: plain.as_gated()}
        guessed = self._scores(*self._outcomes(self._guessed(self.test), self.test.y), self.test.y)
        self.guess = block_scores(guessed, self._test_groups)[0].tolist()
        self._diverged_loss = (
            DIVERGED * self.losses(self._guessed(self.training), self.training.y).mean()
        )

        self.settings = {"task": "table", "data": dataset.digest(), "metric": self.metric}
        self.settings |= {"hidden": list(widths), "steps": self.steps, "batch": self.batch}
        if groups is not None:
            digest = hashlib.sha256(groups.astype("<i8").tobytes()).hexdigest()
            self.settings["split"] = f"by {dataset.split_by} ({digest[:16]})"
        columns, sizes = len(dataset.features), [*map(len, parts)]
        how = "" if groups is None else f", split by {dataset.split_by}"
        kind = f"Classification into {self.classes} classes" if self.classes else "Regression"
        self.description = (
            f"{kind} from {columns:,} column{'s' * (columns > 1)}, with "
            f"{sizes[0]:,} training, {sizes[1]:,} validation and {sizes[2]:,} test rows{how}. "
            f"Hidden widths {', '.join(map(str, widths))}; {steps:,} Adam steps of {batch} rows."
        )

    def parameters(self, candidate: Candidate) -> int:
        shape = self.shapes[candidate.gated]
        return shape.parameters + len(candidate.learned) * len(shape.hidden)

    def jobs(self, runs: Sequence[Run], workers: int) -> list[list[Run]]:
        def kind(run: Run) -> object:
            # Tested runs report their step time, so their jobs have only one activation.
            return run.share, run.candidate if run.tested else run.candidate.gated

        groups = [list(group) for _, group in itertools.groupby(runs, kind)]
        size = self._count_that_fits(
            self.shapes[False].parameters + self.batch * self._row_elements
        )
        size = max(1, min(size, math.ceil(len(runs) / workers)))
        return [group[i : i + size] for group in groups for i in range(0, len(group), size)]

    def train(self, runs: Sequence[Run]) -> list[Result]:
        first = runs[0]
        stack = Stack(self.shapes[first.candidate.gated], runs, self._is_short(first))
        steps, checkpoints = first.steps(self.steps), first.checkpoints(self.steps)
        adam = StackedAdam(stack.trained, steps)
        curves, times, curve_rows = {}, [], self.validation.head(CURVE_ROWS)
        for step, rows in zip(range(1, steps + 1), self._batches(runs)):  # noqa: B905
            start = perf_counter()
            x = self.training.x.index_select(0, rows.view(-1)).view(*rows.shape, -1)
            adam.step(self.losses(stack(x.mT), self.training.y.take(rows)).mean(1).sum())
            times.append(perf_counter() - start)
            if step in checkpoints:
                curves[step] = self._measure(stack, curve_rows)[0].mean(1).tolist()

        validation = self._measure(stack, self.validation)[1].mean(1).tolist()
        if not first.tested:
            return [Result(score) for score in validation]
        losses, scores = self._measure(stack, self.training.head(TRAIN_ROWS))
        test = block_scores(self._measure(stack, self.test)[1], self._test_groups).tolist()
        seconds = statistics.median(times) / len(runs)
        return [
            Result(
                validation[index] if losses[index].mean() < self._diverged_loss else None,
                test[index],
                scores[index].mean().item(),
                [(step, each[index]) for step, each in curves.items()],
                seconds,
            )
            for index in range(len(runs))
        ]

    def losses(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The loss of each network on each row."""
        y = y.expand(len(outputs), -1)
        if self.classes:
            return -outputs.log_softmax(1).gather(1, y[:, None]).squeeze(1)
        return (outputs.squeeze(1) - y) ** 2

    def _is_short(self, run: Run) -> bool:
        steps, hidden = run.steps(self.steps), self.shapes[False].hidden
        elements = (steps * self.batch + len(self.validation.y)) * sum(hidden)
        return (
            not run.tested and steps * len(hidden) <= _SHORT_CALLS and elements <= _SHORT_ELEMENTS
        )

    def _outcomes(self, outputs: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The loss and the predicted class of each network on each row."""
        return self.losses(outputs, y), outputs.max(1).indices

    def _scores(self, losses: Tensor, predicted: Tensor, y: Tensor) -> Tensor:
        """For each network and row, a number whose mean is the score."""
        if self.metric == "r2":
            return 1 - losses.double() / y.var(correction=0)
        if self.metric == "log_loss":
            return losses.double()
        is_right = torch.where(losses.isfinite(), (predicted == y).double(), torch.nan)
        return is_right if self.metric == "accuracy" else _balanced(is_right, y)

    @torch.no_grad()
    def _measure(self, stack: Stack, split: Split) -> tuple[Tensor, Tensor]:
        """The loss and the score of each network on each row."""
        networks = len(stack.weights[0])
        size = max(self.batch, self._count_that_fits(networks * self._row_elements))
        outcomes = [
            self._outcomes(stack(x.T.expand(networks, -1, -1)), y)
            for x, y in zip(split.x.split(size), split.y.split(size), strict=True)
        ]
        losses, predicted = (torch.cat(each, 1) for each in zip(*outcomes, strict=True))
        return losses, self._scores(losses, predicted, split.y)

    def _guessed(self, split: Split) -> Tensor:
        """The outputs of a model that knows only the training targets."""
        if not self.classes:
            return split.x.new_zeros(1, 1, len(split.y))
        counts = self.training.y.bincount(minlength=self.classes)
        return (counts + 1).float().log().view(1, -1, 1).expand(1, -1, len(split.y))

    def _batches(self, runs: Sequence[Run]) -> Iterator[Tensor]:
        seeds = sorted({run.seed for run in runs})
        streams = [batch_rows(seed, len(self.training.y), self.batch) for seed in seeds]
        positions = [seeds.index(run.seed) for run in runs]
        for draws in zip(*streams, strict=True):
            yield from torch.stack([draws[position] for position in positions], dim=1)

    @property
    def _row_elements(self) -> int:
        shape = self.shapes[False]
        return shape.inputs + sum(shape.hidden) + shape.outputs

    @staticmethod
    def _count_that_fits(elements: int) -> int:
        return max(1, _JOB_ELEMENTS // elements)
