"""The commands and their options."""

import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from evenband.commands.options import reject_repeated_options
from evenband.commands.project import add_source_directory
from evenband.core.startup import configure_garbage_collection
from evenband.errors import EvenbandError, format_error


class _CommandGroup(TyperGroup):
    """Applies the same validation and error handling to every command."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, arguments = super().resolve_command(ctx, args)
        reject_repeated_options(command, arguments)
        return name, command, arguments

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except EOFError as error:
            # Typer would treat it as the user's interrupt, and discard it.
            raise EvenbandError(f"A file or stream ended unexpectedly: {error!r}") from error


app = typer.Typer(
    cls=_CommandGroup,
    help="Regression prediction intervals that cover evenly.",
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _make_read_option(help_text: str, **settings: Any) -> Any:
    return Option(
        help=help_text, rich_help_panel="Reading the table", show_default=False, **settings
    )


def _make_bound_option(side: str) -> Any:
    help_text = f"The column of {side} bounds. Alone, it is a one-sided bound."
    return Option(help=help_text, metavar="COL", show_default=side)


def _prepare_trusted_imports(names: list[str] | None) -> list[str] | None:
    if names:
        add_source_directory()
    return names


Table = Annotated[Path, Argument(help="A CSV, TSV, Excel or Parquet file.", show_default=False)]
Target = Annotated[str, Option(help="The column to predict.", metavar="COL")]
Alpha = Annotated[float, Option(help="The miscoverage rate: 0.1 gives 90% intervals.")]
Seed = Annotated[int, Option(help="The random seed.", min=0)]
Drop = Annotated[
    list[str] | None, _make_read_option("A column to exclude. Repeatable.", metavar="COL")
]
Category = Annotated[
    list[str] | None, _make_read_option("A categorical column. Repeatable.", metavar="COL")
]
Sheet = Annotated[str | None, _make_read_option("The sheet, if several match.")]
Encoding = Annotated[
    str | None, _make_read_option("The encoding, if not UTF-8, UTF-16 or Windows-1252.")
]
Decimal = Annotated[
    Literal[".", ","] | None, _make_read_option("The decimal mark, if it is ambiguous.")
]
Dates = Annotated[
    Literal["dmy", "mdy"] | None, _make_read_option("The day and month order, if it is ambiguous.")
]
ModelDirectory = Annotated[
    Path, Argument(help="A model directory that fit saved.", show_default=False)
]
TargetOverride = Annotated[
    str | None, Option(help="The column of actuals, if not the one given to fit.", metavar="COL")
]
RegisteredName = Annotated[
    str | None, Option(help="Also register it in MLflow, as a new version.", metavar="NAME")
]
Trust = Annotated[
    list[str] | None,
    Option(
        help="A custom class or function that the model may import. Repeatable.",
        metavar="NAME",
        callback=_prepare_trusted_imports,
    ),
]
Output = Annotated[
    Path | None, Option(help="A .csv, .tsv, .xlsx or .parquet file. Otherwise CSV is printed.")
]
AlphaOverride = Annotated[float | None, Option(help="Override the model's miscoverage rate.")]
Groups = Annotated[
    str | None, Option(help="A column of group IDs for dependent rows.", metavar="COL")
]
Weight = Annotated[str | None, Option(help="A column of row weights.", metavar="COL")]
Frequency = Annotated[
    str | None, Option(help="Sum rows into periods: h, D, B, W, M, Q or Y.", metavar="FREQ")
]
AbsentPeriods = Annotated[
    Literal["zero", "missing"] | None,
    Option(help="What a period with no row means.", show_default="inferred"),
]
Holidays = Annotated[
    str | None, Option(help="Learn the holidays of a country, such as US or DE-BY.", metavar="CODE")
]
ExcludePeriods = Annotated[
    list[str] | None,
    Option(help="Leave out a range, such as 2020-03:2020-06. Repeatable.", metavar="FROM:TO"),
]


def _get_read_options(context: typer.Context) -> dict[str, Any]:
    """Return the options that specify how to read the table."""
    keys = ("target", "drop", "category", "sheet", "encoding", "decimal", "dates")
    options = {key: context.params[key] for key in keys if context.params.get(key)}
    return options | {"path": context.params["table"]}


@app.command()
def fit(
    context: typer.Context,
    table: Table,
    target: Annotated[list[str], Option(help="The column to predict. Repeatable.", metavar="COL")],
    out: Annotated[Path, Option(help="The directory to save the model in.", metavar="MODEL")],
    method: Annotated[
        str, Option(help="A method of docs/methods.md, or a recipe in conf/.")
    ] = "auto",
    alpha: Alpha = 0.1,
    seed: Seed = 0,
    coverage_by: Annotated[
        list[str] | None,
        Option(help="Guarantee coverage for each value of a column. Repeatable.", metavar="COL"),
    ] = None,
    groups: Groups = None,
    weight: Weight = None,
    time: Annotated[
        str | None, Option(help="The column that orders the rows, if not a date.", metavar="COL")
    ] = None,
    no_time: Annotated[bool, Option("--no-time", help="Ignore the order of rows in time.")] = False,
    series: Annotated[
        list[str] | None,
        Option(help="A column that identifies series. Repeatable.", metavar="COL"),
    ] = None,
    pretrained: Annotated[
        bool, Option("--pretrained", help="Add Chronos-2 to a forecast.")
    ] = False,
    freq: Frequency = None,
    absent_periods: AbsentPeriods = None,
    holidays: Holidays = None,
    exclude_periods: ExcludePeriods = None,
    cv: Annotated[int | None, Option(help="The number of cross-conformal folds.", min=2)] = None,
    min_target: Annotated[
        float | None, Option("--min", help="The minimum possible target.")
    ] = None,
    max_target: Annotated[
        float | None, Option("--max", help="The maximum possible target.")
    ] = None,
    device: Annotated[str, Option(help="The torch device, such as cuda.")] = "cpu",
    register: Annotated[
        str | None, Option(help="Also register it in MLflow, to serve.", metavar="NAME")
    ] = None,
    drop: Drop = None,
    category: Category = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    dates: Dates = None,
) -> None:
    """Fit and calibrate a model on a table, and save it."""
    from evenband.commands.fit import fit_table

    parameters = {
        "method": method,
        "alpha": alpha,
        "coverage_by": coverage_by[0] if coverage_by and len(coverage_by) == 1 else coverage_by,
        "bounds": None if min_target is None and max_target is None else (min_target, max_target),
        "time": False if no_time else time,
        "series": series,
        "pretrained": pretrained,
        "freq": freq,
        "absent_periods": absent_periods,
        "holidays": holidays,
        "exclude_periods": exclude_periods or None,
        "cv": cv,
        "device": device,
        "random_state": seed,
    }
    if no_time and time:
        raise EvenbandError("--time and --no-time are mutually exclusive. Give only one.")
    fit_table(_get_read_options(context), parameters, groups, out, register, weight)


@app.command()
def forecast(
    context: typer.Context,
    table: Annotated[
        Path,
        Argument(
            help="A long or wide table of the history, or a model directory.", metavar="SOURCE"
        ),
    ],
    horizon: Annotated[int, Option(help="The number of periods to forecast.", min=1)],
    target: Annotated[
        str | None, Option(help="The column to forecast. A wide table needs none.", metavar="COL")
    ] = None,
    out: Output = None,
    report: Annotated[Path | None, Option(help="Also write an HTML page.", metavar="FILE")] = None,
    save: Annotated[Path | None, Option(help="Also save the model.", metavar="MODEL")] = None,
    future: Annotated[
        Path | None, Option(help="A table of the covariates' future values.", metavar="TABLE")
    ] = None,
    quantiles: Annotated[
        str, Option(help="Add a quantile for each level, such as 0.5,0.95.", metavar="LEVELS")
    ] = "",
    is_total: Annotated[bool, Option("--total", help="Sum each series over the horizon.")] = False,
    alpha: Annotated[
        float | None, Option(help="The miscoverage rate.", show_default="0.1, or the model's")
    ] = None,
    time: Annotated[
        str | None, Option(help="The column that orders the rows, if not a date.", metavar="COL")
    ] = None,
    series: Annotated[
        list[str] | None,
        Option(help="A column that identifies series. Repeatable.", metavar="COL"),
    ] = None,
    freq: Frequency = None,
    absent_periods: AbsentPeriods = None,
    holidays: Holidays = None,
    exclude_periods: ExcludePeriods = None,
    pretrained: Annotated[bool, Option("--pretrained", help="Add Chronos-2.")] = False,
    method: Annotated[
        str | None, Option(help="A method of docs/methods.md.", show_default="auto")
    ] = None,
    min_target: Annotated[
        float | None, Option("--min", help="The minimum possible target.")
    ] = None,
    max_target: Annotated[
        float | None, Option("--max", help="The maximum possible target.")
    ] = None,
    seed: Seed = 0,
    trust: Trust = None,
    drop: Drop = None,
    category: Category = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    dates: Dates = None,
) -> None:
    """Forecast the next periods of each series, from a table or from a saved model."""
    from evenband.commands.forecast import ForecastOptions, write_forecast

    parameters = {
        "method": method,
        "bounds": None if min_target is None and max_target is None else (min_target, max_target),
        "time": time,
        "series": series,
        "freq": freq,
        "absent_periods": absent_periods,
        "holidays": holidays,
        "exclude_periods": exclude_periods,
        "pretrained": pretrained,
        "random_state": seed,
    }
    options = ForecastOptions(horizon, alpha, quantiles, is_total, future, out, report, save)
    write_forecast(_get_read_options(context), parameters, trust or [], options)


@app.command()
def predict(
    context: typer.Context,
    model: ModelDirectory,
    table: Table,
    out: Output = None,
    alpha: AlphaOverride = None,
    quantiles: Annotated[
        str, Option(help="Add a quantile for each level, such as 0.5,0.95.", metavar="LEVELS")
    ] = "",
    over: Annotated[
        str | None,
        Option(help="Add p_over: the probability of exceeding this.", metavar="VALUE_OR_COL"),
    ] = None,
    mean: Annotated[bool, Option("--mean", help="Add the mean, which can be summed.")] = False,
    notes: Annotated[
        bool, Option("--notes", help="Add notes on missing and out-of-range values.")
    ] = False,
    explain: Annotated[
        bool, Option("--explain", help="Add feature attributions of the width.")
    ] = False,
    trust: Trust = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    dates: Dates = None,
) -> None:
    """Add prediction, lower and upper to each row of a table."""
    from evenband.commands.predict import predict_table

    outputs: dict[str, Any] = {
        "quantiles": quantiles,
        "over": over,
        "mean": mean,
        "notes": notes,
        "explain": explain,
    }
    predict_table(model, trust or [], _get_read_options(context), alpha, out, **outputs)


@app.command()
def total(
    context: typer.Context,
    model: ModelDirectory,
    table: Table,
    by: Annotated[
        list[str] | None,
        Option(help="Give a total for each value of a column. Repeatable.", metavar="COL"),
    ] = None,
    out: Output = None,
    alpha: AlphaOverride = None,
    quantiles: Annotated[
        str, Option(help="Also give these quantiles, such as 0.5,0.95.", metavar="LEVELS")
    ] = "",
    trust: Trust = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    dates: Dates = None,
) -> None:
    """Predict the sum of the target over a table's rows, with an interval."""
    from evenband.commands.total import write_totals

    write_totals(model, trust or [], _get_read_options(context), by or [], alpha, quantiles, out)


@app.command()
def compare(
    context: typer.Context,
    table: Table,
    target: Target,
    methods: Annotated[
        str | None, Option(help="The methods, joined by +.", show_default="auto and a few others")
    ] = None,
    alpha: Alpha = 0.1,
    seeds: Annotated[
        int | None, Option(help="The number of seeds.", min=1, show_default="5, or 1 with --time")
    ] = None,
    groups: Annotated[
        str | None, Option(help="A column of group IDs. No group is split.", metavar="COL")
    ] = None,
    time: Annotated[
        str | None, Option(help="Predict the later rows from the earlier.", metavar="COL")
    ] = None,
    upload_models: Annotated[
        bool, Option("--upload-models", help="Also register the models in a remote MLflow store.")
    ] = False,
    drop: Drop = None,
    category: Category = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    dates: Dates = None,
) -> None:
    """Run the benchmark on a table, and write its report."""
    from evenband.commands.compare import compare_table

    compare_table(_get_read_options(context), methods, alpha, seeds, time, groups, upload_models)


@app.command()
def update(
    context: typer.Context,
    model: ModelDirectory,
    table: Table,
    target: TargetOverride = None,
    register: RegisteredName = None,
    trust: Trust = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    dates: Dates = None,
) -> None:
    """Update a saved model with new actuals, so that its intervals track them."""
    from evenband.commands.update import update_model

    update_model(model, trust or [], _get_read_options(context), register)


@app.command()
def calibrate(
    context: typer.Context,
    model: ModelDirectory,
    table: Table,
    target: TargetOverride = None,
    groups: Groups = None,
    weight: Weight = None,
    register: RegisteredName = None,
    trust: Trust = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    dates: Dates = None,
) -> None:
    """Replace a saved model's calibration rows with new held-out rows."""
    from evenband.commands.update import calibrate_model

    calibrate_model(model, trust or [], _get_read_options(context), groups, register, weight)


@app.command()
def audit(
    context: typer.Context,
    table: Table,
    target: Annotated[str, Option(help="The column of true values.", metavar="COL")],
    lower: Annotated[str | None, _make_bound_option("lower")] = None,
    upper: Annotated[str | None, _make_bound_option("upper")] = None,
    out: Annotated[Path, Option(help="The HTML file to write.")] = Path("audit.html"),
    alpha: Annotated[
        float | None, Option(help="The nominal miscoverage rate.", show_default="0.1")
    ] = None,
    time: Annotated[
        str | None, Option(help="The time column, to detect when coverage changed.", metavar="COL")
    ] = None,
    weight: Weight = None,
    check: Annotated[
        bool, Option("--check", help="Exit with status 3 if coverage is significantly too low.")
    ] = False,
    seed: Seed = 0,
    drop: Drop = None,
    category: Category = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    decimal: Decimal = None,
    dates: Dates = None,
) -> None:
    """Audit the coverage of intervals from any library, and recommend a next step."""
    from evenband.commands.audit import audit_table

    raise typer.Exit(
        audit_table(_get_read_options(context), lower, upper, alpha, seed, out, time, check, weight)
    )


@app.command(
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
    add_help_option=False,
)
def run(context: typer.Context) -> None:
    """Run the Kedro pipelines, with the options of kedro run."""
    from evenband.commands.run import run_pipelines

    run_pipelines(context.args)


@app.command()
def relocate() -> None:
    """Update the paths in data/mlflow.db, after the project's directory has moved."""
    from evenband.commands.relocate import relocate_store

    relocate_store()


def main(arguments: list[str] | None = None) -> None:
    """Run a command. Each input error or warning is printed as one line on standard error."""
    configure_garbage_collection()
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _print_diagnostic("Warning", message)
            exit_code = app(arguments or ["--help"], "evenband", standalone_mode=False)
    except BrokenPipeError:
        # The reader, such as `head`, closed the pipe. Prevent a second error at the final flush.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        exit_code = 141
    except (EvenbandError, OSError, MemoryError) as error:
        _print_diagnostic("Error", format_error(error))
        exit_code = 1
    except typer.TyperException as error:
        _print_diagnostic("Error", error.format_message())
        exit_code = 2
    sys.exit(exit_code or 0)


def _print_diagnostic(kind: str, message: object) -> None:
    print(f"{kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)
