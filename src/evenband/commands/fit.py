"""`evenband fit`."""

import shlex
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow

from evenband.commands.output import print_line, print_table_summary, show_progress_bar
from evenband.commands.project import resolve_recipe
from evenband.commands.targets import join_targets
from evenband.conformal.rank import compute_coverage_range, get_min_calibration_size
from evenband.decisions.attribution import describe_importance
from evenband.estimator import IntervalRegressor
from evenband.evaluation.metrics import compute_interval_score, describe_single_value_intervals
from evenband.features.labels import parse_labels
from evenband.features.reading import LabelledFile
from evenband.features.weights import parse_weight_cells
from evenband.forecasting.model import get_exchangeable_model, get_forecast
from evenband.io.cells import raise_cell_error
from evenband.io.limits import FIT_LIMIT
from evenband.io.names import format_names
from evenband.models.interface import IntervalModel, describe_groups, find_small_groups
from evenband.models.multi_target import MultiTargetModel, get_target_models
from evenband.models.options import Options
from evenband.persistence.directory import require_replaceable
from evenband.tracking import store, user_model


def fit_table(
    read_options: dict[str, Any],
    parameters: dict[str, Any],
    groups: str | None,
    output_path: Path,
    registered_name: str | None,
    weight: str | None = None,
) -> None:
    """Fit `IntervalRegressor(**parameters)` on a table, save it, and print a summary."""
    require_replaceable(output_path)
    if registered_name is not None:
        store.validate_model_name(registered_name)
    method_name = parameters["method"].strip().lower()
    recipe_parameters = resolve_recipe(method_name)
    if parameters["time"]:
        # An explicit --time overrides the recipe's `forecast: false`.
        recipe_parameters.pop("time", None)
    parameters = parameters | recipe_parameters
    target, *other_targets = read_options["target"]
    drop = (*read_options.get("drop", ()), *other_targets)
    file = LabelledFile.model_validate(read_options | {"target": target, "drop": drop})
    group_columns = [groups] if groups else []
    coverage_columns = Options(coverage_by=parameters["coverage_by"]).coverage_columns
    role_columns = [*coverage_columns, parameters["time"], *(parameters["series"] or ())]
    # With a time column, groups recur in later rows, so the group column stays a feature.
    if not parameters["time"] and groups not in role_columns:
        file = file.model_copy(update={"drop": (*file.drop, *group_columns)})
    if weight and weight not in role_columns:
        file = file.model_copy(update={"drop": (*file.drop, weight)})
    extra_columns = [*group_columns, *other_targets, *([weight] if weight else [])]
    keep = [str(column) for column in role_columns if column]
    table = file.read(FIT_LIMIT, extra_columns, keep, time=parameters["time"])
    weights = parse_weight_cells(table.extra.pop(), table.parse_options) if weight else None
    table.require_features()
    # Release the memory of the file's text before training.
    pyarrow.default_memory_pool().release_unused()

    regressor = IntervalRegressor(**parameters)
    y = pd.Series(table.y, table.features.index, name=target)
    y = join_targets(y, other_targets, table.extra[len(group_columns) :], table.parse_options)
    with show_progress_bar(f"Fitting {method_name}"):
        group_ids = _encode_groups(table.extra[0]) if groups else None
        regressor.fit(table.features, y, weights, groups=group_ids)
    regressor.save(output_path)

    model, metrics = regressor.model_, compute_metrics(regressor.model_)
    print_table_summary(table, file.target)
    unit = format_calibration_unit(groups, weight)
    print_line(
        f"Trained {method_name} on {_count_training_rows(model):,} rows, and calibrated on "
        f"{regressor.n_calibration_:,} {unit}."
    )
    print_line(_format_guarantee(model, weight))
    for line in describe_groups(model):
        print_line(line)
    for name, target_model in get_target_models(model).items():
        if other_targets:
            print_line(f"For {name}:")
        _print_model_summary(target_model, table.features)
    print_line(
        f"The mean width on the calibration rows is {_format_widths(model, metrics)}. "
        f"Saved in {output_path}."
    )
    if registered_name is not None:
        register_model(model, registered_name, metrics)


def _print_model_summary(model: IntervalModel, frame: pd.DataFrame) -> None:
    if (forecast := get_forecast(model)) is not None:
        for line in forecast.get_summary_lines():
            print_line(line)
    if small_groups := sorted(find_small_groups(model, frame, model.options.alpha)):
        min_size = get_min_calibration_size(model.options.alpha)
        print_line(
            f"Intervals are unbounded for {format_names(small_groups)}: "
            f"fewer than {min_size} calibration rows."
        )
    for line in describe_importance(model):
        print_line(line)
    assert model.reference is not None
    lower, upper = (
        get_exchangeable_model(model).predict(model.reference.frame).interval(model.options.alpha)
    )
    if notice := describe_single_value_intervals(lower, upper, model.reference.y):
        print_line(notice)


def format_calibration_unit(groups: str | None, weight: str | None) -> str:
    """Return the unit of `n_calibration_`, given the columns of --groups and --weight."""
    return ("groups" if groups else "rows") + (" in units of the maximum weight" if weight else "")


def compute_metrics(model: IntervalModel) -> dict[str, float]:
    """Return the metrics of a model on its sample of calibration rows."""
    metrics: dict[str, float] = {"calibration_rows": model.calibration_sizes[None]}
    if (reference := model.reference) is not None:
        alpha = model.options.alpha
        lower, upper = get_exchangeable_model(model).predict(reference.frame).interval(alpha)
        if isinstance(model, MultiTargetModel):
            widths = np.mean(upper - lower, axis=0).tolist()
            return metrics | {f"width_{i}": width for i, width in enumerate(widths)}
        metrics["width"] = float(np.mean(upper - lower))
        # With cv, the other folds have trained on these rows.
        if len(model.split_models) == 1:
            metrics["interval_score"] = compute_interval_score(
                lower, upper, reference.y, alpha
            ).mean()
    return metrics


def register_model(model: IntervalModel, registered_name: str, metrics: dict[str, float]) -> None:
    """Register the model in MLflow as the champion, and print the command that serves it."""
    version = user_model.register_model(model, registered_name, metrics, Path.cwd())
    uri = (
        ""
        if store.get_tracking_uri()
        else f"MLFLOW_TRACKING_URI={shlex.quote(store.get_local_uri(Path()))} "
    )
    print_line(f"Registered as version {version} of {registered_name}, its champion. To serve it:")
    print_line(
        f"  {uri}mlflow models serve -m models:/{registered_name}@champion --env-manager local"
    )


def _encode_groups(column: "pd.Series[Any]") -> Any:
    labels = parse_labels(column)
    if labels.isna().any():
        raise_cell_error(
            column.fillna(""),
            labels.isna(),
            "is a missing group ID. Fill it in, or delete the row.",
        )
    return labels.codes


def _format_widths(model: IntervalModel, metrics: dict[str, float]) -> str:
    if not isinstance(model, MultiTargetModel):
        return f"{metrics['width']:,.6g}"
    widths = (f"{metrics[f'width_{i}']:,.6g} for {name}" for i, name in enumerate(model.names))
    return ", and ".join(widths)


def _count_training_rows(model: IntervalModel) -> int:
    """With `cv`, each row trains every fold but one."""
    counts = [fold.training_row_count for fold in model.split_models]
    return sum(counts) // max(len(counts) - 1, 1)


def _format_guarantee(model: IntervalModel, weight: str | None) -> str:
    """Return a description of the coverage guarantee."""
    alpha, group_columns = (
        model.options.alpha,
        " and of ".join(map(str, model.options.coverage_columns)),
    )
    calibration_size = min(
        size for size in model.calibration_sizes.values() if size >= get_min_calibration_size(alpha)
    )
    low, high = compute_coverage_range(calibration_size, alpha)
    group_clause = f", within each value of {group_columns}" if group_columns else ""
    weight_clause = f", weighted by {weight}" if weight else ""
    forecast = get_forecast(next(iter(get_target_models(model).values())))
    period_clause = " from the same period" if forecast and forecast.time_column else ""
    joint_clause = ", for all targets at once" if isinstance(model, MultiTargetModel) else ""
    population = f"rows like these{period_clause}{weight_clause}{group_clause}{joint_clause}"
    if len(model.split_models) > 1:
        return (
            "With --cv the guarantee is weaker: coverage of at least about "
            f"{100 * max(1 - 2 * alpha, 0):g}% on {population}. In practice it is near "
            f"{100 * (1 - alpha):g}%, or above."
        )
    size_clause = " in the smallest" if group_columns else ""
    return (
        f"Guaranteed: coverage of at least {100 * (1 - alpha):g}% on average, on {population}. "
        f"With {calibration_size:,} calibration rows{size_clause}, it lies between {low:.1%} and "
        f"{high:.1%} for nine models in ten, or higher where many targets are equal."
    )
