"""What `evaluate` keeps of a model: every prediction, and the task's metrics."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from reprotune import UserError
from reprotune.formats.examples import Message, Split, last_said, said
from reprotune.formats.storage import Row, read_versioned, rounded, write_versioned

Scores = Mapping[str, float | None]  # by example id; None where the reward gave no verdict


def graded(scores: Scores) -> list[float]:
    if found := [score for score in scores.values() if score is not None]:
        return found
    raise UserError(f"The reward returned None for all {len(scores)} held-out replies, so there is no score. Fix it.")


def mean_score(scores: Scores) -> float:
    return fmean(graded(scores))


def graded_in_all(*sides: Scores) -> dict[str, list[float]]:
    """Each side's score, for the rows that every side has a verdict on. Only these rows can be compared."""
    first = sides[0]
    for side in sides:
        if side.keys() != first.keys():
            raise UserError(
                f"The two evaluations cover different rows ({len(first)} and {len(side)}, of which "
                f"{len(first.keys() & side.keys())} are in both), so their scores cannot be compared. "
                "Evaluate both with the same data.*, model.max_tokens and evaluate.max_rows."
            )
    found = {row: [score for side in sides if (score := side[row]) is not None] for row in sorted(first)}
    if shared := {row: scores for row, scores in found.items() if len(scores) == len(sides)}:
        return shared
    raise UserError(
        f"On each of the {len(first)} held-out rows the reward returned None for one of the models, so they cannot be "
        "compared. Make it return a number for a bad reply."
    )


def paired_means(*sides: Scores) -> list[float]:
    return [fmean(column) for column in zip(*graded_in_all(*sides).values(), strict=True)]


@dataclass(frozen=True)
class Prediction:
    id: str
    messages: list[Message]
    expected: str
    score: float | None
    reward: float | None
    truncated: bool
    outcome: Row
    prompt_tokens: int
    sampled_tokens: int
    parts: dict[str, float] = field(default_factory=dict)
    passes: int | None = None  # among the samples for pass@k, if any were drawn
    opening: int | None = None  # how many messages an episode of many turns began with
    thinking_cut: bool = False
    group: str | None = None  # rows of one group, such as the turns of a conversation, are not independent
    reason: str = ""  # a judge's
    logprobs: dict[str, float] = field(default_factory=dict)  # of each label, where a row has one and all were scored
    reply_logprob: float | None = None

    @property
    def asked(self) -> str:
        return last_said(self.messages[: self.opening], "user")

    @property
    def reply(self) -> str:
        """Of many turns, all that followed the opening. `>` marks what the model was told."""
        if self.opening is None:
            return last_said(self.messages, "assistant")
        return "\n".join("> " * (told["role"] != "assistant") + said(told) for told in self.messages[self.opening :])


@dataclass(frozen=True)
class Evaluation:
    """One model on one split."""

    predictions: list[Prediction]
    metrics: dict[str, float]
    breakdown: list[Row]
    reliability: list[Row] = field(default_factory=list)

    @property
    def scores(self) -> Scores:
        return {row.id: row.score for row in self.predictions}

    @property
    def groups(self) -> dict[str, str]:
        return {row.id: row.group for row in self.predictions if row.group is not None}

    @property
    def score(self) -> float:
        return mean_score(self.scores)

    def headline(self) -> Row:
        return rounded({"rows": len(self.predictions), "score": self.score, **self.metrics})


Evaluations = dict[Split, Evaluation]


def write_evaluations(path: Path, splits: Mapping[Split, Evaluation], versions: Row | None = None) -> None:
    """`versions` are those of the libraries, for `training` and for `evaluation`."""
    content = {
        split: {**vars(found), "predictions": list(map(vars, found.predictions))} for split, found in splits.items()
    }
    write_versioned(path, {"splits": content, "versions": versions or {}})


def read_evaluations(path: Path) -> Evaluations:
    return evaluations_of(read_versioned(path))


def evaluations_of(content: Row) -> Evaluations:
    return {
        split: Evaluation(**found | {"predictions": [Prediction(**row) for row in found["predictions"]]})
        for split, found in content["splits"].items()
    }
