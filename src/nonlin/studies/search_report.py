"""The report of `nonlin.search`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nonlin.activations.module import ActivationModule
from nonlin.display import Figure, Table
from nonlin.studies import plots
from nonlin.studies.candidate import Candidate
from nonlin.studies.rate_sweep import RateSweep
from nonlin.studies.report import Comparison
from nonlin.studies.rounds import BASELINES, Shortlist
from nonlin.studies.runner import Runner


class Search(Comparison):
    """`formulas` has the finalists' text, best first. `winner` beat every baseline, or is None."""

    title = "A search for activations"

    def __init__(
        self,
        runner: Runner,
        candidates: Sequence[Candidate],
        ranked: Sequence[RateSweep],
        lrs: Sequence[float],
        found: Shortlist,
    ) -> None:
        super().__init__(runner, candidates, ranked, lrs, BASELINES)
        self.formulas = self._challengers
        self._by_name = {each.name: each for each in candidates}
        self.dropped, self.semifinalists = found.dropped, len(found.semifinals)
        # Every trained candidate's validation score in the first round, or None if it diverged.
        self.candidates = {
            t: None if s is None else self._sign * s for t, s in found.first_round.items()
        }
        if not self._has_test:
            self.warnings.append(
                "The finals used fresh seeds, but the score that guided the search. For a test on "
                "unseen data, have train return a dict with 'validation' and 'test'."
            )

    def module(self, formula: str | None = None) -> ActivationModule:
        """A finalist, by default the best, as a module that learns its parameters."""
        return self._by_name[formula or self.formulas[0]].module()

    def to_dict(self) -> dict[str, Any]:
        names = ("formulas", "dropped", "semifinalists", "candidates")
        return super().to_dict() | {name: getattr(self, name) for name in names}

    def tables(self) -> list[Table]:
        rows = [
            *([f"dropped as {reason}", number] for reason, number in self.dropped.items()),
            ["trained briefly", len(self.candidates)],
            ["trained for longer", self.semifinalists],
            ["evaluated on the test data", len(self.formulas)],
        ]
        note = "Each beta is learned per layer, starting from the value shown."
        notes = [note] if any(self._by_name[each].learned for each in self.formulas) else []
        return [*super().tables(), Table("Candidates", ["", ""], rows, notes)]

    def figures(self) -> list[Figure]:
        x = np.linspace(-4, 4, 401)
        found = [self._by_name[name] for name in self.ranking]
        lines = {each.name: each.gain * each.activation(x) for each in found}
        return [plots.shapes(x, lines), *super().figures()]
