"""Memory routing: name the long-term memory categories that a marketing conversation belongs under."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, Literal
from unicodedata import normalize

from reprotune import UserError
from reprotune.data.messages import listed
from reprotune.episodes.protocol import Task, TaskParams
from reprotune.formats.examples import Example
from reprotune.formats.params import Params as RunParams
from reprotune.formats.records import Dropped, Notes, Record, fields
from reprotune.formats.storage import Row
from reprotune.tasks import classify
from reprotune.tasks.classify import labels
from reprotune.tasks.classify.labels import Answer, Labels
from reprotune.tasks.classify.task import Classify

# Label: what it covers, and how long such a memory stays useful.
CATEGORIES = {
    "company.brand_core": ("the brand's identity, values, positioning and voice", "long"),
    "company.strategic_signatures": ("the company's habitual ways of deciding", "long"),
    "company.knowledge_artifacts": ("guides, playbooks and other reference documents", "long"),
    "company.business_priorities": ("goals for the quarter and campaigns under way", "short"),
    "company.tools_config": ("software, its settings and integrations", "medium"),
    "company.performance_context": ("how campaigns did and what was learnt", "rolling"),
    "user.communication_style": ("the tone, length and format the user likes", "long"),
    "user.strategic_approach": ("the user's own values and idea of success", "long"),
    "user.role_context": ("the user's job, remit and authority", "medium"),
    "user.workflow_patterns": ("the user's routines for work and review", "medium"),
    "user.session_history": ("recent requests and topics to pick up again", "short"),
    "user.interaction_preferences": ("how the user wants advice and feedback given", "evolving"),
    "none": ("nothing worth remembering", "short"),
}
SYSTEM = (
    "You file marketing conversations in long-term memory. The categories are:\n"
    + "".join(f"- {label}: {gloss}\n" for label, (gloss, _) in CATEGORIES.items())
    + "Answer with the categories that apply, separated by commas. Use none only when no other category fits."
)
_LABELS = classify.Params(text_column="conversation", label_column="labels", labels=[*CATEGORIES], multi_label=True)
_HORIZONS = ("long", "medium", "rolling", "short", "evolving")  # a tie goes to the earlier one
_NEAR_HORIZONS = [{"long", "medium"}, {"medium", "short"}, {"medium", "rolling"}, {"short", "rolling"}]
_WEIGHTS = {"f1": 0.6, "horizon": 0.2, "scope": 0.1, "economy": 0.1}


class Params(TaskParams):
    reward: Literal["f1", "composite"] = "f1"

    def task(self, run: RunParams) -> Task:
        return MemoryRouting(reward=self.reward)


@dataclass(frozen=True)
class MemoryRouting(Classify):
    """Multi-label classification with these labels, the corpus's row format, and a second reward to choose."""

    params: classify.Params = _LABELS
    reward: Literal["f1", "composite"] = "f1"
    system = SYSTEM

    def fitted(self, records: Iterable[Record]) -> tuple[Task, Row]:
        return self, {}

    def for_new_rows(self, records: Callable[[], Iterable[Record]]) -> Task:
        return self

    def example(self, record: Record, notes: Notes) -> Example:
        example = super().example(record, notes)
        notes.use("metadata", "the part of the corpus")
        if not all(map(self.known.find, _given_labels(record))):
            notes.remark("an unknown label, which is left out")
        if any(name in example.prompt[-1]["content"].lower() for name in CATEGORIES if "." in name):
            notes.remark("a label spelt out in the conversation")
        return replace(example, facts=example.facts | {"part": _part(record)})

    def given_labels(self, record: Record, notes: Notes) -> list[str]:
        given = _given_labels(record)
        known = [label for name in given if (label := self.known.find(name))]
        if given and not known:
            nearest = difflib.get_close_matches(given[0], CATEGORIES, 1, 0)[0]
            raise UserError(f"{given[0]!r} is not a label, and the row has no other. The nearest is {nearest}")
        return known

    def unanswered_column(self, record: Record) -> str | None:
        return None if fields(record).get("labels") is not None or "primary_category" in _metadata(record) else "labels"

    def text(self, given: str | Record) -> str:
        if not (transcript := _typed_transcript(given) if isinstance(given, str) else _transcript(given)):
            raise Dropped("no conversation")
        return normalize("NFC", transcript)

    def reward_of(self, answer: Answer, gold: Labels) -> tuple[float, dict[str, float]]:
        if self.reward == "f1":
            return super().reward_of(answer, gold)
        terms = _composite_terms(answer, gold)
        return sum(_WEIGHTS[name] * terms[name] for name in _WEIGHTS), terms


def _composite_terms(answer: Answer, gold: Labels) -> dict[str, float]:
    if not answer.labels:
        return dict.fromkeys(_WEIGHTS, 0.0)
    horizons = {_horizon(answer.labels), _horizon(gold)}
    return {
        "f1": labels.f1(answer, gold),
        "horizon": 1.0 if len(horizons) == 1 else 0.5 if horizons in _NEAR_HORIZONS else 0.0,
        "scope": float(_scopes(answer.labels) == _scopes(gold)),
        "economy": 1.0 if answer.size <= 3 else {4: 0.7, 5: 0.4}.get(answer.size, 0.0),
    }


def _horizon(named: Labels) -> str:
    counts = Counter(CATEGORIES[label][1] for label in named)
    return max(_HORIZONS, key=lambda horizon: counts[horizon])


def _scopes(named: Labels) -> set[str]:
    return {label.partition(".")[0] for label in named - {"none"}}


def _transcript(record: Record) -> str:
    row = fields(record)
    if row and "conversation" not in row:
        raise UserError(f"it has no `conversation`, only {', '.join(map(repr, row))}. Put the turns under that name")
    turns = listed(row.get("conversation"), "conversation") or []
    if not isinstance(turns, list | str):
        raise UserError("`conversation` must be a list of turns, each with a `role` and a `content`")
    return "\n".join(line for turn in ([turns] if isinstance(turns, str) else turns) if (line := _line(turn)))


def _typed_transcript(text: str) -> str:
    """A text as training would render it: turns start at `user:` or `assistant:`, and the first is the user's."""
    first, *rest = re.split(r"(?im)^[ \t]*(user|assistant):", text)
    turns = [("user", first), *zip(rest[::2], rest[1::2], strict=True)]
    return _transcript({"conversation": [{"role": role, "content": content} for role, content in turns]})


def _line(turn: Any) -> str:
    if isinstance(turn, str):
        return turn.strip()
    said = fields(turn)
    content = said.get("content") or ""
    if not isinstance(content, str) or (turn and "content" not in said):
        raise UserError("each turn of `conversation` must be a text, or an object with a `role` and a text `content`")
    role = normalize("NFKC", str(said.get("role") or "unknown")).strip().rstrip(".:").upper()
    return f"{role}: {' '.join(content.split())}" if content.strip() else ""


def _metadata(record: Record) -> dict[str, Any]:
    return fields(fields(record).get("metadata"))


def _given_labels(record: Record) -> list[str]:
    given = fields(record).get("labels")
    if isinstance(given, dict):
        given = fields(given).get("categories")
    if given is None:
        given = _metadata(record).get("primary_category")
    if isinstance(given, str):
        given = [given]
    if not isinstance(given, list) or not all(isinstance(label, str) for label in given):
        raise UserError('it has no labels. Give a list, as in "labels": {"categories": ["none"]}')
    return labels.split_labels(",".join(given))


def _part(record: Record) -> str:
    """The public corpus has two parts that disagree, so each is reported. Only the first has scenario types."""
    return "mixed" if "scenario_type" in _metadata(record) else "single-label"
