"""The groups that `coverage_by` defines: each value of a column, or each bin of a numeric one."""

from collections.abc import Collection, Mapping
from itertools import pairwise

import numpy as np
import pandas as pd

from evenband.arrays import Floats, Ints
from evenband.conformal.calibrator import Labels
from evenband.conformal.rank import get_min_calibration_size
from evenband.conformal.splitting import choose_calibration_size
from evenband.errors import EvenbandError
from evenband.features.pipeline import FeaturePipeline, group_row_indices
from evenband.models.options import Options

CutPoints = dict[str, Floats]
"""The inclusive upper bounds of the bins of each numeric column that is cut, except the last."""

_MAX_UNCUT_VALUES, _MAX_BIN_COUNT = 24, 4


def get_coverage_names(options: Options, pipeline: FeaturePipeline) -> list[str]:
    """Return the distinct names of the columns of `coverage_by`."""
    return list(dict.fromkeys(map(pipeline.get_column_name, options.coverage_columns)))


def fit_cut_points(
    frame: pd.DataFrame,
    names: Collection[str],
    calibration_size: int,
    alpha: float,
    known_labels: Collection[str | None] = (),
) -> CutPoints:
    """Return the quantiles of each numeric column of `names` that has many values.

    A column is not cut if most of its rows already have one of the groups `known_labels`.
    """
    # Each bin needs a margin over the minimum, because its calibration size is random.
    bin_count = min(max(calibration_size // get_min_calibration_size(alpha / 3), 2), _MAX_BIN_COUNT)
    cut_points = {}
    for name in [name for name in names if _has_many_numbers(frame[name])]:
        groups = group_row_indices(frame[name]) if known_labels else {}
        known_count = sum(len(rows) for label, rows in groups.items() if label in known_labels)
        if 2 * known_count <= len(frame):
            values = _to_floats(frame[name])
            values = values[np.isfinite(values)]
            cuts = np.quantile(values, np.arange(1, bin_count) / bin_count, method="lower")
            # A cut at the maximum would leave the last bin empty.
            cut_points[name] = np.unique(cuts.clip(max=values[values < values.max()].max()))
    return cut_points


def group_rows(frame: pd.DataFrame, names: list[str], cut_points: Mapping[str, Floats]) -> Labels:
    """Return the row indices of each group. With several `names`, a label is `name=value`."""
    if frame.empty:
        return {}
    return {
        label if len(names) == 1 else f"{name}={label}": rows
        for name in names
        for label, rows in _group_column(frame[name], cut_points.get(name)).items()
    }


def find_strata(frame: pd.DataFrame, names: list[str], alpha: float) -> list[Ints]:
    """Return the sets of rows to split separately. Reject a column with too many labels.

    Only one uncut column is stratified. Rows that are stratified by one column are not
    exchangeable within the groups of another, and cut points depend on the split.
    """
    labelled = [name for name in names if not _has_many_numbers(frame[name])]
    if len(names) == 1 and labelled:
        return list(group_row_indices(frame[names[0]]).values())
    for name in labelled:
        if not has_large_groups(frame[name], alpha):
            raise EvenbandError(
                "coverage_by with several columns needs about "
                f"{_compute_min_group_size(len(frame), alpha)} rows for each value at alpha = "
                f"{alpha}, but {name!r} has {frame[name].nunique()} values in {len(frame)} rows. "
                "Choose a column with fewer values."
            )
    return []


def has_large_groups(column: pd.Series, alpha: float) -> bool:
    """Return whether most rows have a value that an unstratified split calibrates at `alpha`."""
    counts = np.array([*map(len, group_row_indices(column).values())])
    return 2 * counts[counts >= _compute_min_group_size(len(column), alpha)].sum() >= len(column)


def _compute_min_group_size(row_count: int, alpha: float) -> int:
    return get_min_calibration_size(alpha) * row_count // choose_calibration_size(row_count, alpha)


def _has_many_numbers(column: pd.Series) -> bool:
    return column.dtype.kind in "fiu" and column.nunique() > _MAX_UNCUT_VALUES


def _to_floats(column: pd.Series) -> Floats:
    return pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)


def _group_column(column: pd.Series, cuts: Floats | None) -> dict[str, Ints]:
    """Return the row indices of each label or non-empty bin. Missing values have the label ""."""
    if cuts is None:
        return group_row_indices(column)
    values = _to_floats(column)
    codes = np.where(np.isnan(values), len(cuts) + 1, cuts.searchsorted(values))
    groups = (np.flatnonzero(codes == code) for code in range(len(cuts) + 2))
    labels = [*_format_bins(cuts), ""]
    return {label: rows for label, rows in zip(labels, groups, strict=True) if len(rows)}


def _format_bins(cuts: Floats) -> list[str]:
    texts = [f"{cut:g}" for cut in cuts]
    if len(set(texts)) < len(texts):
        texts = [*map(str, cuts.tolist())]
    inner = [f"({low}, {high}]" for low, high in pairwise(["-inf", *texts])]
    return [*inner, f"({texts[-1]}, inf)"]
