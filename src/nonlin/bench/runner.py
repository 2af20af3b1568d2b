"""Choosing the cases and measuring them."""

from collections.abc import Callable, Iterable, Sequence

from nonlin.bench.machine import describe_machine
from nonlin.bench.report import BenchReport
from nonlin.bench.result import SuiteResult
from nonlin.bench.suite import Case, Cell, Options, Suite
from nonlin.bench.suites import SUITES

type Track = Callable[[Suite, Sequence[Case]], Iterable[Case]]


def run(
    names: Sequence[str] = (), options: Options | None = None, track: Track | None = None
) -> BenchReport:
    """Run the named suites: "all" of them, or by default the headline.

    `track` passes on a suite's cases, and can show progress.
    """
    options = options or Options()
    suites = _choose(names or ["headline"])
    _check_functions(options.functions, suites)
    results = []
    for suite in suites:
        if cases := suite.cases(options):
            tracked = track(suite, cases) if track else cases
            cells = [Cell(case.labels, case.measure()) for case in tracked]
            results.append(SuiteResult.judge(suite, cells, _is_standard(suite, cases, options)))
    if not results:
        chosen = "; ".join(f"{suite.name} times {suite.description}" for suite in suites)
        raise ValueError(f"no cases fit these options on this machine: {chosen}")
    return BenchReport(describe_machine(), results)


def _choose(names: Sequence[str]) -> list[Suite]:
    for name in names:
        if name not in SUITES and name != "all":
            raise ValueError(f"unknown suite {name!r}; choose from {', '.join(SUITES)} or all")
    return [SUITES[name] for name in (SUITES if "all" in names else dict.fromkeys(names))]


def _check_functions(wanted: Sequence[str], suites: Sequence[Suite]) -> None:
    known = dict.fromkeys(name for suite in suites for name in _functions(suite))
    for name in wanted:
        if name not in known:
            others = ", ".join(each.name for each in SUITES.values() if name in _functions(each))
            advice = f"try {others}" if others else f"they time {', '.join(known) or 'none'}"
            raise ValueError(f"no chosen suite times {name!r}; {advice}")


def _functions(suite: Suite) -> list[str]:
    labels = [case.labels for case in suite.cases(Options())]
    return [str(each["function"]) for each in labels if "function" in each]


def _is_standard(suite: Suite, cases: Sequence[Case], options: Options) -> bool:
    usual = [case.labels for case in suite.cases(Options())]
    return options.compile and [case.labels for case in cases] == usual
