"""The commands that an audit advises, for the shell or for Python."""

import shlex
from dataclasses import dataclass, field
from datetime import date
from typing import Any

DEFAULT_ALPHA = 0.1


@dataclass(frozen=True)
class Step:
    """An instruction, and the command that carries it out."""

    text: str
    command: str | None = None


@dataclass(frozen=True)
class Source:
    """What was audited and with which options, so that an advised command can repeat them.

    Attributes
    ----------
    target : the target's name.
    alpha : the level that was given, or None if it was assumed.
    time : the time column's name.
    weight : the weight column's name, or that of the argument in a call from Python.
    combinable_columns : the failing columns with enough rows to share `coverage_by` with others.
    feature_columns : the columns that a new model could use.
    output_columns : the columns that a model wrote, which a new model must not use.
    file : the table's path, or None for a call from Python.
    parse_options : the arguments that any command needs to parse the file.
    column_options : the --drop and --category arguments.
    audit_options : the remaining arguments of the audit, in the syntax of its interface.
    """

    target: str
    alpha: float | None = None
    time: str | None = None
    weight: str | None = None
    combinable_columns: tuple[str, ...] = ()
    feature_columns: tuple[str, ...] = ()
    output_columns: tuple[str, ...] = ()
    file: str | None = None
    parse_options: tuple[str, ...] = ()
    column_options: tuple[str, ...] = ()
    audit_options: tuple[str, ...] = ()
    day: date = field(default_factory=date.today)


def advise_audit(source: Source, text: str, alpha: float) -> list[Step]:
    """Return the step that repeats the audit at another `alpha`."""
    if source.file is None:
        return [Step(text, f"audit(X, y, {', '.join(source.audit_options)}, alpha={alpha:g})")]
    arguments = [*_list_table_arguments(source, source.file), *source.audit_options]
    return [Step(text, shlex.join(["evenband", "audit", *arguments, "--alpha", f"{alpha:g}"]))]


def advise_fit(source: Source, text: str, coverage_by: tuple[str, ...] = ()) -> list[Step]:
    """Return the step that fits a new model. It has a guarantee for the columns `coverage_by`."""
    options: dict[str, Any] = {
        "alpha": source.alpha,
        "time": source.time,
        "coverage_by": list(coverage_by) if len(coverage_by) > 1 else next(iter(coverage_by), None),
    }
    options = {name: value for name, value in options.items() if value is not None}
    if source.file is None:
        if source.weight:
            options["time"] = False
        if source.alpha == DEFAULT_ALPHA:
            del options["alpha"]
        keywords = ", ".join(f"{name}={value!r}" for name, value in options.items())
        features = (
            f"X.drop(columns={list(source.output_columns)})" if source.output_columns else "X"
        )
        return [Step(text, f"IntervalRegressor({keywords}).fit({features}, {_format_y(source)})")]

    text += " MODEL is the directory to save it in."
    if source.feature_columns:
        text += " The command fits the audited rows: a table with your training rows too is better."
        arguments = _list_table_arguments(source, source.file)
        arguments += [word for name in source.output_columns for word in ("--drop", name)]
    else:
        text += " TABLE is your training table."
        arguments = ["TABLE", "--target", source.target]
    for name, value in options.items():
        for item in value if isinstance(value, list) else [value]:
            arguments += [f"--{name.replace('_', '-')}", str(item)]
    if source.weight:
        # A forecast cannot use weights.
        arguments += ["--weight", source.weight, "--no-time"]
    return [Step(text, shlex.join(["evenband", "fit", *arguments, "--out", "MODEL"]))]


def advise_model_action(source: Source, text: str, action: str) -> list[Step]:
    """Return the step that runs "update", "calibrate" or "total" on the audited model.

    The first two need an evenband model, so a second step fits one.
    """
    is_total = action == "total"
    # Only `total` takes a level. The other two use the model's.
    alpha = source.alpha if is_total else None
    if source.file is None:
        keyword = "" if alpha is None else f", alpha={alpha}"
        command = (
            f"model.predict_total(X{keyword})"
            if is_total
            else f"model.{action}(X, {_format_y(source)})"
        )
        text += " Here, model is the IntervalRegressor that made these bounds."
    else:
        arguments = [] if is_total else ["--target", source.target]
        arguments += [*source.parse_options, *([] if alpha is None else ["--alpha", str(alpha)])]
        arguments += ["--weight", source.weight] if source.weight and not is_total else []
        command = shlex.join(["evenband", action, "MODEL", source.file, *arguments])
        text += " MODEL is the directory of the evenband model that made these bounds."
    fallback = advise_fit(source, "If another library made them, fit an evenband model.")
    return [Step(text, command), *fallback]


def _format_y(source: Source) -> str:
    return f"y, sample_weight={source.weight}" if source.weight else "y"


def _list_table_arguments(source: Source, file: str) -> list[str]:
    return [file, "--target", source.target, *source.parse_options, *source.column_options]
