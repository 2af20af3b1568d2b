"""The statistics of a model over any number of passes. They hold no tensors."""

from dataclasses import dataclass, field

from nonlin.health.findings import Finding
from nonlin.health.gradients import GradientFlow
from nonlin.health.site import Site
from nonlin.health.softmaxes import Softmax
from nonlin.health.totals import Totals


@dataclass
class Record:
    passes: int = 0
    # Keyed by name and width.
    sites: dict[tuple[str, int], Site] = field(default_factory=dict)
    softmaxes: dict[tuple[str, int], Softmax] = field(default_factory=dict)
    flow: GradientFlow = field(default_factory=GradientFlow)
    # Findings that a single pass is enough to establish.
    findings: dict[str, Finding] = field(default_factory=dict)
    # The sums of the model's "loss" and of the loss of a "constant" prediction.
    losses: Totals = field(default_factory=Totals)
    # The count, sum and sum of squares of the model's first floating-point input.
    data: Totals = field(default_factory=Totals)
    # The first module that gave NaN or infinity, and the cause: "input", "weights" or "arithmetic".
    non_finite: tuple[str, str] | None = None
    is_masked: bool = False
    # The paths of the modules that ran, and the parts that could not be checked, with the reasons.
    ran: set[str] = field(default_factory=set)
    unseen: dict[str, str] = field(default_factory=dict)

    def add_softmax(self, key: tuple[str, int], softmax: Softmax) -> None:
        if self.softmaxes.setdefault(key, softmax) is not softmax:
            self.softmaxes[key].sums.add(softmax.sums)

    def merge(self, other: "Record") -> None:
        for key, site in other.sites.items():
            if self.sites.setdefault(key, site) is not site:
                self.sites[key].merge(site)
        for key, softmax in other.softmaxes.items():
            self.add_softmax(key, softmax)
        self.passes += other.passes
        self.flow.merge(other.flow)
        self.findings |= other.findings
        self.losses.add(other.losses)
        self.data.add(other.data)
        self.non_finite = self.non_finite or other.non_finite
        self.ran |= other.ran
        self.unseen |= other.unseen
