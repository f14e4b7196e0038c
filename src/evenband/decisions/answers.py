"""The columns that `evenband predict` and a served model add to rows."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd

from evenband.arrays import Floats
from evenband.decisions.attribution import describe_attributions, explain
from evenband.decisions.diagnostics import describe_novelty
from evenband.decisions.intervals import parse_levels, predict_columns
from evenband.decisions.means import predict_means
from evenband.decisions.multi_target import flatten_targets
from evenband.decisions.probabilities import predict_exceedance
from evenband.errors import EvenbandError
from evenband.features.parse_options import ParseOptions
from evenband.features.parsing import parse_numbers
from evenband.features.pipeline import get_column
from evenband.features.rows import as_vector
from evenband.models.interface import IntervalModel
from evenband.models.multi_target import MultiTargetModel

ANSWER_COLUMNS = ("prediction", "lower", "upper")
"""The columns that every answer has."""


def compute_answers(
    model: IntervalModel,
    cells: pd.DataFrame,
    parse_options: ParseOptions | None,
    alpha: float,
    quantiles: Sequence[float] | str,
    over: float | str | None,
    with_mean: bool,
    with_notes: bool,
    with_attributions: bool,
) -> pd.DataFrame:
    """Return `ANSWER_COLUMNS` and the requested ones. `IntervalRegressor.answer` describes them."""
    if isinstance(model, MultiTargetModel):
        options = quantiles, over, with_mean, with_notes, with_attributions
        level = model.adjust_alpha(alpha)
        tables = [compute_answers(m, cells, parse_options, level, *options) for m in model.models]
        return flatten_targets(pd.concat(tables, axis=1, keys=model.names))
    quantiles = split_levels(quantiles)
    levels = parse_levels(model, quantiles) if len(quantiles) else []
    frame = model.pipeline.parse_frame(cells, parse_options)
    values = predict_columns(model, frame, [alpha], levels, with_point=True)
    answers = pd.DataFrame(values, cells.index, [*ANSWER_COLUMNS, *(f"q{q}" for q in levels)])
    if over is not None:
        thresholds = _parse_thresholds(cells, over, parse_options)
        answers["p_over"] = predict_exceedance(model, frame, thresholds)
    if with_mean:
        answers["mean"] = predict_means(model, frame)
    if with_notes:
        answers["notes"] = pd.array(describe_novelty(model, frame), "str")
    if with_attributions:
        attributions = explain(model, frame, "width", alpha)
        answers["why"] = pd.array(describe_attributions(attributions), "str")
    return answers


def split_levels(levels: Sequence[float] | str) -> Sequence[float]:
    """Return the numbers in text such as "0.5,0.95". A sequence is returned unchanged."""
    if not isinstance(levels, str):
        return levels
    try:
        return [float(level) for level in re.findall(r"[^,;+\s]+", levels)]
    except ValueError:
        raise EvenbandError(
            f"The quantiles are {levels!r}; give levels such as 0.5,0.95."
        ) from None


def _parse_thresholds(
    cells: pd.DataFrame, over: float | str, options: ParseOptions | None
) -> Floats:
    """Return the number that `over` is, or else the numbers in the column that it names."""
    try:
        thresholds = np.full(len(cells), float(over))
    except ValueError:
        thresholds = parse_numbers(get_column(cells, str(over)), options or ParseOptions())
    return as_vector(thresholds, cells, "The threshold", infinite=True)
