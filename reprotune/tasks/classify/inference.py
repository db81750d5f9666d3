"""Work out from all rows which columns hold the text and the label, what the labels are, and how many a row has."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from reprotune import UserError
from reprotune.data import columns
from reprotune.formats.records import INPUT_NAMES, Cells, Record, fields, folded, printed_list, text_of

MAX_LABELS = 200  # all of them stand in every prompt
TEXTS = ["text", "sentence", "content", "message", "body", "review", "comment", "tweet", "utterance", "document"]
TEXTS += ["description", "ticket", "prompt", "question", "query", "input"]
LABELS = ["label", "labels", "category", "categories", "class", "intent", "sentiment", "topic", "tags", "tag", "target"]
_ID_NAME = re.compile(r"(.+_)?(id|uuid|guid|index|idx|key|no|number)|column_1|unnamed:_0")
_ID = re.compile(r"(?=.*\d)[!-~]+|\d[\d\s:./TZ+-]*( [AP]M)?")  # also a number or a date
_NUMBERED = re.compile(r"[^\W\d]+\W{1,3}\d+")  # such as "Ticket #12"
_NUMBER = r"[+-]?\d*\.?\d+"
_SENTENCE = 24  # characters
Cell = str | tuple[str, ...]


@dataclass
class Profile:
    """What one column's cells are like. `cells` are counted only where they may be labels."""

    filled: int = 0
    ids: int = 0
    numbered: int = 0
    sentences: int = 0
    cells: Counter[Cell] = field(default_factory=Counter)


def profiles_of(records: Iterable[Record], label_keys: Collection[str]) -> dict[str, Profile]:
    profiles, label_keys = defaultdict[str, Profile](Profile), set(label_keys)
    for record in records:
        for key, value in fields(record).items():
            profile, text = profiles[key], "" if value is None else str(value).strip()
            profile.filled += bool(text)
            if len(text) < 80 and _ID.fullmatch(text):
                profile.ids += 1
            elif len(text) >= _SENTENCE:
                profile.sentences += isinstance(value, str) and (" " in text or not text.isascii())
            else:
                profile.numbered += bool(_NUMBERED.fullmatch(text))
            if key in label_keys and (cell := cell_of(value, key, record)) is not None:
                profile.cells[cell] += 1
    if not any(profile.filled for profile in profiles.values()):
        raise UserError("it has no rows. Add some, under a header")
    return profiles


def label_column(profiles: Mapping[str, Profile], named: str | None) -> str:
    usual = [key for key in LABELS if key in profiles and profiles[key].filled]
    if not named and len(usual) > 1 and usual[0] not in ("label", "labels"):
        raise UserError(f"The label may be in `{usual[0]}` or in `{usual[1]}`. Set task.label_column to one of them.")
    return columns.require(profiles, named, usual, "label_column")[0]


def text_column(profiles: Mapping[str, Profile], label: str) -> str:
    """The one column that reads like a text. An id never does."""
    others = {key: found for key, found in profiles.items() if key != label and found.filled}
    texts = {k: p for k, p in others.items() if k == "text" or not (_ID_NAME.fullmatch(k) or p.ids > 0.9 * p.filled)}
    texts = {k: p for k, p in texts.items() if k == "text" or p.numbered <= 0.9 * p.filled} or texts
    likely = [k for k, p in texts.items() if k in TEXTS or k in INPUT_NAMES or p.sentences > 0.5 * p.filled]
    if len(found := [key for key in likely if key not in LABELS] or list(texts)) == 1:
        return found[0]
    if not found:
        listed = ", ".join(f"`{key[:40]}`" for key in list(others)[:20]) or "the label"
        raise UserError(f"No column reads like a text to classify, among {listed}. Set task.text_column.")
    raise UserError(
        f"The text to classify may be in {' or '.join(f'`{key}`' for key in found[:5])}. Set task.text_column to one "
        f"of them or, to show the model several, to a list such as [{', '.join(found[:5])}]."
    )


def cell_of(value: Any, column: str, record: Record) -> Cell | None:
    """A text, or the entries of a list, also of one that a table holds in print. None is a gap."""
    if isinstance(value, list):
        return tuple(text for entry in value if (text := _tidy(entry, column)))
    if value is None:
        return None
    text = _tidy(value, column)
    if text.startswith("[") and text.endswith("]"):
        bare = re.sub(r"(?<=[\d.]) (?=\d)", ",", text[1:-1])  # NumPy prints no commas
        return tuple(printed_list(text)) or tuple(_tidy(piece, column) for piece in pieces_of(bare))
    has_decimal_commas = isinstance(record, Cells) and record.separator == ";"
    return re.sub(r"^(-?\d+),0+$", r"\1", text) if has_decimal_commas else text


def one_hot_labels(cells: Collection[Cell], named: Collection[str] | None) -> list[str]:
    """The label at each position, if every cell is a vector of zeros and ones of one length."""
    vectors = [_pieces_of_vector(cell) for cell in cells if cell]
    if len(sizes := set(map(len, vectors))) != 1 or (size := sizes.pop()) < 2:
        return []
    entries = {entry for vector in vectors for entry in vector}
    if entries - {"0", "1"}:
        if all(re.fullmatch(r"[01]|0?\.\d+", entry) for entry in entries):
            raise UserError("The label column holds probabilities. Replace each with the name of the right label.")
        return []
    if named and len(named) != size:
        raise UserError(
            f"The labels are one-hot vectors of {size}. List that many names in task.labels, in their order."
        )
    return list(named or map(str, range(size)))


def named_by(cell: Cell, one_hot: Sequence[str]) -> Cell:
    if not (one_hot and cell):
        return cell
    return tuple(name for name, entry in zip(one_hot, _pieces_of_vector(cell), strict=True) if entry == "1")


def _pieces_of_vector(cell: Cell) -> list[str]:
    return [{"true": "1", "false": "0"}.get(piece.lower(), piece) for piece in pieces_of(cell)]


def pieces_of(cell: Cell) -> list[str]:
    return [piece for raw in (re.split("[,;|]", cell) if isinstance(cell, str) else cell) if (piece := raw.strip())]


def names_in(cell: Cell, multi_label: bool) -> list[str]:
    return pieces_of(cell) if multi_label or isinstance(cell, tuple) else [cell] * bool(cell)


def is_multi_label(cells: Mapping[Cell, int], listed: frozenset[str]) -> bool:
    """`a, b` is two labels if most such pieces also stand alone, and one if its pieces occur nowhere else."""
    if any(isinstance(cell, tuple) and len(cell) != 1 for cell in cells):
        return True
    split = {cell: set(map(folded, pieces_of(cell))) for cell in cells if isinstance(cell, str)}
    joined = {cell: pieces for cell, pieces in split.items() if len(pieces) > 1 and folded(cell) not in listed}
    alone = listed.union(*(pieces for pieces in split.values() if len(pieces) == 1))
    if 2 * sum(cells[cell] for cell in joined if joined[cell] <= alone) > sum(cells[cell] for cell in joined):
        return True
    uses = Counter(piece for pieces in {frozenset(pieces) for pieces in joined.values()} for piece in pieces)
    if unclear := [cell for cell in joined if any(uses[piece] > 1 or piece in alone for piece in joined[cell])]:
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
    by_value = {float(key): key for key in by_key if re.fullmatch(_NUMBER, key)}
    for key in by_key:
        if re.fullmatch(_NUMBER, key) and (other := by_value[float(key)]) != key:
            raise UserError(
                f"The labels {key!r} and {other!r} are the same number. Spell it in one way or, if they are two "
                "labels, list all labels in task.labels."
            )
    return [by_key[key] for key in sorted(by_key)]


def _tidy(value: Any, column: str) -> str:
    """`1.0` is how pandas saves the label 1 in a column with a gap."""
    return re.sub(r"^(-?\d+)\.0*$", r"\1", " ".join(text_of(value, column).split()))
