"""Find the columns that a task reads: the ones that params name, or else the usual ones."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from reprotune import UserError
from reprotune.formats.records import Record, column_key, first_of, text_of

Columns = str | Annotated[list[str], Field(min_length=1)] | None


def keys_of(named: Columns) -> list[str]:
    return [column_key(name) for name in ([named] if isinstance(named, str) else named or [])]


def require(row: Record, named: Columns, usual: Sequence[str], param: str) -> list[str]:
    keys = keys_of(named) or [first_of(row, usual) or param.removesuffix("_column")]
    for key in keys:
        if key not in row:
            found = ", ".join(repr(name[:40]) for name in list(row)[:20])
            raise UserError(
                f"it has no column `{key}`, only {found}. Set task.{param} before training, or rename yours"
            )
    return keys


def joined(row: Record, keys: Sequence[str]) -> str:
    """One column's text, or a line with the name and the text of each of several."""
    if len(keys) == 1:
        return text_of(row[keys[0]], keys[0])
    return "\n".join(f"{key}: {text}" for key in keys if (text := text_of(row[key], key)))
