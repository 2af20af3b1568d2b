"""Small tasks for compare and search."""

import numpy as np

# One quick job for each activation.
QUICK = {"seeds": 2, "lrs": [0.01], "steps": 20, "hidden": 8}


def blobs(rows=120):
    """Three features and two classes, from whole-number arithmetic that every platform shares."""
    x = np.arange(rows)[:, None] * np.array([37, 53, 71]) % 101 / 10
    return x, (x[:, 0] > x[:, 1]).astype(int)


def scores(report):
    """All that is repeatable in a report."""
    found = report.to_dict()
    entries = [each | {"seconds": None} for each in found["entries"]]
    return found | {"entries": entries}
