"""Choosing the cases and measuring them."""

from collections.abc import Callable, Iterable, Sequence

from nonlin.bench.machine import describe_machine
from nonlin.bench.report import BenchReport
from nonlin.bench.result import SuiteResult
from nonlin.bench.suite import Case, Cell, Options, Suite
from nonlin.bench.suites import SUITES

Track = Callable[[Suite, Sequence[Case]], Iterable[Case]]


def run(
    names: Sequence[str] = (), options: Options | None = None, track: Track | None = None
) -> BenchReport:
    """Run the named suites, or all. `track` passes on a suite's cases, and can show progress."""
    options = options or Options()
    suites = [_suite(name) for name in dict.fromkeys(names or SUITES)]
    _check_functions(options.functions, suites)
    results = []
    for suite in suites:
        if cases := suite.cases(options):
            tracked = track(suite, cases) if track else cases
            cells = [Cell(case.labels, case.measure()) for case in tracked]
            results.append(SuiteResult(suite, cells, standard=_are_standard(cases, suite)))
    return BenchReport(describe_machine(), results)


def _suite(name: str) -> Suite:
    if name not in SUITES:
        raise ValueError(f"unknown suite {name!r}; choose from {', '.join(SUITES)}")
    return SUITES[name]


def _check_functions(wanted: Sequence[str], suites: Sequence[Suite]) -> None:
    labels = [case.labels for suite in suites for case in suite.cases(Options())]
    known = dict.fromkeys(str(each["function"]) for each in labels if "function" in each)
    for name in wanted:
        if name not in known:
            choices = ", ".join(known) or "none"
            raise ValueError(f"no chosen suite times {name!r}; their functions: {choices}")


def _are_standard(cases: Sequence[Case], suite: Suite) -> bool:
    return [case.labels for case in cases] == [case.labels for case in suite.cases(Options())]
