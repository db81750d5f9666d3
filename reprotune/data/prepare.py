"""Turn a data set's records into split examples, and count every row that is left out."""

import json
import tempfile
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING

from reprotune import UserError
from reprotune.data.accounting import Account
from reprotune.data.answers import Answers, filled, key_of
from reprotune.data.earlier import write_earlier_ids
from reprotune.data.limits import MAX_ROW, TOO_LONG
from reprotune.data.reading import read_records, split_files
from reprotune.data.splitting import Splitter, identity
from reprotune.formats.examples import FACTS, SPLITS, Example, Split
from reprotune.formats.params import DataParams
from reprotune.formats.records import Dropped, Notes, Record, column_key, fields, folded, group_of, text_of
from reprotune.formats.storage import Row, digest_files, write_versioned

if TYPE_CHECKING:
    from reprotune.episodes.protocol import Task

_SPOOLS = 32  # of each split
_encode = json.JSONEncoder(default=str).encode


class Prepared:
    """Examples wait in temporary files, one for each range of ids, which are sorted one at a time."""

    def __init__(self, task: "Task", inferred: Row, data: DataParams, supplied: list[Split]) -> None:
        self.task, self.inferred, self.account = task, inferred, Account()
        self._earlier: Sequence[str] = ()
        self._data, self._splitter = data, Splitter(data, supplied, task.has_one_answer)
        self.dropped, self.answered = self._splitter.dropped, Counter[Split]()
        self.seen = defaultdict[str, set[str]](set)  # the difficulties, domains and labels in train
        self._count = 0
        self._spools: dict[tuple[Split, int], IO[bytes]] = {}
        weakref.finalize(self, _close_all, self._spools)

    def add(self, record: Record, given: Split, is_taught: bool = False) -> None:
        """`given` is the split of the record's file. `is_taught` says that a teacher wrote its answer."""
        row, notes = fields(record), Notes()
        try:
            if all(value is None or value == "" for value in row.values()):
                raise Dropped("empty row")
            example = self.task.example(record, notes)
        except Dropped as cause:
            self.dropped[str(cause)] += 1
            return
        facts, is_episode = dict(example.facts), bool(example.id)
        if is_taught:
            facts["taught"] = True
            notes.remark("an answer that the teacher wrote")
        for fact, key in zip(FACTS, (column_key(self._data.difficulty_column), "domain"), strict=True):
            if key in row and (text := group_of(row[key])):
                facts[fact] = text
                notes.use(key, f"the {fact}")
        example = Example(example.messages, facts, example.id or identity(example, self.task.system))
        split = self._splitter.add(example, line := _line_of(example), given, self._group(row, notes), is_episode)
        self.account.add(row, notes, example)
        if (spool := (split, int(example.id[:2], 16) * _SPOOLS // 256)) not in self._spools:
            self._spools[spool] = tempfile.TemporaryFile(buffering=2**16)  # noqa: SIM115
        self._spools[spool].write(b"%d %b" % (self._count, line))
        self._count += 1
        self.answered[split] += example.demonstrates
        if split == "train":
            self.seen["labels"].update(facts.get("labels", ()))
            for fact in facts.keys() & FACTS:
                self.seen[fact].add(facts[fact])

    def finish(self, earlier: Sequence[str] = ()) -> None:
        """`earlier` are the ids of the rows that the starting model was trained on."""
        if param := self.task.undecided_input:
            self.account.require_decided(param)
        self._earlier = earlier
        self._splitter.resolve(earlier)

    def examples(self, split: Split) -> list[Example]:
        return [Example(**json.loads(line)) for line in self._lines(split)]

    def size(self, split: Split) -> int:
        return int((self._splitter.splits == SPLITS.index(split)).sum())

    def counts(self) -> Row:
        overlap = {"near_duplicates_of_train": dict(self._splitter.overlap)} if self._splitter.overlap else {}
        rows = {split: self.size(split) for split in SPLITS}
        return {"rows": rows, "dropped": dict(sorted(self.dropped.items())), **overlap}

    def describe(self) -> str:
        lines = [self.sizes(), *self.account.lines()]
        lines += [f"Inferred task.{name}: {json.dumps(value)[:300]}." for name, value in self.inferred.items()]
        lines += [
            f"{count} of the {self.size(split)} rows in your {split} file are near-duplicates of training rows with "
            "the same answer, which flatters their score."
            for split in SPLITS
            if (count := self._splitter.overlap[split])
        ]
        return "\n".join(lines)

    def sizes(self) -> str:
        lines = [", ".join(f"{self.size(split)} {split}" for split in SPLITS) + " rows."]
        return "\n".join(lines + [f"Dropped {count}: {cause}." for cause, count in sorted(self.dropped.items())])

    def first(self, split: Split) -> Example:
        return Example(**json.loads(next(self._lines(split))))

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{split}.jsonl" for split in SPLITS]
        for split, path in zip(SPLITS, paths, strict=True):
            with path.open("wb", buffering=2**20) as file:
                file.writelines(self._lines(split))
        inferred = {"inferred": self.inferred} if self.inferred else {}
        if self._earlier:
            write_earlier_ids(folder, self._earlier)
        follows = {"follows_release": True} if self._earlier else {}
        write_versioned(folder / "manifest.json", {"hash": digest_files(paths), **inferred, **follows})

    def _group(self, row: Record, notes: Notes) -> str:
        if not self._data.group_column:
            return ""
        if (key := column_key(self._data.group_column)) not in row:
            raise UserError(f"it has no column `{key}`. Add it, or change data.group_column")
        notes.use(key, "the group")
        return folded(text_of(row[key], key))

    def _lines(self, split: Split) -> Iterator[bytes]:
        splitter, place = self._splitter, SPLITS.index(split)
        for _, spool in sorted(item for item in self._spools.items() if item[0][0] == split):
            spool.seek(0)
            numbered = ((int(number), line) for number, _, line in (entry.partition(b" ") for entry in spool))
            kept = [(splitter.ids.item(row), row, line) for row, line in numbered if splitter.splits.item(row) == place]
            for number, row, line in sorted(kept):
                if row in splitter.groups or not line.endswith(b'"%016x"}\n' % number):
                    example = json.loads(line) | {"id": f"{number:016x}"}
                    example["facts"] |= {"group": splitter.groups[row]} if row in splitter.groups else {}
                    yield _line_of(Example(**example))
                else:
                    yield line


def _close_all(files: dict[tuple[Split, int], IO[bytes]]) -> None:
    for file in files.values():
        file.close()


class _Reader:
    """Reads the files of a data set, and knows which row it is at."""

    def __init__(self, task: "Task", data: DataParams, files: dict[Split, Path], answers: Answers | None) -> None:
        self._columns, self._data, self._files, self._answers = task.columns, data, files, answers
        self._place, self._is_taught = "", False

    def records(self, *splits: Split) -> Iterator[Record]:
        for split in splits or self._files:
            for place, record in read_records(self._files[split], self._columns, self._data.encoding):
                cells = self._answers.get(key_of(record)) if self._answers else None
                self._place, self._is_taught = place, bool(cells)
                yield filled(record, cells) if cells else record
                self._place = ""  # the readers name their own

    def read_with(self, task: "Task", inferred: Row) -> Prepared:
        found = Prepared(task, inferred, self._data, list(self._files))
        for given in self._files:
            for record in self.records(given):
                found.add(record, given, self._is_taught)
        return found

    @contextmanager
    def naming_places(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            path = str(Path(self._data.path))
            place = self._place or path * (not str(error).startswith((path, "task", "data.")))
            raise UserError(f"{place}: " * bool(place) + f"{str(error).removesuffix('.')}.") from None


def prepare(
    task: "Task", data: DataParams, needed: list[Split], answers: Answers | None = None, earlier: Sequence[str] = ()
) -> Prepared:
    reader = _Reader(task, data, files := split_files(Path(data.path)), answers)
    with reader.naming_places():
        prepared = reader.read_with(*task.fitted(reader.records()))
        if prepared.answered["train"] and (narrowed := prepared.task.trained_on(prepared.seen["labels"])):
            prepared = reader.read_with(*narrowed)
        prepared.finish(earlier)
    for split in ("train", *needed):
        if not prepared.size(split):
            remedy = "Add rows" if split == "train" or split in files else f"Add rows, or raise data.{split}_share"
            raise UserError(f"{data.path} leaves no {split} rows: {' '.join(prepared.sizes().split())} {remedy}.")
    return prepared


def prepare_held_out(task: "Task", data: DataParams) -> Prepared:
    """All rows of one file as the test split, for a task whose model is already trained."""
    reader = _Reader(task, data, {"test": Path(data.path)}, None)
    with reader.naming_places():
        (prepared := reader.read_with(task.for_new_rows(reader.records), {})).finish()
    return prepared


def _line_of(example: Example) -> bytes:
    line = _encode(vars(example))
    if "\\ud" in line:
        try:
            json.dumps(vars(example), ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError:
            raise UserError("it holds half of an escaped character, such as a cut-off emoji. Remove it") from None
    if len(line) > MAX_ROW and sum(len(message["content"]) for message in example.messages) > MAX_ROW:
        raise UserError(TOO_LONG.rstrip("."))
    return f"{line}\n".encode()
