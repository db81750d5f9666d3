"""A row of a user's file, and how its columns and cells are read whatever their spelling."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any
from unicodedata import normalize

from reprotune import UserError

Record = Mapping[str, Any]
_NOT_TEXT: dict[type, str] = {list: "a list", dict: "a JSON object", bytes: "bytes"}
_INVISIBLE = re.compile("[\u200b\ufeff]")


class Cells(dict[str, str]):
    """A record of a CSV or TSV file, where numbers are text too."""

    separator = ","

    def is_unclear(self, column: str) -> bool:
        """Semicolons come from places where `1.200` may be a thousand and `1,200` may be one."""
        return self.separator == ";" and bool(re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", self[column].strip()))


def folded(text: str) -> str:
    """The form in which two spellings of a name are compared."""
    return " ".join(_INVISIBLE.sub("", normalize("NFKC", text)).casefold().split())


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", folded(name).strip(":* "))


def fields(record: Any) -> dict[str, Any]:
    """An object's values by `column_key`. Anything else has none."""
    if not isinstance(record, dict | Mapping):
        return {}
    found = {column_key(name): value for name, value in record.items()}
    if len(found) < len(record):
        names = [name for name in record if sum(column_key(name) == column_key(other) for other in record) > 1]
        raise UserError(f"its columns {names[0]!r} and {names[1]!r} differ only in spelling. Rename one")
    return found


def group_of(value: Any) -> str:
    """A cell as the name of a difficulty or a domain. It is empty where the cell holds none."""
    return folded(text_of(value, "")).rstrip(".") if isinstance(value, str | int | float) else ""


def text_of(value: Any, column: str) -> str:
    """A cell as text, without the space around it. An indent stays, since code needs it."""
    if isinstance(value, str):
        text = normalize("NFC", value.replace("\r\n", "\n")).rstrip()
        return text if text.startswith(("    ", "\t")) else text.lstrip()
    if kind := _NOT_TEXT.get(type(value)):
        raise UserError(f"`{column}` holds {kind}. Put a text there")
    if isinstance(value, float) and value.is_integer():  # pandas widens a column of whole numbers that has a gap
        return str(int(value))
    return "" if value is None else str(value)
