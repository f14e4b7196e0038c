"""Validation of a command line that applies to every command."""

from collections import Counter
from collections.abc import Sequence
from typing import Any


def reject_repeated_options(command: Any, arguments: Sequence[str]) -> None:
    """Raise a usage error if a single-valued option occurs twice. The parser keeps only the last.

    `command` is a command of Typer or of Click, which share this interface but no base class.
    """
    context = command.context_class(command, **command.context_settings)
    _, _, parameters = command.make_parser(context).parse_args(list(arguments))
    for option, count in Counter(parameters).items():
        if count > 1 and not (option.multiple or option.is_flag):
            name = max(option.opts, key=len)
            context.fail(f"Option {name} takes one value, but was given {count} times.")
