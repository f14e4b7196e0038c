"""Tables in the docs that are written from files of results."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def replace_tables(page: str, tables: Mapping[str, str]) -> str:
    """Replace each block between `<!-- table: NAME -->` and `<!-- end -->` with its table.

    A block whose name is not in `tables` is kept, since several scripts may write one page.
    """
    return re.sub(
        rf"<!-- table: ({'|'.join(map(re.escape, tables))}) -->.*?<!-- end -->",
        lambda block: f"<!-- table: {block[1]} -->\n{tables[block[1]]}\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )
