"""The best functions that a published search found, against ReLU, and a search of our own."""

from common import main, spread
from sklearn.datasets import load_digits

import nonlin

# From Searching for Activation Functions (arXiv 1710.05941), best first.
PUBLISHED = ["learned swish", "max(x, sigmoid(x))", "cos(x) - x", "min(x, sin(x))"]


def measure(seeds=10, steps=300, width=32, candidates=300, store=None):
    x, y = load_digits(return_X_y=True)
    task = {"seeds": seeds, "steps": steps, "hidden": [width, width], "store": store}
    comparison = nonlin.compare(x, y, activations=[*PUBLISHED, "relu"], **task)
    return comparison, nonlin.search(x, y, candidates=candidates, **task)


def report(result, figure):
    titles = "The published functions", "The search's finalists"
    for axes, study, title in zip(figure.subplots(1, 2, sharex=True), result, titles, strict=True):
        print(study)
        for entry in reversed(study.entries):
            scores = [100 * each for each in entry.test_by_seed]
            print(f"{spread(scores, '.1f')}  {entry.name}")
            colour = "C1" if entry.name == "relu" else "C0"
            axes.plot(scores, [entry.name] * len(scores), f"{colour}o", alpha=0.4)
            axes.plot(100 * entry.test, entry.name, "k|", markersize=16)
        axes.set(title=title, xlabel="test accuracy, %: each seed, and the mean")


if __name__ == "__main__":
    main(measure, report)
