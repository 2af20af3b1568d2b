"""All that has been seen of a model, over any number of passes. It holds no tensor."""

from collections import Counter
from dataclasses import dataclass, field

from nonlin.health.findings import Finding
from nonlin.health.gradients import Flow
from nonlin.health.site import Site
from nonlin.health.softmaxes import Softmax


@dataclass
class Record:
    passes: int = 0
    # Each by its name and its width.
    sites: dict[tuple[str, int], Site] = field(default_factory=dict)
    softmaxes: dict[tuple[str, int], Softmax] = field(default_factory=dict)
    flow: Flow = field(default_factory=Flow)
    # What one pass has shown to be wrong, and the sums of the "loss" and of a constant "guess".
    findings: dict[str, Finding] = field(default_factory=dict)
    fit: dict[str, float] = field(default_factory=dict)
    # The count, sum and sum of squares of the model's first floating-point input.
    data: Counter[str] = field(default_factory=Counter)
    # The first module that gave NaN or infinity, and the cause: "input", "weights" or "arithmetic".
    non_finite: tuple[str, str] | None = None
    is_masked: bool = False
    # The paths of the modules that ran, and for each part that could not be looked into, why not.
    ran: set[str] = field(default_factory=set)
    unseen: dict[str, str] = field(default_factory=dict)

    def add_softmax(self, key: tuple[str, int], softmax: Softmax) -> None:
        if self.softmaxes.setdefault(key, softmax) is not softmax:
            self.softmaxes[key].merge(softmax.sums)

    def merge(self, other: "Record") -> None:
        for key, site in other.sites.items():
            if self.sites.setdefault(key, site) is not site:
                self.sites[key].merge(site)
        for key, softmax in other.softmaxes.items():
            self.add_softmax(key, softmax)
        self.passes += other.passes
        self.flow.merge(other.flow)
        self.findings |= other.findings
        self.fit |= {name: self.fit.get(name, 0) + value for name, value in other.fit.items()}
        self.data.update(other.data)
        self.non_finite = self.non_finite or other.non_finite
        self.ran |= other.ran
        self.unseen |= other.unseen
