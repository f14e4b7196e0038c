"""`evenband update` and `evenband calibrate`. Each replaces a saved model atomically."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import Any

import pandas as pd

from evenband.commands.fit import compute_metrics, format_calibration_unit, register_model
from evenband.commands.output import print_line
from evenband.commands.targets import join_targets
from evenband.errors import EvenbandError
from evenband.estimator import IntervalRegressor, load
from evenband.features.parse_options import ParseOptions
from evenband.features.pipeline import get_column
from evenband.features.reading import LabelledFile
from evenband.features.weights import parse_weight_cells
from evenband.forecasting.model import get_forecast
from evenband.forecasting.state import UpdateCounts
from evenband.io.atomic import lock_directory
from evenband.io.limits import FIT_LIMIT
from evenband.io.names import find_column_indices
from evenband.models.multi_target import get_target_models
from evenband.persistence.directory import require_replaceable
from evenband.tracking import store


def update_model(
    model_directory: Path,
    trusted: list[str],
    read_options: dict[str, Any],
    registered_name: str | None,
) -> None:
    """Update a saved model with a table's actuals, and print the coverage of its intervals."""
    with _load_locked(model_directory, trusted, registered_name) as regressor:
        previous = _get_update_counts(regressor)
        regressor.update(*_read_actuals(regressor, read_options))
        differences = {
            key: count - vars(previous)[key]
            for key, count in vars(_get_update_counts(regressor)).items()
        }
        regressor.save(model_directory)
        counts, metrics = UpdateCounts(**differences), {"actuals": float(differences["new"])}

        print_line(f"Took in {counts.new:,} new actuals. Saved in {model_directory}.")
        if counts.repeated:
            print_line(f"Left out {counts.repeated:,} that the model already had.")
        if counts.corrected:
            print_line(f"Replaced {counts.corrected:,} that the model had with another value.")
        if counts.evaluated:
            metrics["coverage"] = 100 * (1 - (counts.below + counts.above) / counts.evaluated)
            print_line(_format_coverage("Their intervals", counts))
            if previous.evaluated:
                print_line(
                    _format_coverage("Over all updates, intervals", _get_update_counts(regressor))
                )
        if registered_name is not None:
            register_model(regressor.model_, registered_name, metrics)


def calibrate_model(
    model_directory: Path,
    trusted: list[str],
    read_options: dict[str, Any],
    groups: str | None,
    registered_name: str | None,
    weight: str | None = None,
) -> None:
    """Replace a saved model's calibration rows with those of a table."""
    with _load_locked(model_directory, trusted, registered_name) as regressor:
        previous = regressor.n_calibration_
        cells, y = _read_actuals(regressor, read_options, groups, weight)
        labels, weights = None, None
        if weight is not None:
            parse_options = regressor.model_.pipeline.parse_options
            weights = parse_weight_cells(get_column(cells, weight), parse_options)
        if groups is not None:
            column = cells.iloc[:, find_column_indices([groups], list(cells.columns))[0]]
            labels = column.mask(column == "")
        regressor.calibrate(cells, y, weights, groups=labels).save(model_directory)
        unit = format_calibration_unit(groups, weight)
        print_line(
            f"Calibrated on {regressor.n_calibration_:,} {unit}, instead of {previous:,}. "
            f"Saved in {model_directory}."
        )
        if registered_name is not None:
            register_model(regressor.model_, registered_name, compute_metrics(regressor.model_))


@contextmanager
def _load_locked(
    model_directory: Path, trusted: list[str], registered_name: str | None
) -> Iterator[IntervalRegressor]:
    """Load a model, and hold its directory's write lock until the block ends."""
    if registered_name is not None:
        store.validate_model_name(registered_name)
    if not model_directory.is_dir():
        raise EvenbandError(f"There is no model at {model_directory}.")
    with lock_directory(model_directory):
        regressor = load(model_directory, trusted)
        require_replaceable(model_directory)
        yield regressor


def _read_actuals(
    regressor: IntervalRegressor, read_options: dict[str, Any], *role_columns: str | None
) -> tuple[pd.DataFrame, Any]:
    model = regressor.model_
    target, *other_targets = get_target_models(model)
    if other_targets and "target" in read_options:
        raise EvenbandError("The model has several targets, which --target cannot rename.")
    if (target := read_options.get("target", target)) is None:
        raise EvenbandError("The model has no stored target name. Give --target.")
    file = LabelledFile.model_validate(read_options | {"target": str(target)})
    expected_names = [*model.pipeline.file_names, *filter(None, role_columns)]
    expected_names += map(str, other_targets)
    cells, y = file.read_actuals(FIT_LIMIT, expected_names, model.pipeline.parse_options)
    columns = [get_column(cells, str(name)) for name in other_targets]
    first = pd.Series(y, cells.index, name=target)
    return cells, join_targets(first, other_targets, columns, ParseOptions.from_frame(cells))


def _get_update_counts(regressor: IntervalRegressor) -> UpdateCounts:
    """Return the counts, summed over the targets."""
    forecasts = filter(None, map(get_forecast, get_target_models(regressor.model_).values()))
    counts = (astuple(forecast.update_counts) for forecast in forecasts)
    return UpdateCounts(*map(sum, zip(*counts, strict=True)))


def _format_coverage(subject: str, counts: UpdateCounts) -> str:
    coverage = 1 - (counts.below + counts.above) / counts.evaluated
    return (
        f"{subject} covered {coverage:.1%} of {counts.evaluated:,} actuals: "
        f"{counts.below:,} fell below and {counts.above:,} above."
    )
