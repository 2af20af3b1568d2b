"""nonlin against its peers: named suites of cases, timed in turns and held to speed targets."""

from nonlin.bench.report import BenchReport
from nonlin.bench.runner import run
from nonlin.bench.suite import Options
from nonlin.bench.suites import SUITES

__all__ = ["SUITES", "BenchReport", "Options", "run"]
