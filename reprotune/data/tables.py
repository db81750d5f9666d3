"""CSV and TSV files as people save them: any common separator, a title above the header, and empty rows.

The `csv` module reads them because it knows each row's line, and because pandas pads a short row without a word.
"""

import csv
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any, TextIO

from reprotune import UserError
from reprotune.data.limits import MAX_ROW, TOO_LONG, bounded_lines
from reprotune.formats.records import Cells, column_key

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"
_HEADER_WITHIN = 30  # lines


def read_table(path: Path, file: TextIO, wanted: Collection[str]) -> Iterator[tuple[int, Cells]]:
    """Each row with its first line. The header is the first line that names one of the `wanted` columns."""
    csv.field_size_limit(MAX_ROW)
    skipped, separator = _find_header(list(islice(bounded_lines(path, file), _HEADER_WITHIN)), wanted)
    quoted = separator != "\t" or _is_quoted(path, file, skipped)
    rows = _rows(path, file, skipped, delimiter=separator, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE)
    line, header = next(rows, (0, []))
    names = [name.strip() or f"column {number}" for number, name in enumerate(header, 1)]
    if len(set(names)) < len(names):
        raise UserError(f"{path}, line {line}: two columns are named {max(names, key=names.count)!r}. Rename one.")
    width = max((number for number, name in enumerate(header, 1) if name.strip()), default=0)
    read = [name for name in names[:width] if column_key(name) in wanted]
    for line, cells in rows:
        if len(cells) < width or "".join(cells[width:]).strip():
            raise UserError(
                f"{path}, line {line}: the header has {width} columns and this row has {len(cells)}. Put double quotes "
                f"around a cell that holds {separator!r} or a line break, and remove lines that are not rows."
            )
        record = Cells(zip(names[:width], cells, strict=False))
        record.separator = separator
        for name in filter(record.is_unclear, read):
            raise UserError(
                f"{path}, line {line}: between semicolons, the mark in {record[name]!r} may group thousands or start "
                "decimals. Save the file with commas between cells, and numbers such as 1200.5."
            )
        if cells != header:  # joined files repeat it
            yield line, record


def _find_header(lines: list[str], wanted: Collection[str]) -> tuple[int, str]:
    """How many lines stand above the header, and its separator."""
    readings = []
    for number, line in enumerate(lines):
        splits = {mark: list(map(column_key, _cells(line, mark))) for mark in _SEPARATORS}
        merits = {mark: (any(name in wanted for name in names), len(names)) for mark, names in splits.items()}
        mark = max(merits, key=merits.__getitem__)
        if width := sum(map(bool, splits[mark])):
            readings.append((number, mark if len(splits[mark]) > 1 else _NO_SEPARATOR, merits[mark][0], width))
    for (number, separator, is_wanted, width), below in zip_longest(readings, readings[1:]):
        is_title = width == 1 and below is not None and below[2] and below[3] > 1  # such as "Review"
        if is_wanted and not is_title:
            return number, separator
    return readings[0][:2] if readings else (0, ",")  # the task will say which columns it misses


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
