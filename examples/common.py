"""What every script shares: its command line, the way it prints a result, and saving its plot."""

import argparse
import inspect
import sys
from pathlib import Path

import torch
from matplotlib.figure import Figure
from scipy.stats import ttest_rel


def main(measure, report):
    """Call `measure` with an option for each of its arguments, then `report(result, figure)`."""
    script = sys.modules[measure.__module__]
    parser = argparse.ArgumentParser(description=script.__doc__)
    for name, each in inspect.signature(measure).parameters.items():
        kind = Path if each.default is None else positive
        parser.add_argument(f"--{name}", type=kind, default=each.default, help="(%(default)s)")
    parser.add_argument("--out", type=Path, default=Path(), help="the plot's folder (%(default)s)")
    options = vars(parser.parse_args())
    file = options.pop("out") / f"{Path(script.__file__).stem}.png"
    file.parent.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    figure = Figure(figsize=(11, 3.6), dpi=80, layout="constrained")
    report(measure(**options), figure)
    figure.savefig(file)
    print(f"Saved {file}")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def spread(values, form=".3f"):
    """The mean and the standard deviation over seeds."""
    values = torch.as_tensor(values).double()
    return f"{values.mean():{form}} ± {values.std():{form}}"


def paired(first, second, form="+.3f"):
    """The mean of first - second over shared seeds, with its 95% interval."""
    low, high = ttest_rel(first, second).confidence_interval()
    return f"{(first - second).mean():{form}} ({low:{form}} to {high:{form}})"
