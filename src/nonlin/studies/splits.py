"""Training, validation and test rows as tensors. Every statistic comes from the training rows."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nonlin.studies.columns import is_text
from nonlin.studies.dataset import Dataset

_MOST_CATEGORIES = 50
# Rows are dealt out in this order: 0 to training, 1 to validation, 2 to the test.
_DEAL = (0, 2, 0, 1, 0)


class Split(NamedTuple):
    x: Tensor
    y: Tensor

    def head(self, rows: int) -> "Split":
        return Split(self.x[:rows], self.y[:rows])


def split_rows(dataset: Dataset) -> list[np.ndarray]:
    """Each part's rows in random order, with each class shared out evenly."""
    # Unlike a Generator's, this stream is the same in every NumPy, as stored runs need.
    order = np.random.RandomState(0).permutation(len(dataset.target))
    parts = np.resize(_DEAL, len(order))
    if dataset.classes:
        parts[np.argsort(dataset.target[order], kind="stable")] = parts.copy()
    return [order[parts == part] for part in range(3)]


def make_splits(dataset: Dataset) -> list[Split]:
    parts = split_rows(dataset)
    encoded = [each for c in dataset.features.values() for each in _encode(c, parts[0])]
    if not encoded:
        raise ValueError("Every feature is constant or missing in the training rows.")
    x = torch.from_numpy(np.stack(encoded, axis=1, dtype=np.float32))
    if dataset.classes:
        y = torch.from_numpy(dataset.target).long()
    elif any(np.ptp(dataset.target[rows]) == 0 for rows in parts):
        raise ValueError("The target has one value in nearly every row, too many for regression.")
    else:
        y = torch.from_numpy(_standardised(dataset.target, parts[0])).float()
    return [Split(x[rows], y[rows]) for rows in parts]


def _encode(column: np.ndarray, training: np.ndarray) -> list[np.ndarray]:
    """A flag for each common category; or the number, and a flag for where it was missing."""
    if is_text(column):
        common = Counter(column[training]).most_common(_MOST_CATEGORIES)
        return [column == category for category, _ in common] if len(common) > 1 else []
    missing = np.isnan(column)
    known = training[~missing[training]]
    if not len(known):
        return []
    flags = [missing] if len(known) < len(training) else []
    if np.ptp(column[known]) == 0:
        return flags
    return [np.where(missing, 0, _standardised(column, known)), *flags]


def _standardised(column: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return (column - column[rows].mean()) / column[rows].std()
