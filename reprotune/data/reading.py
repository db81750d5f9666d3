"""Find a data set's files and read their records."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from reprotune import UserError
from reprotune.formats.examples import SPLITS, Split

MAX_LINE = 2**20
_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SPLIT_NAMES: dict[str, Split] = {name: name for name in SPLITS} | dict.fromkeys(("val", "valid", "dev"), "validation")


def split_files(path: Path) -> dict[Split, Path]:
    """The file of each split that has one. A single file counts as train, from which the others are cut."""
    if not path.exists():
        raise UserError(f"data.path: {path} does not exist. Name a file, or a folder with a train.jsonl.")
    if path.is_file():
        return {"train": path}
    files: dict[Split, Path] = {}
    for file in sorted(path.iterdir()):
        split = _SPLIT_NAMES.get(file.stem.lower())
        if split and file.suffix != ".dvc" and files.setdefault(split, file) != file:
            raise UserError(f"{path} has two {split} files, {files[split].name} and {file.name}. Keep one.")
    if "train" not in files:
        raise UserError(
            f"data.path: {path} has no train file. Name it train.jsonl, or set data.path to the file itself."
        )
    return files


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record with its place, such as `data.jsonl, line 3`."""
    if path.suffix.lower() not in _SUFFIXES:
        raise UserError(f"{path} is not a {' or '.join(_SUFFIXES)} file. Save it as JSON Lines: one object a line.")
    for place, record in _values(path):
        if not isinstance(record, dict):
            raise UserError(f"{place}: this is not a JSON object. Write each row as {{...}}.")
        yield place, record


def read_inputs(path: Path | None) -> Iterator[tuple[str, Any]]:
    """What to predict on: a file's records, or the non-empty lines of a text file or of standard input."""
    if path and path.suffix.lower() in _SUFFIXES:
        yield from read_records(path)
        return
    if path and path.suffix.lower() not in ("", ".txt"):
        raise UserError(f"{path} is neither JSON Lines nor a .txt file with one text a line. Save it as one of those.")
    with _text(path) as file:
        for number, line in enumerate(file, 1):
            place = f"{path or 'standard input'}, line {number}"
            if line.lstrip().startswith("{"):
                yield place, _parse(line.rstrip(), path or "standard input", number)
            elif line.strip():
                yield place, line


@contextmanager
def _text(path: Path | None) -> Iterator[TextIO]:
    try:
        with open(path or sys.stdin.fileno(), encoding="utf-8-sig", closefd=path is not None) as file:
            yield file
    except UnicodeDecodeError:
        raise UserError(f"{path or 'Standard input'} is not UTF-8 text. Save it again as UTF-8.") from None


def _values(path: Path) -> Iterator[tuple[str, Any]]:
    with _text(path) as file:
        is_array = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        if is_array:
            yield from ((f"{path}, row {row}", value) for row, value in enumerate(_parse(file.read(), path, 1), 1))
            return
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            if len(line) > MAX_LINE:
                raise UserError(f"{path}, line {number}: a row may have {MAX_LINE:,} characters. Shorten it.")
            if line.strip():
                yield f"{path}, line {number}", _parse(line.rstrip(), path, number)


def _parse(text: str, path: Path | str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno}). "
            "Write one whole object a line, or one array of objects."
        ) from None
