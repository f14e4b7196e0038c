"""`evenband forecast`: from a history or a saved model to the forecast table."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from evenband.commands.output import (
    check_output_path,
    print_line,
    print_table_summary,
    show_progress_bar,
)
from evenband.commands.project import resolve_recipe
from evenband.decisions.answers import split_levels
from evenband.decisions.forecasts import compute_forecast, compute_horizon_totals
from evenband.errors import EvenbandError
from evenband.estimator import IntervalRegressor, load
from evenband.features.inference import infer_content_type
from evenband.features.reading import (
    LabelledFile,
    LabelledTable,
    TableFile,
    get_excluded_rows,
    warn_excluded_rows,
)
from evenband.features.wide import LongTable, reshape_to_long
from evenband.forecasting.future import FutureRows, build_future_rows, format_range
from evenband.forecasting.model import get_forecast
from evenband.forecasting.regression.schema import find_series, find_time
from evenband.io.atomic import replace_file
from evenband.io.cells import is_text
from evenband.io.limits import FORECAST_LIMIT
from evenband.io.names import normalize_name
from evenband.io.structure import TableStream, TextFormat
from evenband.io.writers import require_format, write_delimited, write_table
from evenband.models.interface import IntervalModel
from evenband.models.multi_target import get_target_models
from evenband.persistence.directory import require_replaceable
from evenband.reporting.forecast_verdict import judge_forecast

_FILE_OPTIONS = ("path", "sheet", "encoding", "decimal", "dates")
# Digits with a leading zero, or more of them than a float holds.
_CODE_PATTERN = r"0\d{2,}|\d{16,}"
_OPTION_NAMES = {"bounds": "--min or --max", "random_state": "--seed"}


@dataclass(frozen=True)
class ForecastOptions:
    """What to forecast, and where to write it. With `is_total`, the horizon is summed."""

    horizon: int
    alpha: float | None
    quantiles: str
    is_total: bool
    future_path: Path | None
    output_path: Path | None
    report_path: Path | None
    model_path: Path | None


@dataclass(frozen=True)
class _Dialect:
    """The separator, encoding and decimal mark of the input, which the output keeps."""

    text_format: TextFormat | None = None
    decimal: str = "."


def write_forecast(
    read_options: dict[str, Any],
    parameters: dict[str, Any],
    trusted: list[str],
    options: ForecastOptions,
) -> None:
    """Write the forecast of a saved model, or of `IntervalRegressor(**parameters)` on a table.

    A parameter that is None or false keeps the estimator's default.
    """
    parameters = {name: value for name, value in parameters.items() if value}
    source = Path(read_options["path"])
    _validate_options(options, source)
    file_options = {key: read_options[key] for key in _FILE_OPTIONS if key in read_options}
    # Standard output is reserved for the table, unless that goes to a file.
    with redirect_stdout(sys.stderr) if options.output_path is None else nullcontext():
        if source.is_dir():
            _reject_fit_options(read_options | parameters, source)
            regressor, dialect = load(source, trusted), _Dialect()
        else:
            if options.alpha is not None:
                parameters["alpha"] = options.alpha
            regressor, dialect = _fit_history(read_options, file_options, parameters)
            # These describe the history's file alone.
            file_options.pop("sheet", None)
        model, covariates = regressor.model_, None
        if options.future_path is not None:
            future_file = TableFile.model_validate(file_options | {"path": options.future_path})
            covariates = _read_covariates(future_file, model)
        future = build_future_rows(model, options.horizon, covariates)
        alpha = regressor.alpha if options.alpha is None else options.alpha
        compute = compute_horizon_totals if options.is_total else compute_forecast
        result = _convert_days(compute(model, future, alpha, options.quantiles))
        _print_summary(model, future)
        if options.model_path is not None:
            regressor.save(options.model_path)
            print_line(f"Saved the model in {options.model_path}.")
        if options.report_path is not None:
            _write_report(model, future, alpha, options.report_path)
            print_line(f"Wrote the report to {options.report_path}.")

    # The output has the input's separator, but none of its rows. Labels are not typed as numbers.
    template = TableStream([], iter([]), text_format=dialect.text_format)
    if options.output_path is None:
        write_delimited([result], sys.stdout.buffer, template, dialect.decimal)
        sys.stdout.flush()
        return
    if options.output_path.suffix.lower() == ".xlsx":
        template.text_format = None
    write_table([result], options.output_path, template, dialect.decimal)
    print_line(f"Wrote {len(result):,} rows to {options.output_path}.")


def _validate_options(options: ForecastOptions, source: Path) -> None:
    """Reject bad levels and output paths before the model is fitted."""
    if not all(0 < level < 1 for level in split_levels(options.quantiles)):
        raise EvenbandError(f"--quantiles is {options.quantiles!r}; give levels such as 0.5,0.95.")
    outputs = [options.output_path, options.report_path, options.model_path]
    resolved = [path.resolve() for path in outputs if path is not None]
    if len(set(resolved)) < len(resolved):
        raise EvenbandError("--out, --report and --save must name different paths.")
    if options.future_path is not None and not options.future_path.exists():
        raise EvenbandError(f"--future is {options.future_path}, which does not exist.")
    if options.output_path is not None:
        require_format(options.output_path)
    for option, path in (("--out", options.output_path), ("--report", options.report_path)):
        if path is not None:
            for input_path in (source, options.future_path or source):
                check_output_path(path, input_path, option)
    if options.model_path is not None:
        require_replaceable(options.model_path)


def _reject_fit_options(given: dict[str, Any], source: Path) -> None:
    if names := [name for name in given if name not in _FILE_OPTIONS]:
        option = _OPTION_NAMES.get(names[0], f"--{names[0].replace('_', '-')}")
        raise EvenbandError(
            f"{option} applies only to a table, and {source} is a directory. Leave it out, or give "
            "the history's file to fit again."
        )


def _fit_history(
    read_options: dict[str, Any], file_options: dict[str, Any], parameters: dict[str, Any]
) -> tuple[IntervalRegressor, _Dialect]:
    """Fit a model on a long or wide table, and print how the table was read."""
    file, target = TableFile(**file_options), read_options.get("target")
    time, series = parameters.get("time"), parameters.get("series", ())
    stream = file.open([name for name in (target, time, *series) if name])
    long = reshape_to_long(file.read_all_chunks(stream, FORECAST_LIMIT), target, time, series)
    long = replace(long, time=time or long.time, series=tuple(series) or long.series)
    table = _parse_history(
        LabelledFile.model_validate(read_options | {"target": long.target}), stream, long
    )
    table.require_features()
    print_table_summary(table, long.target)
    if long.description:
        print_line(long.description)
    if long.time is None and "date" not in table.schema.kinds:
        raise EvenbandError(f"{file.path.name} has no column of dates. Name the time with --time.")
    # The order of the rows must not affect the model, so that every layout agrees.
    features = table.features.reset_index(drop=True)
    order = features.sort_values(features.columns.tolist(), kind="stable").index.to_numpy()
    features = features.iloc[order].reset_index(drop=True)

    method_name = parameters.get("method", "auto").strip().lower()
    roles: dict[str, Any] = {"time": long.time, "series": list(long.series) or None}
    regressor = IntervalRegressor(**parameters | resolve_recipe(method_name) | roles)
    with show_progress_bar(f"Fitting {method_name}"):
        regressor.fit(features, pd.Series(table.y[order], name=long.target))
    if (forecast := get_forecast(regressor.model_)) is not None:
        for line in forecast.get_summary_lines():
            print_line(line)
    return regressor, _Dialect(stream.text_format, table.parse_options.decimal or ".")


def _parse_history(file: LabelledFile, stream: TableStream, long: LongTable) -> LabelledTable:
    """Parse the cells with series columns as categories, so that a label 007 stays as written."""
    # The order of the columns must not affect the model, so that every layout agrees.
    types = [infer_content_type(column) for _, column in long.cells.items()]
    is_time = (np.array(types) == "date") | (long.cells.columns == long.time)
    cells = long.cells.iloc[:, np.argsort(~is_time, kind="stable")]

    def parse(labels: Sequence[str]) -> LabelledTable:
        rows = replace(stream, names=cells.columns.tolist(), chunks=iter([cells]), row_count=None)
        keep = [name for name in (long.time, *long.series) if name]
        labelled = file.model_copy(update={"category": (*file.category, *labels)})
        return labelled.read(FORECAST_LIMIT, keep=keep, cells=rows, time=long.time)

    other_roles = {normalize_name(name) for name in (long.target, long.time, *file.drop)}
    labels = [
        str(name)
        for (name, column), content_type in zip(long.cells.items(), types, strict=True)
        if content_type == "number"
        and normalize_name(name) not in other_roles
        and is_text(column)
        and column.str.fullmatch(_CODE_PATTERN).any()
    ]
    table = parse([*labels, *long.series])
    features = table.features
    if not long.series and (time := long.time if long.time in features else find_time(features)):
        series = find_series(features, time, None)
        if numeric := [name for name in series if features[name].dtype.kind == "f"]:
            return parse([*labels, *numeric])
    return table


def _read_covariates(file: TableFile, model: IntervalModel) -> pd.DataFrame:
    stream = file.open(model.pipeline.file_names)
    cells = file.read_all_chunks(stream, FORECAST_LIMIT)
    warn_excluded_rows(get_excluded_rows(stream))
    return file.infer_parse_options(stream, cells).attach(cells)


def _convert_days(result: pd.DataFrame) -> pd.DataFrame:
    """Return times that are all at midnight as dates, which a workbook shows with no clock."""
    for name, column in result.select_dtypes("datetime").items():
        if (column == column.dt.normalize()).all():
            result[name] = column.dt.date
    return result


def _print_summary(model: IntervalModel, future: FutureRows) -> None:
    print_line(f"Forecast {len(future.series):,} series for {format_range(future)}.")
    for line in future.warnings:
        print_line(line)
    for name, each in (models := get_target_models(model)).items():
        verdict = judge_forecast(each, future)
        prefix = f"{name}: " if len(models) > 1 else ""
        for line in (f"{verdict.headline} {verdict.evidence}", verdict.comparison, *verdict.notes):
            print_line(prefix + line)


def _write_report(model: IntervalModel, future: FutureRows, alpha: float, path: Path) -> None:
    from evenband.reporting.forecast_data import ForecastData
    from evenband.reporting.forecast_page import render_forecast_page

    page = render_forecast_page(ForecastData(model, future, alpha))
    with replace_file(path) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")
