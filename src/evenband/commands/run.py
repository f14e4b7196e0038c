"""`evenband run`: `kedro run`, in any directory."""

from collections.abc import Sequence
from typing import Any

import click
import typer

from evenband.commands.project import configure_kedro
from evenband.errors import EvenbandError


def run_pipelines(arguments: Sequence[str], parameters: dict[str, Any] | None = None) -> None:
    """Call `kedro run` with `arguments`. `parameters` replace its --params."""
    configure_kedro()
    from evenband.commands.kedro_cli import run

    try:
        with run.make_context("evenband run", list(arguments)) as context:
            context.params["params"] = parameters or context.params["params"]
            run.invoke(context)
    except click.exceptions.Exit as exit_signal:
        raise typer.Exit(exit_signal.exit_code) from None
    except click.ClickException as error:
        raise EvenbandError(error.format_message()) from None
