"""The task: prompts, perhaps answers, and the user's choice of rewards."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from reprotune.formats.examples import Example, Message
from reprotune.formats.records import Cells, Record, column_key, fields
from reprotune.formats.storage import Row
from reprotune.formats.task_params import BUILT_IN_REWARDS, CustomParams, RewardParams
from reprotune.tasks import conversations
from reprotune.tasks.custom import cells
from reprotune.tasks.custom.built_in import REFERENCES, reference_of
from reprotune.tasks.custom.rewards import Rewards
from reprotune.tasks.protocol import Dropped, Grade, Summary, Task, Transcript


@dataclass(frozen=True)
class Custom(Task):
    params: CustomParams
    kinds: cells.Kinds = field(default_factory=dict)

    @property
    def system(self) -> str | None:
        return self.params.system

    @property
    def columns(self) -> list[str]:
        return conversations.known_columns(self.params)

    @property
    def figure_names(self) -> list[str]:
        return self._rewards.names

    def fitted(self, records: Iterable[Record]) -> tuple[Task, Row]:
        self._rewards.require(kinds := cells.kinds_of(records))
        return replace(self, kinds=kinds), {}

    def example(self, record: Record) -> Example:
        """All columns are kept for the rewards, whichever ones they use today: a new reward must not rerun SFT."""
        prompt, answer, is_chat = conversations.read_conversation(fields(record), self.params)
        columns = {name: cell for name, cell in cells.typed(record, self.kinds).items() if column_key(name) != "prompt"}
        example = Example(
            [*conversations.with_system(prompt, self.system), *answer], {"columns": columns, "chat": is_chat}
        )
        for reward in self.params.rewards:
            if "column" in BUILT_IN_REWARDS.get(reward.name, ()) and not _has_reference(example, reward):
                raise Dropped(f"no answer for the reward {reward.name} to compare with")
        return example

    def oddities(self, record: Record, example: Example) -> list[str]:
        given = example.facts["columns"] if isinstance(record, Cells) else {}
        found = [f"a number in {name!r}, a column that rewards get as text" for name in given if _is_spelt(given[name])]
        return found if example.demonstrates else [*found, "no answer, so that SFT passes over them"]

    def prompt(self, given: str | Record) -> list[Message]:
        return conversations.with_system(conversations.read_input(given, self.params), self.system)

    def parse(self, reply: str, truncated: bool = False) -> str:
        return reply.strip()

    def grade(self, transcripts: Sequence[Transcript]) -> list[Grade]:
        chat = self.params.conversational
        chat = any(row.example.facts["chat"] for row in transcripts) if chat is None else chat
        return self._rewards.grade(transcripts, chat, {})

    def summarize(self, transcripts: Sequence[Transcript], grades: Sequence[Grade]) -> Summary:
        return self._rewards.summarize(transcripts, grades, self.figure_names)

    @cached_property
    def _rewards(self) -> Rewards:
        return Rewards(self.params.rewards)


def _is_spelt(cell: Any) -> bool:
    return isinstance(cell, str) and bool(re.fullmatch(r"-?\d[\d.,\s]*", cell))


def _has_reference(example: Example, reward: RewardParams) -> bool:
    """A row with an empty answer is dropped. Data with no such column at all is an error."""
    if not example.answer and not reward.column:
        names = fields(example.facts["columns"]).keys()
        if names & {*conversations.ANSWERS, *conversations.CHATS} and names.isdisjoint(REFERENCES):
            return False
    return bool(reference_of(example, reward))
