"""Why a network does not learn, and what to do about it."""

import importlib
from typing import TYPE_CHECKING, Any

from nonlin.health.propagation import edge_of_chaos, fixed_point, gain, moments, variance_map

if TYPE_CHECKING:
    from nonlin.health.diagnosis import diagnose
    from nonlin.health.findings import Finding, Thresholds
    from nonlin.health.initialisation import init_
    from nonlin.health.monitoring import HealthWarning, Monitor, monitor
    from nonlin.health.report import Diagnosis

# These import nonlin.models, so they are loaded at first use.
_LAZY_MODULES = {
    "diagnose": "diagnosis",
    "init_": "initialisation",
    "Diagnosis": "report",
    **dict.fromkeys(("Finding", "Thresholds"), "findings"),
    **dict.fromkeys(("HealthWarning", "Monitor", "monitor"), "monitoring"),
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'nonlin.health' has no attribute {name!r}")
    return getattr(importlib.import_module(f"nonlin.health.{_LAZY_MODULES[name]}"), name)


__all__ = [
    "Diagnosis",
    "Finding",
    "HealthWarning",
    "Monitor",
    "Thresholds",
    "diagnose",
    "edge_of_chaos",
    "fixed_point",
    "gain",
    "init_",
    "moments",
    "monitor",
    "variance_map",
]
