"""The task. A reply's reward is the weighted sum of the rewards that give a verdict on it."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from reprotune.formats.examples import Example, Message
from reprotune.formats.records import Cells, Record, column_key, fields, folded
from reprotune.formats.storage import Row
from reprotune.formats.task_params import BUILT_IN_REWARDS, CustomParams, RewardParams
from reprotune.tasks import conversations
from reprotune.tasks.custom.built_in import REFERENCES, built_in, reference_of
from reprotune.tasks.custom.functions import Function, Values, call_all
from reprotune.tasks.protocol import Dropped, Grade, Summary, Task, Transcript, mean_parts, scores_by

_GAPS = {"", "nan", "na", "n/a", "#n/a", "null"}  # in a column of numbers
_WHOLE = r"-?(0|[1-9]\d{0,17})"  # a code such as 007 stays text
_KINDS: dict[str, tuple[re.Pattern[str], Callable[[str], Any]]] = {
    "whole": (re.compile(_WHOLE), int),
    "decimal": (re.compile(rf"{_WHOLE}(\.\d+)?([eE][+-]?\d\d?)?"), float),
    "truth": (re.compile("true|false", re.IGNORECASE), lambda cell: cell.lower() == "true"),
}


@dataclass(frozen=True)
class Custom(Task):
    """`kinds` has every column of the data, with the types that all its cells in a CSV file fit."""

    params: CustomParams
    kinds: dict[str, list[str]] = field(default_factory=dict)

    @property
    def system(self) -> str | None:
        return self.params.system

    @property
    def columns(self) -> list[str]:
        return conversations.known_columns(self.params)

    @cached_property
    def figure_names(self) -> list[str]:
        """A reward's own name, with its number where it has a namesake or would hide another figure."""
        names = [reward.name.rpartition(":")[2] for reward in self.params.rewards]
        taken = [*names, "reward", "score", "rows", "std", "ungraded"]
        return [f"{name}_{number}" if taken.count(name) > 1 else name for number, name in enumerate(names, 1)]

    def fitted(self, records: Iterable[Record]) -> tuple[Task, Row]:
        kinds: dict[str, list[str]] = {}
        for record in records:
            for name, value in record.items():
                fitting = kinds[name] if name in kinds else kinds.setdefault(name, list(_KINDS))
                if fitting and isinstance(record, Cells) and (cell := folded(value)) not in _GAPS:
                    kinds[name] = [k for k in fitting if _KINDS[k][0].fullmatch(cell) and not record.is_unclear(name)]
        for function in self._functions.values():
            function.require(kinds)
        _ = self._built_ins  # so that a bad pattern shows now
        return replace(self, kinds=kinds), {}

    def example(self, record: Record) -> Example:
        """All columns are kept for the rewards, whichever ones they use today: a new reward must not rerun SFT."""
        prompt, answer, is_chat = conversations.read_conversation(fields(record), self.params)
        columns = {name: self._typed(record, name) for name in self.kinds or record if column_key(name) != "prompt"}
        example = Example(
            [*conversations.with_system(prompt, self.system), *answer], {"columns": columns, "chat": is_chat}
        )
        for reward in self.params.rewards:
            if "column" in BUILT_IN_REWARDS.get(reward.name, ()) and not _has_reference(example, reward):
                raise Dropped(f"no answer for the reward {reward.name} to compare with")
        return example

    def _typed(self, record: Record, name: str) -> Any:
        """Numbers in a CSV file reach rewards as numbers, and empty cells as None, as they do through `datasets`."""
        value = record.get(name)
        if not isinstance(record, Cells) or value is None:
            return value
        if not (kinds := self.kinds.get(name)):
            return value.strip() or None
        return None if (cell := folded(value)) in _GAPS else _KINDS[kinds[0]][1](cell)

    def oddities(self, record: Record, example: Example) -> list[str]:
        cells = example.facts["columns"] if isinstance(record, Cells) else {}
        found = [f"a number in {name!r}, a column that rewards get as text" for name in cells if _is_spelt(cells[name])]
        return found if example.demonstrates else [*found, "no answer, so that SFT passes over them"]

    def prompt(self, given: str | Record) -> list[Message]:
        return conversations.with_system(conversations.read_input(given, self.params), self.system)

    def parse(self, reply: str, truncated: bool = False) -> str:
        return reply.strip()

    def grade(self, transcripts: Sequence[Transcript]) -> list[Grade]:
        chat = self.params.conversational
        chat = any(row.example.facts["chat"] for row in transcripts) if chat is None else chat
        results, logged = call_all(list(self._functions.values()), transcripts, chat)
        found: dict[int, Values] = dict(zip(self._functions, results, strict=True))
        for number, check in self._built_ins.items():
            references = [reference_of(row.example, self.params.rewards[number]) for row in transcripts]
            pairs = zip(transcripts, references, strict=True)
            found[number] = [0.0 if row.truncated else check(row.reply, reference) for row, reference in pairs]
        return [
            self._weighed([found[number][row] for number in sorted(found)], logged) for row in range(len(transcripts))
        ]

    def _weighed(self, values: Values, logged: Row) -> Grade:
        entries = zip(self.figure_names, self.params.rewards, values, strict=True)
        given = [(name, reward.weight, value) for name, reward, value in entries if value is not None]
        total = sum(weight * value for _, weight, value in given) if given else None
        parts = {f"logged_{name}": value for name, value in logged.items()} | {name: value for name, _, value in given}
        return Grade(total, total, parts)

    def summarize(self, transcripts: Sequence[Transcript], grades: Sequence[Grade]) -> Summary:
        means = mean_parts(grades)
        breakdown = [row for fact in ("domain", "difficulty") for row in scores_by(fact, transcripts, grades)]
        return Summary({name: means[name] for name in self.figure_names if name in means}, breakdown)

    @cached_property
    def _functions(self) -> dict[int, Function]:
        """Loaded on first use: a release predicts without the project's files."""
        rewards = enumerate(self.params.rewards)
        return {number: Function(reward.name) for number, reward in rewards if reward.name not in BUILT_IN_REWARDS}

    @cached_property
    def _built_ins(self) -> dict[int, Callable[[str, str], float]]:
        rewards = enumerate(self.params.rewards)
        return {number: built_in(reward) for number, reward in rewards if reward.name in BUILT_IN_REWARDS}


def _is_spelt(cell: Any) -> bool:
    return isinstance(cell, str) and bool(re.fullmatch(r"-?\d[\d.,\s]*", cell))


def _has_reference(example: Example, reward: RewardParams) -> bool:
    """A row with an empty answer is dropped. Data with no such column at all is an error."""
    if not example.answer and not reward.column:
        names = fields(example.facts["columns"]).keys()
        if names & {*conversations.ANSWERS, *conversations.CHATS} and names.isdisjoint(REFERENCES):
            return False
    return bool(reference_of(example, reward))
