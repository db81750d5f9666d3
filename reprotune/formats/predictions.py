"""What `evaluate` keeps of a model: every prediction, and the task's figures."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from reprotune.formats.examples import Message, Split, last_said
from reprotune.formats.storage import Row, read_versioned, rounded, write_versioned


@dataclass(frozen=True)
class Prediction:
    id: str
    messages: list[Message]
    expected: str
    score: float
    reward: float | None
    truncated: bool
    outcome: Row
    prompt_tokens: int
    sampled_tokens: int

    @property
    def asked(self) -> str:
        return last_said(self.messages, "user")

    @property
    def reply(self) -> str:
        return last_said(self.messages, "assistant")


@dataclass(frozen=True)
class Evaluation:
    """One model on one split."""

    predictions: list[Prediction]
    metrics: dict[str, float]
    breakdown: list[Row]

    @property
    def scores(self) -> dict[str, float]:
        return {row.id: row.score for row in self.predictions}

    @property
    def score(self) -> float:
        return fmean(self.scores.values())

    def figures(self) -> Row:
        return rounded({"rows": len(self.predictions), "score": self.score, **self.metrics})


Evaluations = dict[Split, Evaluation]


def write_evaluations(path: Path, splits: Mapping[Split, Evaluation]) -> None:
    content = {
        split: {**vars(found), "predictions": list(map(vars, found.predictions))} for split, found in splits.items()
    }
    write_versioned(path, {"splits": content})


def read_evaluations(path: Path) -> Evaluations:
    return evaluations_of(read_versioned(path))


def evaluations_of(content: Row) -> Evaluations:
    return {
        split: Evaluation([Prediction(**row) for row in found["predictions"]], found["metrics"], found["breakdown"])
        for split, found in content["splits"].items()
    }
