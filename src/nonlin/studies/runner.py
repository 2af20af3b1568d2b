"""Getting the results of runs, from the store or by training them through joblib."""

import copy
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Self

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from nonlin.studies.store import Store
from nonlin.studies.task import Result, Run, Task


class Runner:
    """A context manager, so that one pool of workers serves a whole study."""

    def __init__(
        self,
        task: Task,
        store: str | os.PathLike[str] | None = None,
        jobs: int | None = None,
        progress: bool | None = None,
    ) -> None:
        self.task, self._path, self._jobs = task, store, jobs
        self._console = Console(stderr=True)
        is_interactive = sys.stderr.isatty() or self._console.is_jupyter
        self._shows_progress = is_interactive if progress is None else progress

    def __enter__(self) -> Self:
        from joblib import effective_n_jobs

        with ExitStack() as stack:
            self.store = stack.enter_context(closing(Store(self._path, self.task)))
            self._parallel = stack.enter_context(_workers(self._jobs))
            self.workers: int = effective_n_jobs(self._parallel.n_jobs)
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def results(self, runs: Sequence[Run], title: str | None = None) -> list[Result]:
        """Each job is stored as soon as it ends. With a title, progress is shown."""
        from joblib import delayed

        missing = [run for run in runs if self.store.find(run) is None]
        jobs = self.task.jobs(missing, self.workers)
        with self.progress(title, len(runs)) as advance:
            advance(len(runs) - len(missing))
            calls = (delayed(_train)(self.task, job, index) for index, job in enumerate(jobs))
            with closing(self._parallel(calls)) as finished:
                for index, results in finished:
                    self.store.add(jobs[index], results)
                    advance(len(results))
        # Read back, so that a resumed study and an uninterrupted one see exactly the same values.
        return [result for run in runs if (result := self.store.find(run)) is not None]

    @contextmanager
    def progress(self, title: str | None, total: int) -> Iterator[Any]:
        """Yields a function that advances a progress bar."""
        if title is None or not self._shows_progress:
            yield lambda done: None
            return
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=self._console, transient=True, refresh_per_second=2) as bar:
            line = bar.add_task(title, total=total)
            yield lambda done: bar.advance(line, done)


def _workers(jobs: int | None) -> Any:
    from joblib import Parallel
    from joblib.parallel import get_active_backend

    backend, default_jobs = get_active_backend()
    options = {"n_jobs": default_jobs if jobs is None else jobs, "batch_size": 1}
    if backend.supports_retrieve_callback and not backend.supports_return_generator:
        # Ray's back end reports results as they finish, but inherits a flag that says it cannot.
        options["backend"] = backend = copy.copy(backend)
        backend.supports_return_generator = True
    return Parallel(return_as="generator_unordered", **options)


def _train(task: Task, job: Sequence[Run], index: int) -> tuple[int, list[Result]]:
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        return index, task.train(job)
