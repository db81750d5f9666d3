"""Tables and rows for a terminal or for Markdown. Text from users and models stays text in both."""

import re
from collections.abc import Mapping, Sequence

WIDTH = 120


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], markdown: bool = False) -> None:
    """Long cells wrap, so that a table fits in `WIDTH` characters."""
    if markdown:
        for cells in [map(escaped, header), ["---"] * len(header), *(map(escaped, row) for row in rows)]:
            print(f"| {' | '.join(cells)} |")
        return
    from rich.console import Console
    from rich.table import Column, Table

    columns = [Column(name, overflow="fold") for name in header]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(printable, row))
    console = Console(width=WIDTH, markup=False, emoji=False, highlight=False)
    with console.capture() as captured:
        console.print(table)
    print(*map(str.rstrip, captured.get().splitlines()), sep="\n")


def print_row(heading: str, texts: Mapping[str, str]) -> None:
    print(f"\n{heading}")
    for name, text in texts.items():
        print(f"  {name:9}{text[:200]!r}")


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)[1:-1]


def escaped(text: str) -> str:
    """For Markdown. Brackets around numbers are left alone."""
    return re.sub(r"[\\`*<>|&~$@!#]|(?<!\w)_|_(?!\w)|(?<=\])[(\[]|:(?=//)", r"\\\g<0>", printable(text))
