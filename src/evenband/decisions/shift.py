"""A two-sample test of whether a batch of rows differs from the calibration rows.

Each column gets a chi-squared test. A ridge classifier, which also sees products of columns, is
trained on half of the rows, and the Mann-Whitney test is applied to its scores on the other half.
"""

from dataclasses import dataclass
from math import erfc

import numpy as np
import pandas as pd

from evenband.arrays import Bools, Floats, Ints
from evenband.core.randomness import create_generator
from evenband.decisions.reference import bin_column, get_reference
from evenband.errors import EvenbandError
from evenband.features.digests import digest_label
from evenband.forecasting.model import get_index_columns, is_forecast
from evenband.io.names import format_names
from evenband.models.interface import IntervalModel
from evenband.models.multi_target import get_target_models

MIN_BATCH_ROWS, MAX_BATCH_ROWS = 20, 2000
# Below 5%, since the chi-squared distribution only approximates that of small counts.
_SIGNIFICANCE_LEVEL = 0.04
# Values are pooled until both samples expect this many rows of each.
_MIN_EXPECTED_COUNT = 5
_MAX_INDICATOR_COLUMNS, _MAX_PRODUCT_COLUMNS = 40, 16
# A shift that is both certain and large enough to warn of unasked.
_CLEAR_P_VALUE, _CLEAR_AUC = 1e-4, 0.65


@dataclass(frozen=True)
class ShiftResult:
    """The result of `IntervalRegressor.detect_shift`.

    Attributes
    ----------
    is_shifted : whether the batch differs, with under 5% of false alarms.
    p_value : the p-value of the hypothesis that it does not.
    auc : how well a classifier separates the two sets of rows: 0.5 not at all, and 1 perfectly.
    columns : the columns that differ by themselves, from the most significant.
    """

    is_shifted: bool
    p_value: float
    auc: float
    columns: list[str]


def detect_shift(model: IntervalModel, frame: pd.DataFrame) -> ShiftResult:
    """Compare parsed rows with the model's sample of its calibration rows."""
    if len(frame) < MIN_BATCH_ROWS:
        raise EvenbandError(
            f"detect_shift requires {MIN_BATCH_ROWS} rows or more; got {len(frame)}."
        )
    model = next(iter(get_target_models(model).values()))
    reference, generator = get_reference(model), create_generator(model.options.seed, "shift")
    batch = frame.iloc[generator.permutation(len(frame))[:MAX_BATCH_ROWS]]
    is_new = np.arange(len(reference.y) + len(batch)) >= len(reference.y)
    min_count = _MIN_EXPECTED_COUNT / min(is_new.mean(), 1 - is_new.mean())
    codes = {
        name: _encode_values(reference.frame[name], batch[name], min_count)
        for name in _list_columns(model)
    }
    if not (codes := {name: values for name, values in codes.items() if values.any()}):
        return ShiftResult(False, 1.0, 0.5, [])
    # The rows of one group are no more evidence than one row.
    dispersion = 1.0 if model.error_summary is None else model.error_summary.group_size
    matrix = np.column_stack(list(codes.values()))
    p_values = len(codes) * _test_columns(matrix, is_new, dispersion)

    is_training = np.zeros(len(is_new), bool)
    for indices in (np.flatnonzero(is_new), np.flatnonzero(~is_new)):
        is_training[generator.permutation(indices)[::2]] = True
    scores = _classify_rows(matrix, is_new, is_training)
    auc, z = _compute_auc(scores, is_new[~is_training])
    p_value = min(1.0, 2 * min(p_values.min(), erfc(z / np.sqrt(2 * dispersion)) / 2))
    is_shifted = bool(p_value < _SIGNIFICANCE_LEVEL)
    ranked = pd.Series(p_values, list(codes)).sort_values(kind="stable")
    columns = ranked.index[(ranked < _SIGNIFICANCE_LEVEL) & is_shifted].tolist()
    return ShiftResult(is_shifted, float(p_value), auc, columns)


def describe_clear_shift(model: IntervalModel, frame: pd.DataFrame) -> str | None:
    """Return a warning with the remedy, if the parsed rows that get no forecast clearly differ."""
    model = next(iter(get_target_models(model).values()))
    frame = frame[~is_forecast(model, frame)]
    if model.reference is None or len(frame) < MIN_BATCH_ROWS:
        return None
    result = detect_shift(model, frame)
    if result.p_value >= _CLEAR_P_VALUE or result.auc < _CLEAR_AUC:
        return None
    location = f" in {format_names(result.columns)}" if result.columns else ""
    return (
        f"These rows differ from the calibration rows{location} (classifier AUC {result.auc:.2f}), "
        "so the guarantee may not hold for them. Get the targets of a few hundred such rows, and "
        "run `evenband calibrate` on those."
    )


def _list_columns(model: IntervalModel) -> list[str]:
    """Return the columns that the model uses, except the time and series of a forecast."""
    excluded = {*get_index_columns(model), *(model.pipeline.unused_columns or ())}
    if (statistics := model.split_models[0].statistics) is not None:
        # The reference rows' digests of free text match no new cell.
        excluded |= set(statistics.open_columns) - set(statistics.labels)
    return [name for name in model.pipeline.kinds if name not in excluded]


def _encode_values(reference: pd.Series, batch: pd.Series, min_count: float) -> Ints:
    """Return the code of each value's bin or label, with rare ones pooled, for both samples."""
    if reference.dtype.kind in "fiubmM":
        values = pd.concat([reference, batch], ignore_index=True)
        is_discrete = values.nunique() <= 8
        codes = (
            pd.factorize(values, sort=True)[0] + 1
            if is_discrete
            else bin_column(values, len(values))
        )
    else:
        # The reference rows have rare labels only as digests.
        codes, labels = pd.factorize(np.r_[reference.to_numpy(object), batch.to_numpy(object)])
        codes = (
            np.r_[pd.factorize(pd.Index([digest_label(str(each)) for each in labels]))[0], -1][
                codes
            ]
            + 1
        )
    counts = np.bincount(codes)
    is_rare = counts < min_count
    pooled_code = len(counts) if counts[is_rare].sum() >= min_count else counts.argmax()
    return np.unique(np.where(is_rare[codes], pooled_code, codes), return_inverse=True)[1]


def _test_columns(codes: Ints, is_new: Bools, dispersion: float) -> Floats:
    """Return the p-value of Pearson's test for each column of `codes`."""
    from scipy.special import chdtrc

    return chdtrc(codes.max(axis=0), _compute_statistics(codes, is_new) / dispersion)


def _compute_statistics(codes: Ints, is_new: Bools) -> Floats:
    rate, statistics = is_new.mean(), []
    for column in codes.T:
        excess, counts = np.bincount(column, is_new - rate), np.bincount(column)
        statistics.append(np.sum(excess**2 / counts.clip(1)) / (rate * (1 - rate)))
    return np.array(statistics)


def _classify_rows(codes: Ints, is_new: Bools, is_training: Bools) -> Floats:
    """Return the scores of the rows that are not `is_training`. A new row should score higher."""
    degrees = codes.max(axis=0)
    evidence = (
        _compute_statistics(codes[is_training], is_new[is_training]) - degrees
    ) / degrees**0.5
    order = np.argsort(-evidence, kind="stable")
    linear = (codes - codes.mean(axis=0)) / codes.std(axis=0)
    indicators = [
        codes[:, [j]] == np.arange(degrees[j] + 1) for j in order[:_MAX_INDICATOR_COLUMNS]
    ]
    top = linear[:, order[:_MAX_PRODUCT_COLUMNS]]
    first, second = np.triu_indices(top.shape[1])
    x = np.hstack([linear, *indicators, top[:, first] * top[:, second]])
    x = (x - x.mean(axis=0)) / x.std(axis=0).clip(1e-9)

    training, labels = x[is_training], is_new[is_training] - is_new[is_training].mean()
    z = training.T @ labels / np.sqrt(len(labels) * labels.var())
    # Features are scaled by their evidence, so that the many null ones are shrunk towards zero.
    scales = np.sqrt((z**2 - 2).clip(0.05))
    selected = np.argsort(-scales, kind="stable")[:300]
    training = training[:, selected] * scales[selected]
    gram = training.T @ training + len(labels) * np.eye(len(selected))
    return x[~is_training][:, selected] @ (
        scales[selected] * np.linalg.solve(gram, training.T @ labels)
    )


def _compute_auc(scores: Floats, is_new: Bools) -> tuple[float, float]:
    """Return the area under the ROC curve, and its Mann-Whitney z statistic."""
    ranks = pd.Series(scores).rank().to_numpy()
    new_count, old_count = is_new.sum(), (~is_new).sum()
    excess = ranks[is_new].sum() - new_count * ranks.mean()
    variance = new_count * old_count * ranks.var() / (len(ranks) - 1)
    return float(0.5 + excess / (new_count * old_count)), float(excess / np.sqrt(variance or 1))
