"""Coverage for each value of the label columns, tested exactly on all rows."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binom, chi2, hypergeom

from evenband.arrays import Bools, Floats, Ints
from evenband.evaluation.auditing.counts import MissCounts, compute_tolerance
from evenband.evaluation.auditing.shortfalls import Candidate, Segment, Shortfall

MAX_LABELS = 20
"""The most values of a column that is tabulated, and of a numeric column that counts as labels."""

# The family-wise error rate, divided between the labels. A large column counts as `MAX_LABELS`.
_FALSE_ALARM_RATE = 0.03
# A label far below the target needs less evidence that it differs from the column's other labels.
_RELAXED_SIGNIFICANCE = 0.1
_PENALTY = 3.0


def extract_labels(frame: pd.DataFrame) -> dict[str, pd.Categorical]:
    """Return each row's condition, such as "town = York", for each label column of a typed frame.

    A column of a few whole numbers counts as labels, and a missing value as one label.
    """
    labels = {}
    for name, column in frame.items():
        is_numeric = column.dtype.kind == "f"
        if column.dtype.kind == "M" or (is_numeric and not _has_few_integers(column)):
            continue
        if (conditions := describe_values(column)).categories.size > 1:
            labels[str(name)] = conditions
    return labels


def describe_values(column: pd.Series) -> pd.Categorical:
    """Return each row's value as a condition on the column."""
    codes, values = pd.factorize(column, sort=True)
    texts = values.tolist()
    if column.dtype.kind == "f":
        texts = [repr(value + 0.0).removesuffix(".0") for value in texts]
    conditions = [*(f"{column.name} = {text}" for text in texts), f"{column.name} is missing"]
    codes = np.where(codes < 0, len(values), codes)
    categories: Any = pd.Index(conditions)
    return pd.Categorical.from_codes(codes, categories).remove_unused_categories()


def find_failing_labels(
    labels: dict[str, pd.Categorical],
    sides: Ints,
    target: float,
    dispersion: float,
    weights: Floats | None = None,
) -> list[Candidate]:
    """Return a candidate for each column with labels covered less than the target and the rest."""
    row_weights = np.ones(len(sides)) if weights is None else weights
    label_counts = {name: min(len(each.categories), MAX_LABELS) for name, each in labels.items()}
    candidates = []
    for name, conditions in labels.items():
        rows = np.bincount(conditions.codes)
        totals = np.bincount(conditions.codes, row_weights)
        hit_weights = np.bincount(conditions.codes, row_weights * (sides == 0))
        # Kish's effective sample size of each label is its total weight over this unit.
        units = dispersion * np.bincount(conditions.codes, row_weights**2) / totals
        level = _FALSE_ALARM_RATE * label_counts[name] / sum(label_counts.values())
        is_failing = _test_labels(hit_weights / units, totals / units, target, level)
        # Each value of `coverage_by` needs its own calibration rows.
        label_column = name if len(rows) <= MAX_LABELS or np.median(rows) >= 50 else None
        excess_misses = totals * target / 100 - hit_weights
        members: list[tuple[Shortfall, Ints]] = []
        for code in sorted(
            np.flatnonzero(is_failing).tolist(), key=lambda code: -excess_misses[code]
        ):
            indices = np.flatnonzero(conditions.codes == code)
            count = MissCounts.from_rows(sides, indices, dispersion, weights)
            members.append((Segment(count, conditions.categories[code], label_column), indices))
            if len(members) == MAX_LABELS:
                break
        if members:
            candidates.append(Candidate(members, _PENALTY))
    return candidates


def count_by_label(
    conditions: pd.Categorical, sides: Ints, dispersion: float, weights: Floats | None = None
) -> dict[str, MissCounts]:
    """Return the misses of each label."""
    groups = pd.Series(sides).groupby(pd.Series(conditions), observed=True)
    return {
        str(name): MissCounts.from_rows(sides, part.index.to_numpy(), dispersion, weights)
        for name, part in groups
    }


def _has_few_integers(column: pd.Series) -> bool:
    # The first rows rule out nearly every continuous column.
    if column.iloc[:1000].nunique() > MAX_LABELS:
        return False
    return column.nunique() <= MAX_LABELS and not (column.dropna() % 1).any()


def _test_labels(hits: Floats, rows: Floats, target: float, level: float) -> Bools:
    """Return which labels of one column fail, at the family-wise significance `level`.

    A label must be below the target by a binomial test. It must also be below the other labels, by
    Fisher's mid-p test or, where several fail, by a χ² test of the whole column.
    """
    rates, pooled_rate, label_count = hits / rows, hits.sum() / rows.sum(), len(rows)
    misses, rows = np.round(rows - hits), np.round(rows)
    is_below_target = binom.sf(misses - 1, rows, 1 - target / 100) < level / label_count
    if not is_below_target.any() or pooled_rate == 0:
        return np.zeros(label_count, bool)
    is_far_below = 100 * rates < target - 2 * compute_tolerance(target)
    levels = np.where(is_far_below, _RELAXED_SIGNIFICANCE, level) / label_count
    tails = hypergeom.sf([misses - 1, misses], rows.sum(), misses.sum(), rows)
    is_below_rest = tails.mean(axis=0) < levels
    statistic = rows @ (rates - pooled_rate) ** 2 / (pooled_rate * (1 - pooled_rate))
    is_heterogeneous = chi2.sf(statistic, label_count - 1) < level
    is_below_rest |= is_heterogeneous & is_far_below & (rates < pooled_rate)
    return is_below_target & is_below_rest
