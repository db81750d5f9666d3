"""The task interface: what to learn, in messages and rewards, with no tokens and no torch."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, ClassVar, Protocol

from reprotune import UserError
from reprotune.chat.constraints import Grammar
from reprotune.formats.examples import Example, Message, last_said
from reprotune.formats.params import Params, Section
from reprotune.formats.predictions import Prediction
from reprotune.formats.records import Notes, Record
from reprotune.formats.storage import Row

AT_THE_END = (10**9, 10**9)
_MAX_GROUPS = 30  # a table of more groups is no summary


class Episode(Protocol):
    """One conversation with the model, used once."""

    def start(self) -> list[Message]:
        """The opening messages."""

    def respond(self, reply: Message) -> list[Message]:
        """The messages that follow the model's reply. An empty list ends the episode."""

    def outcome(self) -> Row:
        """What grading needs to know beyond the messages, in JSON types.

        With many turns it has `actions`, where None is a malformed one, and whether the episode was `completed`.
        """
        return {}

    def close(self) -> None:
        """Let go of what the episode holds, however it ended. It may be called twice."""
        return


@dataclass(frozen=True)
class OneTurn(Episode):
    prompt: list[Message]

    def start(self) -> list[Message]:
        return self.prompt

    def respond(self, reply: Message) -> list[Message]:
        return []


@dataclass(frozen=True)
class Transcript:
    """A finished episode. `truncated` says that a limit cut it short, and `tokens` are the ids of its replies.

    `progress` is GRPO's step, from 0, and its number of steps. Held-out rows are all graded as at the end.
    `opening` is the number of messages that it began with. `thinking_cut` says that a reply's reasoning was closed at
    its budget. `decoded` is the last reply and `trl_messages` follow the opening, both as TRL gives them to a reward.
    """

    example: Example
    messages: list[Message]
    truncated: bool = False
    outcome: Row = field(default_factory=dict)
    tokens: Sequence[int] = ()
    progress: tuple[int, int] = AT_THE_END
    opening: int = -1
    episode: Episode | None = field(default=None, compare=False)
    thinking_cut: bool = False
    decoded: str | None = None
    trl_messages: list[Message] | None = None
    logprobs: dict[str, float] = field(default_factory=dict)  # of each option, where the reply is the likeliest one

    @property
    def reply(self) -> str:
        """The content and calls of the model's last reply, without its reasoning."""
        return last_said(self.messages, "assistant")

    @property
    def last_message(self) -> Message:
        return next(message for message in reversed(self.messages) if message["role"] == "assistant")

    @property
    def whole_reply(self) -> str:
        """The last reply with any reasoning, as it was written."""
        return self.reply if self.decoded is None else self.decoded


def replayed(example: Example, kept: Prediction) -> Transcript:
    return Transcript(example, kept.messages, kept.truncated, kept.outcome, opening=kept.opening or -1)


@dataclass(frozen=True)
class Grade:
    """`reward` is what GRPO climbs, and `score` averages to the headline metric. None is no verdict.

    `credit` holds the rewards of single turns, for `grpo.turn_credit`. A task of one turn needs none.
    """

    reward: float | None
    score: float | None
    parts: dict[str, float] = field(default_factory=dict)
    credit: Sequence[float] = ()
    reason: str = ""  # a judge's


@dataclass(frozen=True)
class Summary:
    """A few `metrics` for `dvc exp show`, and a `breakdown` whose rows have a `group`, `rows` and a `score`."""

    metrics: dict[str, float]
    breakdown: list[Row]
    reliability: list[Row] = field(default_factory=list)


# By method: its score on each row, its episodes for the task to grade, or None if its model could not be downloaded.
Baselines = Mapping[str, Sequence[float] | Sequence[Transcript] | None]


class TaskParams(Section):
    """A task's module calls its subclass `Params`. `private` names the params that a release must not publish."""

    private: ClassVar[frozenset[str]] = frozenset()
    name: str = ""

    def task(self, run: Params) -> "Task":
        raise NotImplementedError


class Task(Protocol):
    """Tasks inherit from it, for the defaults of a one-turn task."""

    is_open_ended: ClassVar[bool] = False  # whether a judge, if there is one, compares its replies in the report
    compared: ClassVar[dict[str, str]] = {}  # the parts of a grade that get a paired interval, with their titles

    @property
    def has_reward(self) -> bool:
        return True

    @property
    def score_name(self) -> str:
        """What people call the headline metric."""
        return "reward"

    @property
    def top_score(self) -> float | None:
        """What a right answer scores, where the task knows that."""
        return None

    @property
    def max_turns(self) -> int | None:
        """Where an episode of many turns is cut short. None for a task of one turn."""
        return None

    @property
    def is_remote(self) -> bool:
        """Whether episodes wait for a server, and so are better played side by side in threads."""
        return False

    @property
    def system(self) -> str | None:
        """The instruction that the task gives with every row."""

    @property
    def grammar(self) -> Grammar | None:
        """The form of a valid answer, if the task has one."""
        return None

    @property
    def columns(self) -> Sequence[str]:
        """The columns that it looks for, by which a table's header is found."""

    @property
    def undecided_input(self) -> str | None:
        """The param that names the model's input, while it is unset: an unused column might then be a part of that."""
        return None

    @property
    def has_one_answer(self) -> bool:
        """Whether rows that give one prompt different answers contradict each other."""
        return False

    @property
    def metric_names(self) -> Sequence[str]:
        """The reward's parts and the task's `measures`, on which a curriculum may move."""
        return ()

    def fitted(self, records: Iterable[Record]) -> tuple["Task", Row]:
        """The task once it has seen all records, and the params that it has inferred from them."""
        return self, {}

    def for_new_rows(self, records: Callable[[], Iterable[Record]]) -> "Task":
        """A release's task, ready to score these records. Its prompt and its answers stay as they were trained."""
        return self.fitted(records())[0]

    def trained_on(self, labels: Collection[str]) -> tuple["Task", Row] | None:
        """As `fitted`, if the training rows have only these of the labels that were inferred from all rows."""
        return None

    def example(self, record: Record, notes: Notes) -> Example:
        """Render a raw record. Raises `Dropped` for an empty one and `UserError` for a malformed one."""

    def for_teacher(self) -> "Task":
        """The task with a prompt that a model can follow without having been trained on it."""
        return self

    def unanswered_column(self, record: Record) -> str | None:
        """The column for a teacher's answer, if the record lacks one."""
        raise UserError("this task cannot learn from a teacher's answers. Set teacher.url to null")

    def answer_cell(self, record: Record, reply: Message) -> Any:
        """A teacher's reply as a cell of that column, or None if the reply is no answer."""
        return [reply] if reply.get("tool_calls") else reply["content"]

    def held_out(self, example: Example) -> list[Example]:
        """The rows that evaluation makes of an example."""
        return [example]

    def references(self, example: Example) -> list[list[Message]]:
        """Chats for evaluation to score. `grade` finds their log-probs per trained token in the fact `logprobs`."""
        return []

    def episode(self, example: Example, seed: int) -> Episode:
        """A new episode. A group's episodes get the same `seed`, so that they meet the same random events."""
        return OneTurn(example.prompt)

    def grade(self, transcripts: Sequence[Transcript]) -> list[Grade]:
        """Grade all of a step's episodes in one call, so that judges can batch."""

    def measures(self, grades: Sequence[Grade]) -> dict[str, float]:
        """Metrics that are no mean of a part, such as ECE, for GRPO's log and for curricula."""
        return {}

    def weakness(self, grades: Sequence[Grade]) -> float:
        """How much a domain with these grades needs training."""
        return -mean_parts(grades)["reward"]

    def summarize(self, transcripts: Sequence[Transcript], grades: Sequence[Grade]) -> Summary:
        """The task's metrics for one split."""

    def baselines(self, train: Sequence[Example], held_out: Sequence[Transcript]) -> Baselines:
        """Simple methods on the rows of `held_out`, which are the released model's episodes."""
        return {}

    def prompt(self, given: str | Record) -> list[Message]:
        """The messages for a text or an unlabelled record: the same ones that training used."""

    def parse(self, reply: str, truncated: bool = False) -> Any:
        """A reply as the value that a caller wants, in JSON types."""

    def parse_calls(self, calls: list[tuple[str, Row]]) -> Any:
        """The same for a reply that calls tools."""
        return [{"name": name, "arguments": arguments} for name, arguments in calls]


def mean_parts(grades: Sequence[Grade]) -> dict[str, float]:
    """The mean of each part, of the reward and of the score, over the grades that have it."""
    values = defaultdict(list)
    for grade in grades:
        for name, value in {**grade.parts, "reward": grade.reward, "score": grade.score}.items():
            if value is not None:
                values[name].append(value)
    return {name: fmean(found) for name, found in values.items()}


def grades_by(fact: str, transcripts: Sequence[Transcript], grades: Sequence[Grade]) -> dict[str, list[Grade]]:
    """Grades under names such as `domain: math`. Rows with no such fact, or no verdict, are left out."""
    groups = defaultdict(list)
    for transcript, grade in zip(transcripts, grades, strict=True):
        if fact in transcript.example.facts and grade.score is not None:
            groups[f"{fact}: {transcript.example.facts[fact]}"].append(grade)
    return dict(sorted(groups.items())) if len(groups) <= _MAX_GROUPS else {}


def scores_by(fact: str, transcripts: Sequence[Transcript], grades: Sequence[Grade]) -> list[Row]:
    groups = grades_by(fact, transcripts, grades)
    return [{"group": name, "rows": len(held), "score": mean_parts(held)["score"]} for name, held in groups.items()]
