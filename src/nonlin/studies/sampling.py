"""Candidates from an Optuna study, which several workers may share."""

import contextlib
import socket
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import optuna
from optuna.trial import TrialState

from nonlin.studies.candidate import Candidate
from nonlin.studies.screening import Screen, candidate_for, fingerprint
from nonlin.studies.space import chosen
from nonlin.studies.store import FORMAT, Store, check_same

STUDY = "nonlin"
_SAMPLERS = {"tpe": optuna.samplers.TPESampler, "random": optuna.samplers.RandomSampler}
# How many candidates are proposed before any score is reported, so that they train together.
_GROUP_SIZE = 16
# After this many dropped proposals in a row, the sampler has nothing new to offer.
_PATIENCE = 1000

# The score of each candidate, where higher is better, or None if it diverged.
type Scorer = Callable[[Sequence[Candidate]], dict[str, float | None]]


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Silence Optuna, which would log every trial."""
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with warnings.catch_warnings(
            action="ignore", category=optuna.exceptions.ExperimentalWarning
        ):
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class Sampling:
    def __init__(
        self, screen: Screen, store: Store, settings: dict[str, Any], sampler: Any, storage: Any
    ) -> None:
        if isinstance(sampler, str) and sampler in _SAMPLERS:
            # A fixed seed lets a single process resume from the store. Workers need different
            # seeds.
            sampler = _SAMPLERS[sampler](seed=0 if storage is None else None)
        if not isinstance(sampler, optuna.samplers.BaseSampler):
            raise ValueError(f"sampler must be tpe, random or an Optuna sampler, got {sampler!r}.")
        self._screen, self._units = screen, settings["units"]
        self._study = _open(storage, sampler)
        self._owner = store.path and f"{socket.gethostname()}:{store.path}"
        if storage is None:
            return
        settings = {"format": FORMAT, **store.settings, **settings}
        if "settings" not in self._study.user_attrs:
            self._study.set_user_attr("settings", settings)
        check_same("The Optuna study", self._study.user_attrs["settings"], settings)

    def explore(self, total: int, score: Scorer) -> dict[str, float | None]:
        """Sample until the study has `total` candidates. Returns every worker's scores."""
        running = self._candidates(TrialState.RUNNING) if self._owner else []
        interrupted = [each for each in running if each.user_attrs["owner"] == self._owner]
        proposed = {each.number: candidate_for(each.user_attrs["formula"]) for each in interrupted}
        while proposed := proposed or self._propose(total):
            scores = score([*proposed.values()])
            for number, found in proposed.items():
                value = scores[found.name]
                state = TrialState.PRUNED if value is None else TrialState.COMPLETE
                self._study.tell(number, value, state)
            proposed = {}
        finished = self._candidates(TrialState.COMPLETE, TrialState.PRUNED)
        return {each.user_attrs["formula"]: each.value for each in finished}

    def _propose(self, total: int) -> dict[int, Candidate]:
        proposed: dict[int, Candidate] = {}
        dropped = 0
        while len(proposed) < _GROUP_SIZE and dropped < _PATIENCE:
            if len(self._candidates()) >= total:
                break
            trial = self._study.ask()
            text = chosen(trial.suggest_categorical, self._units)
            self._screen.seen.update(each.user_attrs["fingerprint"] for each in self._candidates())
            if (found := self._screen.admit(text)) is None:
                self._study.tell(trial, state=TrialState.PRUNED)
                dropped += 1
                continue
            trial.set_user_attr("owner", self._owner)
            trial.set_user_attr("fingerprint", fingerprint(found.activation))
            trial.set_user_attr("formula", text)
            proposed[trial.number], dropped = found, 0
        return proposed

    def _candidates(self, *states: TrialState) -> list[optuna.trial.FrozenTrial]:
        trials = self._study.get_trials(deepcopy=False, states=states or None)
        return [each for each in trials if "formula" in each.user_attrs]


def _open(storage: Any, sampler: Any, attempts: int = 4) -> optuna.Study:
    from sqlalchemy.exc import ArgumentError, SQLAlchemyError

    try:
        return optuna.create_study(
            storage=storage,
            sampler=sampler,
            study_name=STUDY,
            direction="maximize",
            load_if_exists=True,
        )
    except ArgumentError:
        raise ValueError("storage must be a database's URL, such as sqlite:///study.db.") from None
    except SQLAlchemyError as error:
        if attempts == 1:
            raise OSError(f"Cannot use the Optuna storage: {error}") from error
    time.sleep(0.5)  # Workers that start at once race to create the tables.
    return _open(storage, sampler, attempts - 1)
