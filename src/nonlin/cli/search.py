"""`nonlin search`."""

from typing import Annotated

from typer import Option

from nonlin.cli import study_options as options
from nonlin.cli.output import HtmlOption, JsonOption

Units = Annotated[int, Option(help="Units of binary(unary, unary) in a formula.")]
Candidates = Annotated[
    int | None, Option(help="How many to train. Default: all, or 300 with a sampler.")
]
Finalists = Annotated[int, Option(help="How many to test against relu, gelu and silu.")]
Sampler = Annotated[str | None, Option(metavar="NAME", help="Optuna's sampler: tpe or random.")]
Storage = Annotated[
    str | None, Option(metavar="URL", help="An Optuna database that several workers share.")
]


def search(
    data: options.Data = None,
    units: Units = 1,
    candidates: Candidates = None,
    finalists: Finalists = 5,
    sampler: Sampler = None,
    storage: Storage = None,
    seeds: options.Seeds = None,
    lrs: options.Lrs = None,
    steps: options.Steps = None,
    batch: options.Batch = None,
    encoding: options.Encoding = None,
    store: options.Store = None,
    jobs: options.Jobs = None,
    target: options.Target = None,
    hidden: options.Hidden = None,
    kind: options.Kind = None,
    metric: options.Metric = None,
    categorical: options.Categorical = None,
    numeric: options.Numeric = None,
    ignore: options.Ignore = None,
    group: options.Group = None,
    time: options.Time = None,
    width: options.Width = None,
    layers: options.Layers = None,
    context: options.Context = None,
    json: JsonOption = False,
    html: HtmlOption = None,
) -> None:
    """Look for a new activation, and test the best on data that the search never saw."""
    arguments = dict(locals())
    from nonlin import studies

    options.run_study(studies.search, arguments)
