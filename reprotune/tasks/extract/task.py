"""The task: turn a text into JSON. The score and the reward are F1 over fields."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from reprotune import UserError
from reprotune.chat.constraints import Grammar, is_plain_object, json_of
from reprotune.data import columns, shapes
from reprotune.data.messages import parsed, without_gaps
from reprotune.episodes.prompted import PromptTask
from reprotune.episodes.protocol import Baselines, Grade, Summary, Task, TaskParams, Transcript, mean_parts
from reprotune.formats.examples import Example, Message
from reprotune.formats.params import Params as RunParams
from reprotune.formats.records import Dropped, Notes, Record, column_key, fields, first_of
from reprotune.formats.storage import Row
from reprotune.rewards.built_in import json_in, schema_validator, unfenced
from reprotune.tasks.extract import schemas, scoring

_ANSWERS = (
    "fields",
    "json",
    "entities",
    "slots",
    "extraction",
    "extracted",
    *shapes.ANSWERS,
    "target",
    "label",
    "labels",
)
_TEXTS = ("text", "sentence", "utterance", "document", "content", "message", "body")


class Params(shapes.PromptParams, TaskParams):
    json_schema: dict[str, Any] | None = None

    def task(self, run: RunParams) -> Task:
        return Extract(self)


@dataclass(frozen=True)
class Extract(PromptTask):
    params: Params
    answer_columns = _ANSWERS
    score_name: str = "field F1"
    is_trained: bool = False
    top_score = 1.0
    has_one_answer = True
    metric_names = ("format", "exact")

    @property
    def system(self) -> str:
        if self.params.system is not None:
            return self.params.system
        known = self._schema.get("properties", {})
        glosses = {key: inner.get("description") if isinstance(inner, dict) else None for key, inner in known.items()}
        keys = ", ".join(f"{key} ({gloss})" if gloss else key for key, gloss in glosses.items())
        return (
            f"Extract the text's fields as JSON. The keys are: {keys}."
            if keys
            else "Extract the text's fields as JSON."
        )

    @property
    def columns(self) -> list[str]:
        return [*super().columns, *_TEXTS]

    @cached_property
    def grammar(self) -> Grammar:
        return json_of(self._schema, "task.json_schema", any_order=True)

    @property
    def _schema(self) -> Row:
        return self.params.json_schema or {}

    @cached_property
    def _validator(self) -> Any:
        return schema_validator(self._schema, "task.json_schema")

    def fitted(self, records: Iterable[Record]) -> tuple[Task, Row]:
        if self.params.json_schema:
            _ = self._validator
            return self, {}
        shape = schemas.Shape()
        for record in records:
            with suppress(Dropped):
                shape.add(self._read(record, Notes())[1])
        if not shape.types:
            raise UserError("No row has an answer to infer the schema from. Add some, or give task.json_schema.")
        inferred = {"json_schema": shape.schema()}
        return replace(self, params=self.params.model_copy(update=inferred)), inferred

    def for_new_rows(self, records: Callable[[], Iterable[Record]]) -> Task:
        """A field that the schema lacks counts as one that the model misses."""
        return replace(self, is_trained=True)

    def example(self, record: Record, notes: Notes) -> Example:
        prompt, answer = self._read(record, notes)
        if self.is_trained:
            return Example(
                [*self.instructed(prompt), {"role": "assistant", "content": json.dumps(answer, ensure_ascii=False)}]
            )
        if not self._validator.is_valid(answer) and self._validator.is_valid(lean := without_gaps(answer)):
            answer = lean
        for error in self._validator.iter_errors(answer):
            raise UserError(f"its answer does not fit task.json_schema: {error.message[:200]}. Fix one of them")
        ordered = schemas.in_order(answer, self._schema, self._schema)
        if is_plain_object(self._schema):  # data often lists fields as the text has them, which is easier to learn
            ordered = {key: ordered[key] for key in answer}
        text = json.dumps(ordered, ensure_ascii=False)
        text = text.replace("\x7f", "\\u007f")  # the constraint takes this control character only as an escape
        return Example([*self.instructed(prompt), {"role": "assistant", "content": text}])

    def unanswered_column(self, record: Record) -> str | None:
        column = column_key(self.params.answer_column or _ANSWERS[0])
        return None if self._conversation({column: None} | fields(record), Notes()).answer else column

    def prompt(self, given: str | Record) -> list[Message]:
        params = self.params if isinstance(given, str) else self._for(fields(given))
        return self.instructed(shapes.read_input(given, params))

    def parse(self, reply: str, truncated: bool = False) -> Any:
        """None for a reply that is not JSON or does not fit the schema."""
        with suppress(ValueError, RecursionError):
            value = json_in(reply)
            return value if not truncated and self._validator.is_valid(value) else None
        return None

    def grade(self, transcripts: Sequence[Transcript]) -> list[Grade]:
        grades = []
        for row in transcripts:
            is_valid = self.parse(row.reply, row.truncated) is not None
            score = scoring.f1(*self._fields(row)) if is_valid else 0.0
            grades.append(Grade(score, score, {"format": float(is_valid), "exact": float(score == 1)}))
        return grades

    def summarize(self, transcripts: Sequence[Transcript], grades: Sequence[Grade]) -> Summary:
        pairs, means = list(map(self._fields, transcripts)), mean_parts(grades)
        metrics = {"pooled_f1": scoring.pooled(pairs)["f1"]} | {name: means[name] for name in self.metric_names}
        return Summary(metrics, scoring.by_field(pairs))

    def baselines(self, train: Sequence[Example], held_out: Sequence[Transcript]) -> Baselines:
        [(commonest, _)] = Counter(example.answer for example in train).most_common(1)
        guess = scoring.fields_of(json.loads(commonest))
        return {"commonest": [scoring.f1(guess, self._fields(row)[1]) for row in held_out]}

    def _fields(self, row: Transcript) -> tuple[scoring.Fields, scoring.Fields]:
        found, gold = self.parse(row.reply, row.truncated), json.loads(row.example.answer)
        return scoring.fields_of(found), scoring.fields_of(gold)

    def _for(self, row: Record) -> Params:
        """A row may call its input a text, and not a prompt."""
        if self.params.prompt_column or first_of(row, shapes.PROMPTS):
            return self.params
        return self.params.model_copy(update={"prompt_column": first_of(row, _TEXTS)})

    def _conversation(self, row: Record, notes: Notes) -> shapes.Conversation:
        return shapes.read_conversation(row, self._for(row).model_copy(update=_no_thumbs(self.params)), notes, _ANSWERS)

    def _read(self, record: Record, notes: Notes) -> tuple[list[Message], Any]:
        found = self._conversation(row := fields(record), notes)
        if not found.answer:
            if not found.is_chat:
                columns.require(row, self.params.answer_column, _ANSWERS, "answer_column")
            raise Dropped("no answer")
        text = unfenced(found.answer[-1]["content"])
        try:
            answer = json.loads(json.dumps(parsed(text, "the answer"), allow_nan=False))
        except (UserError, TypeError, ValueError):
            answer = None
        if not isinstance(answer, dict | list):
            raise UserError(f"its answer, {text[:60]!r}, is no JSON object or list. Fix it, or set task.answer_column")
        return found.prompt, answer if self.params.json_schema else without_gaps(answer)


def _no_thumbs(params: Params) -> Row:
    """A column named `label` or `score` holds fields here, unless it is named as the feedback."""
    return {"feedback_column": params.feedback_column or False}
