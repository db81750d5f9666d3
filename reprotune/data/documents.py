"""JSON files: one object a line, an array, an array under one key, or pandas' columns."""

import json
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from reprotune import UserError
from reprotune.data.limits import MAX_DOCUMENT, MAX_ROW, bounded_lines, require_size
from reprotune.formats.records import column_key


def read_json(path: Path, file: TextIO, wanted: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Each value with its place in the file."""
    if not _is_one_document(path, file):
        for number, line in enumerate(bounded_lines(path, file), 1):
            if line.strip():
                yield f"line {number}", parse(line.rstrip(), path, number)
        return
    require_size(path, MAX_DOCUMENT, "Save it as JSON Lines, one object a line, which may be far larger.")
    for row, value in enumerate(_rows_of(parse(file.read(), path, 1), wanted), 1):
        yield f"row {row}", value


def parse(text: str, path: Path | str, first_line: int) -> Any:
    try:
        return json.loads(text, parse_constant=lambda _: None)  # pandas and Python write a gap as NaN
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno}). "
            "Write one whole object a line, or one array of objects."
        ) from None
    except (RecursionError, ValueError):
        raise UserError(f"{path}, line {first_line}: a value is nested too deeply or is too long a number.") from None


def _is_one_document(path: Path, file: TextIO) -> bool:
    lines = filter(None, map(str.strip, iter(lambda: file.readline(MAX_ROW), "")))
    first, second = [*islice(lines, 2), "", ""][:2]
    file.seek(0)
    is_json = path.suffix.lower() == ".json" and first.startswith("{")
    return first.startswith("[") or (is_json and not (first.endswith("}") and second.startswith("{")))


def _rows_of(document: Any, wanted: Collection[str]) -> list[Any]:
    if isinstance(document, list):
        return document
    if any(column_key(name) in wanted for name in document):
        if not all(isinstance(cells, dict) and all(map(str.isdigit, cells)) for cells in document.values()):
            return [document]
        import pandas

        return list(pandas.DataFrame(document, dtype=object).replace({float("nan"): None}).to_dict("records"))
    lists = [value for value in document.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    return lists[0] if len(lists) == 1 else [document]
