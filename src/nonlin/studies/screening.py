"""Dropping candidates that are not worth training."""

import hashlib
from collections import Counter
from collections.abc import Iterable

import numpy as np

from nonlin.activations.activation import Activation
from nonlin.activations.registry import get
from nonlin.studies.candidate import Candidate

# Symmetric about zero, and off the round numbers where kinks lie.
_POSITIVE = np.geomspace(0.0113, 6.07, 32)
_PROBES = np.concatenate([-_POSITIVE[::-1], _POSITIVE])


def candidate_for(text: str) -> Candidate:
    activation = get(text)
    return Candidate(text, activation, learned=tuple(activation.defaults))


class Screen:
    def __init__(self, known: Iterable[Candidate]) -> None:
        self.dropped = Counter(dict.fromkeys(("duplicate", "constant", "linear", "non-finite"), 0))
        self.seen = {fingerprint(each.activation) for each in known}

    def admit(self, text: str) -> Candidate | None:
        """The candidate for this formula, or None if it is dropped."""
        found = candidate_for(text)
        if reason := self._reason_to_drop(found):
            self.dropped[reason] += 1
            return None
        return found

    def _reason_to_drop(self, found: Candidate) -> str | None:
        values = found.activation(_PROBES)
        if not np.isfinite(values).all():
            return "non-finite"
        if np.ptp(values) <= 1e-9 * (1 + np.abs(values).max()):
            return "constant"
        if np.ptp(np.diff(values) / np.diff(_PROBES)) <= 1e-9 * np.ptp(values):
            return "linear"
        if (digest := fingerprint(found.activation)) in self.seen:
            return "duplicate"
        self.seen.add(digest)
        try:
            _ = found.gain
        except ValueError:  # A pole between the probes.
            return "non-finite"
        return None


def fingerprint(activation: Activation) -> str:
    """The same for f(x), c·f(x) and f(-x), which symmetric weights and the gain make equivalent."""
    # Parameters are moved off their defaults, where x · σ(βx) would equal SiLU.
    moved = [(start or 0) + 0.137 * n for n, start in enumerate(activation.defaults.values(), 1)]
    values = np.nan_to_num(activation(_PROBES, *moved), posinf=0, neginf=0)
    scaled = np.rint(values / (np.abs(values).max() or 1) * 1e7).astype("<i8")
    alike = [each.tobytes() for each in (scaled, -scaled, scaled[::-1], -scaled[::-1])]
    return hashlib.sha256(min(alike)).hexdigest()[:20]
