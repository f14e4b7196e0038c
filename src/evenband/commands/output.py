"""Console output of the commands. User-supplied text is never parsed as markup."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from evenband.core import progress
from evenband.errors import EvenbandError
from evenband.features.column_kinds import COLUMN_KINDS
from evenband.features.reading import LabelledTable, describe_excluded_rows
from evenband.io.atomic import require_writable

_MAX_LISTED_NAMES = 100


def print_line(text: str) -> None:
    """Print a line. Control characters become spaces, to prevent terminal escape sequences."""
    from rich.console import Console

    Console(markup=False, highlight=False, emoji=False, soft_wrap=True).print(
        re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", text)
    )


def print_table_summary(table: LabelledTable, target: str) -> None:
    """Print the row count, the excluded rows and the inferred kind of each column."""
    source = f", from {table.source}" if table.source else ""
    print_line(f"Read {len(table.y):,} rows with a value of {target}{source}.")
    for line in describe_excluded_rows(table.excluded_rows):
        print_line(line)
    groups, examples = defaultdict(list), []
    if table.target_note:
        examples.append(f"  In {target}, {table.target_note}.")
    for name, column in table.schema.columns.items():
        groups[COLUMN_KINDS[column.content_type].title].append(name)
        if column.example:
            examples.append(f"  In {name}, {column.example}.")
    for name, reason in table.schema.ignored.items():
        groups[f"Not used ({reason})"].append(name)
    for title, names in groups.items():
        suffix = (
            f" and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else ""
        )
        print_line(f"  {title}: {', '.join(names[:_MAX_LISTED_NAMES])}{suffix}")
    for example in examples[:_MAX_LISTED_NAMES]:
        print_line(example)


@contextmanager
def show_progress_bar(title: str) -> Iterator[None]:
    """Show the progress of the block, if standard error is a terminal."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    if not console.is_terminal:
        yield
        return
    with Progress(console=console, transient=True) as bar:
        task = bar.add_task(title, total=1)
        with progress.use_listener(lambda fraction: bar.update(task, completed=fraction)):
            yield


def check_output_path(output_path: Path, input_path: Path, option: str = "--out") -> None:
    """Raise an error unless `output_path` is a writable file other than `input_path`."""
    if output_path.is_dir():
        raise EvenbandError(f"{output_path} is a directory. Give {option} a file name.")
    if output_path.exists() and input_path.exists() and output_path.samefile(input_path):
        raise EvenbandError(f"{output_path} is the input table. Give {option} another file.")
    require_writable(output_path)
