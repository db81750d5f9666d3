"""How large a file and a row may be."""

from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from reprotune import UserError

MAX_ROW = 2**20  # characters
MAX_FILE = 8 * 2**30
MAX_DOCUMENT = 128 * 2**20  # of a .json file that is not one object a line, and so has to be read whole
TOO_LONG = f"a row may have {MAX_ROW:,} characters. Shorten it."


def require_size(path: Path, limit: int, remedy: str) -> None:
    if (size := path.stat().st_size) > limit:
        raise UserError(f"{path} has {size >> 20:,} MiB, and the limit is {limit >> 20:,} MiB. {remedy}")


def bounded_lines(path: Path, file: TextIO) -> Iterator[str]:
    """A line over the limit is refused before it is in memory."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW + 1), ""), 1):
        if len(line) > MAX_ROW:
            raise UserError(f"{path}, line {number}: {TOO_LONG}")
        yield line
