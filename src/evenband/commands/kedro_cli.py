"""`kedro run` for this project: `PoolRunner` by default, and one-line errors."""

import traceback
from typing import Any

import click
from kedro.config import MissingConfigException
from kedro.framework.cli.project import run as kedro_run
from kedro.io import DatasetError
from kedro.utils import load_obj

from evenband.commands.options import reject_repeated_options
from evenband.core.startup import configure_garbage_collection
from evenband.errors import EvenbandError, format_error


class _StrictCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        reject_repeated_options(self, args)
        return super().parse_args(ctx, args)


@click.group(name="evenband")
def cli() -> None:
    """Regression prediction intervals that cover evenly."""


@cli.command(cls=_StrictCommand, params=list(kedro_run.params))
@click.pass_context
def run(context: click.Context, /, **options: Any) -> None:
    """Run a pipeline on every core, reusing the stored results that are still valid."""
    configure_garbage_collection()
    options["runner"] = options["runner"] or "evenband.runner.PoolRunner"
    if options["pipeline"] and not options["pipelines"]:
        # Kedro accepts --pipeline only with a warning.
        options |= {"pipeline": None, "pipelines": [options["pipeline"]]}
    try:
        _require_runner(options["runner"])
        context.invoke(kedro_run, **options)
    except (ValueError, MissingConfigException, DatasetError, OSError) as error:
        is_evenband_error = isinstance(error, EvenbandError)
        if isinstance(error, ValueError) and not (is_evenband_error or _is_raised_by_kedro(error)):
            raise
        message = str(error) if is_evenband_error else " ".join(format_error(error).split())
        if isinstance(error, DatasetError | OSError):
            message += ". Finished nodes are stored: run again to resume."
        click.secho(f"Error: {message}", fg="red", err=True)
        context.exit(1)


def _require_runner(name: str) -> None:
    try:
        load_obj(name, "kedro.runner")
    except (ImportError, AttributeError):
        raise EvenbandError(
            f"Unknown runner {name!r}. Try evenband.runner.DaskRunner or SequentialRunner."
        ) from None


def _is_raised_by_kedro(error: Exception) -> bool:
    """Return whether Kedro raised `error`, as for an unknown node, tag or pipeline."""
    *_, (frame, _line) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals["__name__"].startswith("kedro.")
