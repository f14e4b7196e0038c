"""Kedro imports a project's commands from this module."""

from evenband.commands.kedro_cli import cli, run

__all__ = ["cli", "run"]
