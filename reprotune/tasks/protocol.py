"""The task seam: what to learn, in messages and rewards, with no tokens and no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from reprotune.formats.examples import Example, Message, last_said
from reprotune.formats.storage import Row


class Dropped(Exception):
    """A record that holds nothing to learn from. Its message is the cause under which it is counted."""


class Episode(Protocol):
    """One conversation with the model, used once."""

    def start(self) -> list[Message]:
        """The opening messages."""

    def respond(self, reply: str) -> list[Message]:
        """The messages that follow the model's reply. An empty list ends the episode."""

    def outcome(self) -> Row:
        """What grading needs to know beyond the messages, in JSON types."""


@dataclass(frozen=True)
class OneTurn:
    prompt: list[Message]

    def start(self) -> list[Message]:
        return self.prompt

    def respond(self, reply: str) -> list[Message]:
        return []

    def outcome(self) -> Row:
        return {}


@dataclass(frozen=True)
class Transcript:
    """A played episode. `truncated` says that a token limit cut it short."""

    example: Example
    messages: list[Message]
    truncated: bool = False
    outcome: Row = field(default_factory=dict)

    @property
    def reply(self) -> str:
        """The model's last reply."""
        return last_said(self.messages, "assistant")


@dataclass(frozen=True)
class Grade:
    """`reward` is what GRPO climbs, or None when the grader could not judge.

    `score` averages to the headline metric.
    """

    reward: float | None
    score: float
    parts: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Summary:
    """A few `metrics` for `dvc exp show`, and a `breakdown` whose rows have a `group`, `rows` and a `score`."""

    metrics: dict[str, float]
    breakdown: list[Row]


class Task(Protocol):
    @property
    def score_name(self) -> str:
        """What people call the headline metric."""

    def example(self, record: Mapping[str, Any]) -> Example:
        """Render a raw record. Raises `Dropped` for an empty one and `UserError` for a malformed one."""

    def oddities(self, record: Mapping[str, Any]) -> list[str]:
        """What is unusual about a record that is kept, for `preprocess` to count."""

    def episode(self, example: Example, seed: int) -> Episode:
        """A new episode. A group's episodes get the same `seed`, so that they share their luck."""

    def grade(self, transcripts: Sequence[Transcript]) -> list[Grade]:
        """Grade all of a step's episodes in one call, so that judges can batch."""

    def summarize(self, transcripts: Sequence[Transcript]) -> Summary:
        """The task's figures for one split."""

    def baselines(self, train: Sequence[Example], held_out: Sequence[Example]) -> dict[str, list[float]]:
        """Scores on `held_out`, row by row, of simple methods that use no language model."""

    def prompt(self, given: str | Mapping[str, Any]) -> list[Message]:
        """The messages for a text or an unlabelled record: the same ones that training used."""

    def parse(self, reply: str) -> Any:
        """A reply as the value that a caller wants, in JSON types."""
