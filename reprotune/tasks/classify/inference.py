"""Work out from a label column what the labels are, and whether a row may have several."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from reprotune import UserError
from reprotune.formats.records import folded, text_of

MAX_LABELS = 200  # all of them stand in every prompt
Cell = str | tuple[str, ...]


def cell_of(value: Any, column: str) -> Cell | None:
    """A text, or the entries of a list, also of one that a table holds in print. None is a gap."""
    if isinstance(value, list):
        return tuple(text for entry in value if (text := _tidy(entry, column)))
    if value is None:
        return None
    text = _tidy(value, column)
    if text.startswith("[") and text.endswith("]"):
        quoted = re.findall(r""""([^"]*)"|'([^']*)'""", text)
        return tuple("".join(pair) for pair in quoted) or tuple(pieces_of(text[1:-1]))
    return text


def pieces_of(cell: Cell) -> list[str]:
    return [piece for raw in (re.split("[,;|]", cell) if isinstance(cell, str) else cell) if (piece := raw.strip())]


def names_in(cell: Cell, multi_label: bool) -> list[str]:
    return pieces_of(cell) if multi_label or isinstance(cell, tuple) else [cell] * bool(cell)


def is_multi_label(cells: Mapping[Cell, int], listed: frozenset[str]) -> bool:
    """`a, b` is two labels if `a` also stands alone, and one if its pieces occur nowhere else."""
    if any(isinstance(cell, tuple) and len(cell) != 1 for cell in cells):
        return True
    split = {folded(cell): set(map(folded, pieces_of(cell))) for cell in cells if isinstance(cell, str)}
    joined = {cell: pieces for cell, pieces in split.items() if len(pieces) > 1 and cell not in listed}
    uses = Counter(piece for pieces in joined.values() for piece in pieces)
    if uses.keys() & (split.keys() | listed):
        return True
    if unclear := [cell for cell, pieces in joined.items() if any(uses[piece] > 1 for piece in pieces)]:
        raise UserError(f"The label {unclear[0]!r} may be one label or several. Set task.multi_label to false or true.")
    return False


def infer_labels(cells: Mapping[Cell, int], multi_label: bool) -> list[str]:
    """Spellings that differ in case, spacing or a full stop are one label, written in the commonest way."""
    spellings = Counter[str]()
    for cell, count in cells.items():
        spellings.update(dict.fromkeys(names_in(cell, multi_label), count))
    by_key = {folded(name).rstrip("."): name for name in sorted(spellings, key=lambda name: (spellings[name], name))}
    if not 2 <= len(by_key) <= MAX_LABELS:
        raise UserError(
            f"The label column has {len(by_key)} different labels, and classify takes 2 to {MAX_LABELS}. "
            "Check task.label_column. For answers in free text, use the custom recipe."
        )
    return [by_key[key] for key in sorted(by_key)]


def _tidy(value: Any, column: str) -> str:
    """`1.0` is how pandas saves the label 1 in a column with a gap."""
    return re.sub(r"^(-?\d+)\.0$", r"\1", " ".join(text_of(value, column).split()))
