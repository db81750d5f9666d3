"""CSV and TSV files as people save them: any common separator, a title above the header, and empty rows.

The `csv` module reads them because it knows each row's line, and because pandas pads a short row without a word.
"""

import csv
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from reprotune import UserError
from reprotune.data.limits import MAX_ROW, TOO_LONG, bounded_lines
from reprotune.formats.records import Cells, column_key

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_HEADER_WITHIN = 30  # lines


def read_table(path: Path, file: TextIO, wanted: Collection[str]) -> Iterator[tuple[int, Cells]]:
    """Each row with its first line. The header is the early line that names most of the `wanted` columns."""
    csv.field_size_limit(MAX_ROW)
    skipped, separator = _find_header(list(islice(bounded_lines(path, file), _HEADER_WITHIN)), wanted)
    quoted = separator != "\t" or _is_quoted(path, file, skipped)
    rows = _rows(path, file, skipped, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE)
    line, header = next(rows, (0, []))
    names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    if len(set(names)) < len(names):
        raise UserError(f"{path}, line {line}: two columns are named {max(names, key=names.count)!r}. Rename one.")
    width = max((number for number, name in enumerate(header, 1) if name.strip()), default=0)
    for line, cells in rows:
        if len(cells) < width or "".join(cells[width:]).strip():
            raise UserError(
                f"{path}, line {line}: the header has {width} columns and this row has {len(cells)}. Put double quotes "
                f"around a cell that holds {separator!r} or a line break, and remove lines that are not rows."
            )
        if cells != header:  # joined files repeat it
            yield line, Cells(zip(names[:width], cells, strict=False))


def _find_header(lines: list[str], wanted: Collection[str]) -> tuple[int, str]:
    """How many lines stand above the header, and its separator."""

    def merit(candidate: tuple[int, str]) -> tuple[int, int]:
        cells = [cell for cell in _cells(lines[candidate[0]], candidate[1]) if cell.strip()]
        return sum(column_key(cell) in wanted for cell in cells), len(cells)

    candidates = [(number, separator) for number in range(len(lines)) for separator in _SEPARATORS]
    best = max(candidates, key=merit, default=(0, ","))
    if not lines or not merit(best)[0]:  # the task will say which columns it misses
        return max(candidates[: len(_SEPARATORS)], key=merit, default=best)
    return best[0], best[1] if len(_cells(lines[best[0]], best[1])) > 1 else _NO_SEPARATOR


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.rstrip("\r\n")], delimiter=separator, skipinitialspace=True), [])


def _is_quoted(path: Path, file: TextIO, skipped: int) -> bool:
    """TSV has two forms. Spreadsheets quote cells as in CSV, and in the other a quote is a character like any."""
    with suppress(UserError):
        sum(1 for _ in _rows(path, file, skipped, delimiter="\t"))
        return True
    return False


def _rows(path: Path, file: TextIO, skipped: int, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    file.seek(0)
    reader = csv.reader(islice(bounded_lines(path, file), skipped, None), strict=True, skipinitialspace=True, **dialect)
    line = skipped + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield line, cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        cause = 'a quote is not closed where its cell ends. Inside a quoted cell, write each " twice.'
        raise UserError(f"{path}, line {line}: {TOO_LONG if 'limit' in str(error) else cause}") from None
