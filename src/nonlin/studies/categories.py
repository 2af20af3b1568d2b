"""Deciding which spellings in a text column are one category, and which are missing values."""

from collections import Counter, defaultdict
from collections.abc import Iterable

import numpy as np

from nonlin.studies.columns import MISSING_MARKS, casefolded

# A spelling with fewer rows may be a typo.
RARE = 5
_SIGNIFICANCE = 0.01


def merged_spellings(
    name: str, column: np.ndarray, target: np.ndarray, is_classification: bool, as_written: bool
) -> np.ndarray:
    """Merge Red, red and RED in a feature, and turn marks of a missing value into "".

    Spellings stay apart if the target differs between them, or if `as_written` is set.
    """
    counts = Counter(column)
    groups = _group_spellings(counts)
    alpha = _SIGNIFICANCE / max(1, sum(len(each) > 1 for each in groups.values()))
    are_words = _are_words(groups)
    merged: dict[str, str] = {}
    for key, spellings in groups.items():
        common = [each for each in spellings if counts[each] >= RARE]
        if key and as_written and len(spellings) > 1:
            continue
        if len(common) > 1:
            if _p_value([target[column == each] for each in common], is_classification) < alpha:
                continue
            if key and not are_words:
                raise _unclear_case(name, common)
        merged |= dict.fromkeys(spellings, key)
    return np.array([merged.get(cell, cell) for cell in column], dtype=object)


def class_labels(name: str, column: np.ndarray, as_written: bool) -> tuple[np.ndarray, list[str]]:
    """The target with "" where it is missing, and warnings. Spellings are never merged."""
    counts = Counter(column)
    groups = _group_spellings(counts)
    marks = [each for each in groups.pop("", []) if each]
    notes = []
    for spellings in (each for each in groups.values() if len(each) > 1):
        if _are_words(groups) and not as_written:
            raise _unclear_case(name, spellings)
        notes.append(f"These classes of {name} differ only by letter case: {spellings!r:.200}")

    # Among classes such as + and 0, or EU and APAC, a mark may be a class. Among words it is not.
    others = [each for spellings in groups.values() for each in spellings]
    fits_in = len(others) < 2 or not any(len(each) > 2 and not each.isupper() for each in others)
    least = RARE if fits_in else max(RARE, min(counts[each] for each in others) / 2)
    if classes := [mark for mark in marks if counts[mark] >= least]:
        notes.append(
            f"Took {' and '.join(map(repr, classes))} for a class of {name}. "
            "If it marks a missing value, leave those cells empty."
        )
    return np.where(np.isin(column, [m for m in marks if m not in classes]), "", column), notes


def _group_spellings(spellings: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for spelling in spellings:
        key = casefolded(spelling)
        groups["" if key in MISSING_MARKS else key].append(spelling)
    return dict(groups)


def _are_words(groups: dict[str, list[str]]) -> bool:
    """Whether these are words, and not codes such as Aa or mW, whose case has meaning."""

    def is_irregular(text: str) -> bool:
        return text not in (text.lower(), text.upper(), text.title(), text.capitalize())

    return any(sum(map(str.isalpha, key)) > 2 for key in groups) and all(
        sum(map(is_irregular, spellings)) < 2 for spellings in groups.values()
    )


def _p_value(samples: list[np.ndarray], is_classification: bool) -> float:
    """The p-value of the hypothesis that the samples have the same distribution."""
    from scipy import stats

    values = np.unique(np.concatenate(samples))
    if len(values) == 1:
        return 1.0
    if not is_classification:
        return stats.kruskal(*samples).pvalue
    counts = [np.bincount(each, minlength=values[-1] + 1)[values] for each in samples]
    return stats.chi2_contingency(counts).pvalue


def _unclear_case(name: str, spellings: list[str]) -> ValueError:
    return ValueError(
        f"Column {name!r} has {spellings[0][:40]!r} and {spellings[1][:40]!r}, which differ only "
        "by letter case. Spell them alike or, to keep them apart, name the column in categorical."
    )
