"""Decide each row's split, and which rows to leave out so that no held-out answer is trained on.

A row's split follows from its own content alone, so adding or reordering rows never moves an old one. Where two
rows that belong together still fall into different splits, one of them is therefore left out, and never moved.
"""

import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from hashlib import blake2b
from itertools import combinations, pairwise, product

import numpy as np
from numpy.typing import NDArray

from reprotune.data.similarity import MOST_ALIKE, Indices, Sketches
from reprotune.formats.examples import SPLITS, Example, Split, is_demonstration, said
from reprotune.formats.params import DataParams
from reprotune.formats.records import folded, gist
from reprotune.formats.storage import digest

LEFT_OUT = -1
_SHORT_ANSWER = 60  # characters
_NUMBERS = re.compile(r"\d+")
_COLUMNS = ("id", "content", "answer", "gist", "unit", "length")


class Splitter:
    """Takes rows in one at a time, and keeps about 120 bytes of each. Rows are known by their number.

    `supplied` are the splits that have a file. With `one_answer`, rows with one prompt vote on it.
    """

    def __init__(self, data: DataParams, supplied: Collection[Split], one_answer: bool) -> None:
        self._data, self._supplied, self._one_answer = data, supplied, one_answer
        self._added = {name: array("Q") for name in _COLUMNS}
        self._splits, self._sketches = array("b"), Sketches()
        self._exchanges, self._exchanged_in = array("Q"), array("q")
        self.dropped, self.overlap = Counter[str](), Counter[str]()
        self.groups: dict[int, str] = {}  # for held-out rows that are not independent of each other

    def add(self, example: Example, line: bytes, given: Split, group: str, is_episode: bool) -> Split:
        """`given` is the split of the row's file, and `group` its cell in `data.group_column`."""
        number, texts = len(self._splits), [] if is_episode else _texts(example)
        unit = digest(["group", group]) if group else example.id if len(texts) <= 1 else _opening(example)
        split = given if given != "train" else self._split_of(unit)
        core, answer = gist(" ".join(texts)), folded(example.expected)
        if not self._one_answer and not 0 < len(answer) <= _SHORT_ANSWER:
            answer = " ".join(_NUMBERS.findall(core))  # long answers never match, and other numbers ask for another one
        content = _hash(example.answer) if self._one_answer else _hash(line)
        values = int(example.id, 16), content, _hash(answer), _hash(f"{core or example.id}\n{answer}"), int(unit, 16)
        for column, value in zip(self._added.values(), (*values, len(core)), strict=True):
            column.append(value)
        self._splits.append(SPLITS.index(split))
        self._sketches.add(core)
        for exchange in () if is_episode else _exchanges(example):
            self._exchanges.append(exchange)
            self._exchanged_in.append(number)
        return split

    def resolve(self, earlier: Collection[str] = ()) -> None:
        """Afterwards `splits` has each row's place in `SPLITS`, or `LEFT_OUT`, and `ids` are unique.

        `earlier` are the ids of the rows that the starting model was trained on.
        """
        self._rows = {name: np.frombuffer(column, np.uint64) for name, column in self._added.items()}
        self.splits, self.ids = np.array(self._splits), self._rows["id"].copy()
        for name in ("id", *["unit"] * bool(self._data.group_column)):
            self._keep_held_out(name)
        is_known = np.isin(self.ids, np.array([int(row, 16) for row in earlier], np.uint64))
        self._drop(np.flatnonzero(is_known & (self.splits > 0)), "held out, but the starting release was trained on it")
        kept = np.flatnonzero(self.splits != LEFT_OUT)
        for rows in _sharing(self.ids[kept], kept):
            self._settle_answers(rows)
        self._separate()
        if self._data.max_rows:
            self._drop(self.rows_of("train")[self._data.max_rows :], "over data.max_rows")

    def rows_of(self, split: Split) -> Indices:
        """In the order of their ids."""
        rows = np.flatnonzero(self.splits == SPLITS.index(split))
        return rows[np.argsort(self.ids[rows])]

    def _split_of(self, unit: str) -> Split:
        """Test takes the low end and validation the high end, so changing one share leaves the other split alone."""
        point = int(unit[-8:], 16) / 16**8  # rows are ordered by the first digits
        if "test" not in self._supplied and point < self._data.test_share:
            return "test"
        is_high = "validation" not in self._supplied and point >= 1 - self._data.validation_share
        return "validation" if is_high else "train"

    def _keep_held_out(self, name: str) -> None:
        """A prompt or a group that is in two splits stays in the later one of `SPLITS`."""
        for place in (2, 1):
            held = self._rows[name][self.splits == place]
            others = np.flatnonzero((self.splits >= 0) & (self.splits < place) & np.isin(self._rows[name], held))
            self._drop(others, f"also in {SPLITS[place]}")

    def _settle_answers(self, rows: list[int]) -> None:
        """Among rows with one prompt: the majority wins where only one answer can be right, and equal rows are one."""
        answers, contents = self._rows["answer"], self._rows["content"]
        if self._one_answer and len(votes := Counter(answers[rows].tolist()).most_common()) > 1:
            if votes[0][1] == votes[1][1]:
                return self._drop(rows, "its prompt has conflicting answers, and none has a majority")
            self._drop([row for row in rows if answers[row] != votes[0][0]], "outvoted by rows with another answer")
        first: dict[int, int] = {}
        kept = [row for row in rows if self.splits[row] != LEFT_OUT]
        self._drop([row for row in kept if first.setdefault(int(contents[row]), row) != row], "duplicate")
        for content in sorted(first)[1:]:
            self.ids[first[content]] ^= np.uint64(content >> 32 or 1)
        return None

    def _separate(self) -> None:
        """Of related rows, the shortest decides the split, and the ones that fell elsewhere are left out."""
        place_of, rank = self.splits.copy(), self._rank()
        neighbours = defaultdict[int, dict[int, bool]](dict)
        for first, second, is_exact in self._related():
            matters = (place_of[first] > 0) | (place_of[second] > 0)
            for pair in zip(first[matters].tolist(), second[matters].tolist(), strict=True):
                earlier, later = sorted(pair, key=rank.__getitem__)
                neighbours[later][earlier] = is_exact or neighbours[later].get(earlier, False)
        unit_of, overlapping = self._rows["unit"].copy(), set()
        for row in sorted(neighbours, key=rank.__getitem__):
            for other, is_exact in sorted(neighbours[row].items(), key=lambda entry: rank[entry[0]]):
                if LEFT_OUT in (self.splits[row], self.splits[other]):
                    continue
                low, high = sorted((row, other), key=place_of.__getitem__)
                if place_of[row] == place_of[other]:
                    unit_of[row] = unit_of[other]
                elif not any(SPLITS[place_of[one]] in self._supplied for one in (low, high) if place_of[one]):
                    self._drop([row], "a near-duplicate of a row in another split")
                elif is_exact:
                    self._drop([low], f"it has the answer to a row of {SPLITS[place_of[high]]}")
                elif not place_of[low]:
                    overlapping.add(high)
        self.overlap.update(SPLITS[self.splits[row]] for row in sorted(overlapping) if self.splits[row] > 0)
        held_out = np.flatnonzero(self.splits > 0)
        for rows in _sharing(unit_of[held_out], held_out):
            self.groups |= dict.fromkeys(rows, f"{unit_of[rows[0]]:016x}")

    def _rank(self) -> Indices:
        return np.argsort(np.lexsort((self.ids, self._rows["length"])))

    def _related(self) -> Iterator[tuple[Indices, Indices, bool]]:
        """Pairs of rows, and whether they have a question and its answer in common, or are only alike."""
        kept, rank = self.splits != LEFT_OUT, self._rank()
        compared = np.flatnonzero(kept & (self._rows["length"] > 0))
        alike = [sorted(rows, key=rank.__getitem__) for rows in _sharing(self._rows["gist"][compared], compared)]
        copies = [(leader, row) for leader, *rows in alike for row in rows]
        for pairs, is_exact in ((list(self._leaks()), True), (copies, False)):
            first, second = np.array(pairs, np.int64).reshape(-1, 2).T
            yield first, second, is_exact
        yield from ((first, second, False) for first, second in self._sketches.pairs(compared, self._rows["answer"]))

    def _leaks(self) -> Iterator[tuple[int, int]]:
        """Rows of different splits that share an exchange, unless it is a stock phrase of many conversations."""
        rows, keys = np.array(self._exchanged_in), np.array(self._exchanges)
        crossing = np.isin(keys, keys[self.splits[rows] > 0]) & (self.splits[rows] != LEFT_OUT)
        for sharing in _sharing(keys[crossing], rows[crossing]):
            if len(set(self._rows["unit"][sharing].tolist())) <= MOST_ALIKE:
                by_split = [[row for row in sharing if self.splits[row] == place] for place in range(len(SPLITS))]
                for lower, higher in combinations(by_split, 2):
                    yield from product(lower, higher)

    def _drop(self, rows: Indices | list[int], cause: str) -> None:
        if len(rows):
            self.splits[rows] = LEFT_OUT
            self.dropped[cause] += len(rows)


def _sharing(keys: NDArray[np.uint64], rows: Indices) -> Iterator[list[int]]:
    """Each set of several `rows` whose `keys` are equal, in the order in which they were added."""
    order = np.argsort(keys, kind="stable")
    _, starts, sizes = np.unique(keys[order], return_index=True, return_counts=True)
    for start, size in zip(starts[sizes > 1], sizes[sizes > 1], strict=True):
        yield rows[order[start : start + size]].tolist()


def identity(example: Example, instruction: str | None) -> str:
    """A hash of the prompt without case, spacing or the task's instruction.

    A row's own system message tells rows apart, and leaves alone the last digits, which decide the split.
    """
    own = "".join(m["content"].removeprefix(instruction or "").strip() for m in example.prompt if m["role"] == "system")
    found = digest(list(map(_plain, _texts(example))))
    return digest([folded(own), found])[:8] + found[8:] if own else found


def _texts(example: Example) -> list[str]:
    return [message["content"] for message in example.prompt if message["role"] != "system"]


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _opening(example: Example) -> str:
    """What all rows of one conversation start with. A greeting starts too many conversations to stand for one."""
    asked = [message["content"] for message in example.prompt if message["role"] == "user"]
    return digest([_plain(next((text for text in asked if len(gist(text)) > 8), asked[-1]))])


def _exchanges(example: Example) -> set[int]:
    """A hash of each trained reply with the question before it, unless that is as common as "yes" or "thanks"."""
    pairs = (pair for pair in pairwise(example.messages) if is_demonstration(pair[1]) and len(pair[0]["content"]) > 16)
    return {_hash(f"{asked['content']}\n{said(reply)}") for asked, reply in pairs}


def _hash(text: str | bytes) -> int:
    return int.from_bytes(blake2b(text.encode() if isinstance(text, str) else text, digest_size=8).digest())
