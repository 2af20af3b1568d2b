"""Training, validation and test rows as tensors. Every statistic comes from the training rows."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nonlin.studies.columns import is_text
from nonlin.studies.dataset import Dataset

_MAX_CATEGORIES = 50
# The ratio of training, validation and test rows.
_SHARES = (3, 1, 1)


class Split(NamedTuple):
    x: Tensor
    y: Tensor

    def head(self, rows: int) -> "Split":
        return Split(self.x[:rows], self.y[:rows])


def split_rows(dataset: Dataset) -> list[np.ndarray]:
    """The training, validation and test rows, shuffled. Test rows stay together by group."""
    rows = np.arange(len(dataset.target))
    groups = rows if dataset.groups is None else dataset.groups
    sizes = np.bincount(groups)
    # Unlike a Generator's, this stream is the same in every NumPy, as stored runs need.
    random = np.random.RandomState(0)
    if dataset.split_by == "time":
        places = np.arange(len(sizes))
        middles = (sizes.cumsum() - sizes / 2) / len(rows)
        parts = np.searchsorted(np.cumsum(_SHARES) / sum(_SHARES), middles)
    else:
        places = np.argsort(random.permutation(len(sizes)))
        firsts = np.unique(groups, return_index=True)[1]
        classes = dataset.target[firsts] if dataset.classes else np.zeros(len(sizes))
        parts = _assign_groups(sizes, np.lexsort((places, -sizes, classes)))
    if (np.bincount(parts, minlength=3) < (1, 1, 2)).any():
        raise ValueError(
            f"The {len(sizes):,} {dataset.split_by}s are too few or too unequal to give training, "
            "validation and test their shares of the rows. The test split needs at least two."
        )
    order = np.argsort(places[groups], kind="stable")
    training, validation, test = (order[parts[groups[order]] == part] for part in range(3))
    if dataset.groups is not None:
        training, validation = random.permutation(training), random.permutation(validation)
    return [training, validation, test]


def _assign_groups(sizes: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Assign each group in turn to the split that is furthest below its share."""
    parts, held = np.empty_like(sizes), [0, 0, 0]
    for group, size in zip(order.tolist(), sizes[order].tolist(), strict=True):
        _, _, part = min(((held[p] + size / 2) / _SHARES[p], (p + 1) % 3, p) for p in range(3))
        parts[group] = part
        held[part] += size
    return parts


def make_splits(dataset: Dataset, parts: list[np.ndarray] | None = None) -> list[Split]:
    parts = parts or split_rows(dataset)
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
    """One-hot columns for the common categories, or the number and a missing-value flag."""
    if is_text(column):
        common = Counter(column[training]).most_common(_MAX_CATEGORIES)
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
