"""Memory routing: name the long-term memory categories that a marketing conversation belongs under."""

import difflib
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Literal
from unicodedata import normalize

from reprotune import UserError
from reprotune.formats.examples import Example, Message
from reprotune.tasks import labels
from reprotune.tasks.labels import Answer, Labels
from reprotune.tasks.protocol import Dropped, Episode, Grade, OneTurn, Summary, Transcript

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
FORMAT_FAILURE = -1.0
_HORIZONS = ("long", "medium", "rolling", "short", "evolving")  # a tie goes to the earlier one
_NEAR_HORIZONS = [{"long", "medium"}, {"medium", "short"}, {"medium", "rolling"}, {"short", "rolling"}]
_WEIGHTS = {"f1": 0.6, "horizon": 0.2, "scope": 0.1, "economy": 0.1}


@dataclass(frozen=True)
class MemoryRouting:
    reward: Literal["f1", "composite"] = "f1"
    score_name: str = "F1"

    def example(self, record: Mapping[str, Any]) -> Example:
        prompt = self.prompt(record)
        given = _given_labels(record)
        known = [label for label in dict.fromkeys(given) if label in CATEGORIES]
        if given and not known:
            nearest = difflib.get_close_matches(given[0], CATEGORIES, 1, 0)[0]
            raise UserError(f"{given[0]!r} is not a label, and the row has no other. The nearest is {nearest}")
        gold = [label for label in known if label != "none"] or ["none"]
        answer = {"role": "assistant", "content": ", ".join(gold)}
        return Example([*prompt, answer], {"labels": gold, "part": _part(record)})

    def oddities(self, record: Mapping[str, Any]) -> list[str]:
        transcript = _transcript(record).lower()
        found = {
            "an unknown label, left out": any(label not in CATEGORIES for label in _given_labels(record)),
            "a label spelt out in the conversation": any(name in transcript for name in CATEGORIES if "." in name),
        }
        return [oddity for oddity, present in found.items() if present]

    def prompt(self, given: str | Mapping[str, Any]) -> list[Message]:
        transcript = _typed_transcript(given) if isinstance(given, str) else _transcript(given)
        if not transcript:
            raise Dropped("no conversation")
        return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": normalize("NFC", transcript)}]

    def parse(self, reply: str) -> list[str]:
        named = labels.parse_answer(reply, CATEGORIES).labels
        return [label for label in CATEGORIES if label in named]

    def episode(self, example: Example, seed: int) -> Episode:
        return OneTurn(example.prompt)

    def grade(self, transcripts: Sequence[Transcript]) -> list[Grade]:
        return [self.grade_reply(transcript.reply, _gold(transcript.example)) for transcript in transcripts]

    def grade_reply(self, reply: str, gold: Labels) -> Grade:
        answer = labels.parse_answer(reply, CATEGORIES)
        terms = _composite_terms(answer, gold) if self.reward == "composite" else {"f1": labels.f1(answer, gold)}
        parts = {**terms, "format": float(bool(answer.labels)), "exact": float(answer == Answer(gold))}
        if not answer.labels:
            return Grade(FORMAT_FAILURE, 0.0, parts)
        reward = sum(_WEIGHTS[name] * terms[name] for name in _WEIGHTS) if self.reward == "composite" else terms["f1"]
        return Grade(reward, terms["f1"], parts)

    def summarize(self, transcripts: Sequence[Transcript]) -> Summary:
        answers = [labels.parse_answer(transcript.reply, CATEGORIES) for transcript in transcripts]
        golds = [_gold(transcript.example) for transcript in transcripts]
        by_part = defaultdict(list)
        for transcript, answer, gold in zip(transcripts, answers, golds, strict=True):
            by_part[transcript.example.facts["part"]].append(labels.f1(answer, gold))
        breakdown = labels.label_rows(answers, golds, list(CATEGORIES))
        if len(by_part) > 1:
            breakdown += [
                {"group": f"part: {part}", "rows": len(scores), "score": fmean(scores)}
                for part, scores in sorted(by_part.items())
            ]
        return Summary(labels.overall_metrics(answers, golds), breakdown)

    def baselines(self, train: Sequence[Example], held_out: Sequence[Example]) -> dict[str, list[float]]:
        golds = [_gold(example) for example in train]
        known_texts, new_texts = ([example.prompt[-1]["content"] for example in rows] for rows in (train, held_out))
        guesses = {
            "constant": [labels.best_constant(golds)] * len(held_out),
            "tfidf": labels.tfidf_guesses(known_texts, golds, new_texts),
        }
        return {
            name: [labels.f1(Answer(guess), _gold(example)) for guess, example in zip(rows, held_out, strict=True)]
            for name, rows in guesses.items()
        }


def _gold(example: Example) -> Labels:
    return frozenset(example.facts["labels"])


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


def _transcript(record: Mapping[str, Any]) -> str:
    fields = _fields(record)
    if fields and "conversation" not in fields:
        raise UserError(f"it has no `conversation`, only {', '.join(map(repr, fields))}. Put the turns under that name")
    turns = fields.get("conversation") or []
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
    fields = _fields(turn)
    content = fields.get("content") or ""
    if not isinstance(content, str) or (turn and "content" not in fields):
        raise UserError("each turn of `conversation` must be a text, or an object with a `role` and a text `content`")
    role = normalize("NFKC", str(fields.get("role") or "unknown")).strip().rstrip(".:").upper()
    return f"{role}: {' '.join(content.split())}" if content.strip() else ""


def _fields(record: Any) -> dict[str, Any]:
    """An object's fields, whatever the letter case and spaces of their names."""
    return {key.strip().lower(): value for key, value in record.items()} if isinstance(record, Mapping) else {}


def _metadata(record: Mapping[str, Any]) -> dict[str, Any]:
    return _fields(_fields(record).get("metadata"))


def _given_labels(record: Mapping[str, Any]) -> list[str]:
    given = _fields(record).get("labels")
    if isinstance(given, dict):
        given = _fields(given).get("categories")
    if given is None:
        given = _metadata(record).get("primary_category")
    if isinstance(given, str):
        given = [given]
    if not isinstance(given, list) or not all(isinstance(label, str) for label in given):
        raise UserError('it has no labels. Give a list, as in "labels": {"categories": ["none"]}')
    return labels.split_labels(",".join(given))


def _part(record: Mapping[str, Any]) -> str:
    """The public corpus has two parts that disagree, so each is reported. Only the first has scenario types."""
    return "mixed" if "scenario_type" in _metadata(record) else "single-label"
