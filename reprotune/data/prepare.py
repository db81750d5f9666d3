"""Validate, deduplicate and split records, and count every row that is left out."""

import json
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from reprotune import UserError
from reprotune.data.reading import read_records, split_files
from reprotune.formats.examples import SPLITS, Example, Split
from reprotune.formats.params import DataParams
from reprotune.formats.storage import Row, digest, digest_files, write_versioned
from reprotune.tasks.protocol import Dropped, Task


@dataclass
class Prepared:
    """`splits` holds examples by id."""

    splits: dict[Split, dict[str, Example]] = field(default_factory=lambda: {split: {} for split in SPLITS})
    dropped: Counter[str] = field(default_factory=Counter)
    oddities: Counter[str] = field(default_factory=Counter)

    def examples(self, split: Split) -> list[Example]:
        return [example for _, example in sorted(self.splits[split].items())]

    def counts(self) -> Row:
        return {
            "rows": {split: len(rows) for split, rows in self.splits.items()},
            "dropped": dict(sorted(self.dropped.items())),
        }

    def describe(self) -> str:
        lines = [", ".join(f"{len(rows)} {split}" for split, rows in self.splits.items()) + " rows."]
        lines += [f"Dropped {count}: {cause}." for cause, count in sorted(self.dropped.items())]
        lines += [f"Kept {count} with {oddity}." for oddity, count in sorted(self.oddities.items())]
        return "\n".join(lines)

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{split}.jsonl" for split in SPLITS]
        for split, path in zip(SPLITS, paths, strict=True):
            with path.open("w", encoding="utf-8", newline="\n") as file:
                file.writelines(json.dumps(vars(example)) + "\n" for example in self.examples(split))
        write_versioned(folder / "manifest.json", {"hash": digest_files(paths)})


def prepare(task: Task, data: DataParams, needed: list[Split]) -> Prepared:
    """A row's split depends on its content alone, so adding or reordering rows never moves an old one."""
    files, prepared = split_files(Path(data.path)), Prepared()
    shares = {"test": data.test_share, "validation": data.validation_share}
    # Held-out files come first, so that a leaked row stays held out.
    for given in (split for split in reversed(SPLITS) if split in files):
        for place, record in read_records(files[given]):
            try:
                example = _identified(task.example(record))
            except Dropped as cause:
                prepared.dropped[str(cause)] += 1
                continue
            except UserError as error:
                raise UserError(f"{place}: {error}.") from None
            split = given if given != "train" else _split_by_hash(example.id, shares, files)
            earlier = next((name for name, rows in prepared.splits.items() if example.id in rows), None)
            if earlier is None:
                prepared.splits[split][example.id] = example
                prepared.oddities.update(task.oddities(record))
            elif earlier != split:
                prepared.dropped[f"also in {earlier}"] += 1
            else:
                same = prepared.splits[split][example.id].answer == example.answer
                prepared.dropped["duplicate" if same else "duplicate with another answer"] += 1
    if data.max_rows and (surplus := prepared.examples("train")[data.max_rows :]):
        prepared.dropped["over data.max_rows"] = len(surplus)
        for example in surplus:
            del prepared.splits["train"][example.id]
    for split in ("train", *needed):
        if not prepared.splits[split]:
            remedy = "Add rows" if split == "train" or split in files else f"Add rows, or raise data.{split}_share"
            raise UserError(f"{data.path} leaves no {split} rows: {' '.join(prepared.describe().split())} {remedy}.")
    return prepared


def _identified(example: Example) -> Example:
    """The id omits the system message, case and spacing, so a reworded instruction keeps rows in their splits."""
    said = [" ".join(str(m["content"]).casefold().split()) for m in example.prompt if m["role"] != "system"]
    try:
        json.dumps(example.messages, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise UserError("it holds half of an escaped character, such as a cut-off emoji. Remove it") from None
    return Example(example.messages, example.facts, digest(said))


def _split_by_hash(identity: str, shares: dict[str, float], files: dict[Split, Path]) -> Split:
    """Test takes the low end and validation the high end, so changing one share leaves the other split alone.

    The id's last digits decide, since examples are ordered by its first.
    """
    point = int(identity[-8:], 16) / 16**8
    if "test" not in files and point < shares["test"]:
        return "test"
    return "validation" if "validation" not in files and point >= 1 - shares["validation"] else "train"
