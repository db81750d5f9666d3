"""The task. Its score is F1 between the named and the gold labels, or accuracy where a row has one label."""

import difflib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Annotated, Any

from pydantic import Field

from reprotune import UserError
from reprotune.chat.constraints import Grammar, choice_of
from reprotune.data import columns
from reprotune.data.columns import Columns
from reprotune.episodes.protocol import Baselines, Grade, Summary, Task, TaskParams, Transcript, scores_by
from reprotune.formats.examples import Example, Message
from reprotune.formats.params import Name
from reprotune.formats.params import Params as RunParams
from reprotune.formats.records import Dropped, Notes, Record, column_key, fields, folded
from reprotune.formats.storage import Row
from reprotune.tasks.classify import baselines, inference, labels
from reprotune.tasks.classify.labels import Answer, Labels, Vocabulary

FORMAT_FAILURE = -1.0
NONE = "none"
_LISTED, _ROWS_EACH = 30, 5
_COLUMNS = ("text_column", "label_column")


class Params(TaskParams):
    text_column: Columns = None
    label_column: str | None = None
    labels: Annotated[list[Name] | dict[Name, str], Field(min_length=2)] | None = None
    multi_label: bool | None = None
    system: str | None = None
    list_labels: bool | None = None

    def task(self, run: RunParams) -> Task:
        return Classify(self)


@dataclass(frozen=True)
class Classify(Task):
    """`inferred` and `one_hot`, the label at each position of a vector, are what `preprocess` has found in the data."""

    params: Params
    inferred: Row = field(default_factory=dict)
    one_hot: Sequence[str] = ()
    top_score = 1.0
    has_one_answer = True

    @property
    def score_name(self) -> str:
        return "F1" if self.params.multi_label else "accuracy"

    @cached_property
    def system(self) -> str:
        glosses = self.params.labels if isinstance(self.params.labels, dict) else {}
        lines = [f"- {label}: {glosses[label]}" if label in glosses else f"- {label}" for label in self.known.labels]
        how = "the labels that apply, separated by commas" if self.params.multi_label else "one label"
        listing = [] if self.params.list_labels is False else ["The labels are:", *lines]
        return "\n".join([self.params.system or "Classify the text.", *listing, f"Answer with {how}."])

    @property
    def grammar(self) -> Grammar:
        return choice_of(self.known.labels, bool(self.params.multi_label))

    @property
    def columns(self) -> list[str]:
        texts, label = columns.keys_of(self.params.text_column), columns.keys_of(self.params.label_column)
        return [*(texts or inference.TEXTS), *(label or inference.LABELS)]

    @property
    def metric_names(self) -> list[str]:
        return list(self.grade_reply("", frozenset({NONE})).parts)

    @cached_property
    def known(self) -> Vocabulary:
        """The labels that the model is offered."""
        return self._vocabulary(self.params.labels or ())

    @cached_property
    def _in_data(self) -> Vocabulary:
        return self._vocabulary(self.inferred.get("labels") or self.params.labels or ())

    def _vocabulary(self, labels: Iterable[str]) -> Vocabulary:
        names = list(labels)
        if self.params.multi_label and NONE not in map(folded, names):
            names.append(NONE)
        return Vocabulary(names, bool(self.params.multi_label))

    def fitted(self, records: Iterable[Record]) -> tuple[Task, Row]:
        params = self.params
        profiles = inference.profiles_of(records, columns.keys_of(params.label_column) or inference.LABELS)
        label = inference.label_column(profiles, params.label_column)
        texts = columns.keys_of(params.text_column) or [inference.text_column(profiles, label)]
        positions = inference.one_hot_labels(cells := profiles[label].cells, params.labels)
        cells = Counter({inference.named_by(cell, positions): count for cell, count in cells.items()})
        listed = frozenset(map(folded, params.labels or ()))
        multi = inference.is_multi_label(cells, listed) if params.multi_label is None else params.multi_label
        found: Row = {"text_column": texts[0] if len(texts) == 1 else texts, "label_column": label}
        found |= {"multi_label": multi, "labels": params.labels or inference.infer_labels(cells, multi)}
        if _teaches_its_labels(found["labels"], cells):
            found["list_labels"] = False
        inferred = {name: value for name, value in found.items() if getattr(params, name) is None}
        return replace(self, params=params.model_copy(update=inferred), inferred=inferred, one_hot=positions), inferred

    def for_new_rows(self, records: Callable[[], Iterable[Record]]) -> Task:
        """The columns may have other names now, and a new label counts as one that the model misses."""
        params, names = self.params, {name for record in islice(records(), 100) for name in fields(record)}
        gone = {name for name in _COLUMNS if not names.issuperset(columns.keys_of(getattr(params, name)))}
        listing = {"list_labels": params.list_labels is not False}
        task = replace(self, params=params.model_copy(update=dict.fromkeys(gone) | listing)).fitted(records())[0]
        assert isinstance(task, Classify)
        key, multi = column_key(task.params.label_column or ""), bool(params.multi_label)
        cells = (inference.cell_of(fields(record).get(key), key, record) for record in records())
        given = (
            inference.names_in(inference.named_by(cell, task.one_hot), multi) for cell in cells if cell is not None
        )
        new = {folded(name).rstrip("."): name for names in given for name in names if not self.known.find(name)}
        return replace(task, inferred={"labels": [*(params.labels or ()), *new.values()]})

    def trained_on(self, labels: Collection[str]) -> tuple[Task, Row] | None:
        every = self.inferred.get("labels", [])
        if (trained := [label for label in every if label in labels]) == every:
            return None
        if len(trained) < 2:
            raise UserError(
                f"The training rows have {len(trained)} of the {len(every)} labels. Add rows of the others."
            )
        params = self.params.model_copy(update={"labels": trained})
        return replace(self, params=params), self.inferred | {"labels": trained}

    def example(self, record: Record, notes: Notes) -> Example:
        prompt = self.prompt(record)
        for key in columns.keys_of(self.params.text_column):
            notes.use(key, "the text")
        notes.use(column_key(self.params.label_column or ""), "the label, one-hot" if self.one_hot else "the label")
        gold = list(dict.fromkeys(self.given_labels(record, notes)))
        if self.params.multi_label:
            gold = [label for label in gold if folded(label) != NONE] or [str(self.known.find(NONE))]
        elif len(gold) > 1:
            raise UserError(f"it has {len(gold)} labels. Keep one, or set task.multi_label to true")
        elif not gold:
            raise Dropped("no label")
        for label in (label for label in gold if not self.known.find(label)):
            notes.remark(
                f"the label {label!r}, which no training row has. The model is not offered it, and will miss it"
            )
        return Example([*prompt, {"role": "assistant", "content": ", ".join(gold)}], {"labels": gold})

    def given_labels(self, record: Record, notes: Notes) -> list[str]:
        """The row's labels as the task spells them, in the task's order, so that SFT has one order to learn."""
        [key] = columns.require(row := fields(record), self.params.label_column, inference.LABELS, "label_column")
        if (cell := inference.cell_of(row[key], key, record)) is None:
            raise Dropped("no label")
        if cell == "" and self.params.multi_label:
            notes.remark("an empty label cell, which is taken as none")
        names = inference.names_in(inference.named_by(cell, self.one_hot), bool(self.params.multi_label))
        found = {name: self._in_data.find(name) for name in names}
        for name in (name for name in names if found[name] is None):
            nearest = difflib.get_close_matches(name, self.known.labels, 1, 0)[0]
            raise UserError(f"{name!r} is not in task.labels, where the nearest is {nearest!r}. Fix it, or list it")
        return sorted(filter(None, found.values()), key=self._in_data.labels.index)

    def for_teacher(self) -> Task:
        return replace(self, params=self.params.model_copy(update={"list_labels": True}))

    def unanswered_column(self, record: Record) -> str | None:
        column, row = column_key(self.params.label_column or ""), fields(record)
        cell = inference.cell_of(row.get(column), column, record)
        if not (cell is None or (cell == "" and not self.params.multi_label)):
            return None
        if self.one_hot:
            raise UserError("a teacher cannot add to one-hot labels. Write the labels as names")
        return column

    def answer_cell(self, record: Record, reply: Message) -> list[str] | str | None:
        """Only a reply that is known labels and nothing else."""
        answer = self.known.read(reply["content"])
        is_clear = answer == Answer(answer.labels) and len(answer.labels) > 0
        return self.parse(reply["content"]) if is_clear else None

    def prompt(self, given: str | Record) -> list[Message]:
        if not (text := self.text(given)):
            raise Dropped("no text")
        return [{"role": "system", "content": self.system}, {"role": "user", "content": text}]

    def text(self, given: str | Record) -> str:
        row, named = ({"text": given}, None) if isinstance(given, str) else (fields(given), self.params.text_column)
        return columns.joined(row, columns.require(row, named, inference.TEXTS, "text_column"))

    def parse(self, reply: str, truncated: bool = False) -> list[str] | str | None:
        named = sorted(self.known.read(reply).labels, key=self.known.labels.index)
        return named if self.params.multi_label else next(iter(named), None)

    def grade(self, transcripts: Sequence[Transcript]) -> list[Grade]:
        return [self.grade_reply(transcript.reply, gold_of(transcript.example)) for transcript in transcripts]

    def grade_reply(self, reply: str, gold: Labels) -> Grade:
        answer = self.known.read(reply)
        reward, terms = self.reward_of(answer, gold)
        parts = {**terms, "format": float(bool(answer.labels)), "exact": float(answer == Answer(gold))}
        return Grade(reward if answer.labels else FORMAT_FAILURE, labels.f1(answer, gold), parts)

    def reward_of(self, answer: Answer, gold: Labels) -> tuple[float, dict[str, float]]:
        """The reward of an answer that names a label, and its terms."""
        return (f1 := labels.f1(answer, gold)), {"f1": f1}

    def summarize(self, transcripts: Sequence[Transcript], grades: Sequence[Grade]) -> Summary:
        answers = [self.known.read(transcript.reply) for transcript in transcripts]
        golds = [gold_of(transcript.example) for transcript in transcripts]
        untrained = sorted(frozenset().union(*golds).difference(self.known.labels))
        by_label = labels.label_rows(answers, golds, [*self.known.labels, *untrained])
        metrics = labels.overall_metrics(answers, golds) if self.params.multi_label else labels.macro_f1(by_label)
        others = [scores_by(fact, transcripts, grades) for fact in ("part", "domain", "difficulty")]
        return Summary(metrics, by_label + [row for rows in others if len(rows) > 1 for row in rows])

    def baselines(self, train: Sequence[Example], held_out: Sequence[Transcript]) -> Baselines:
        new = [row.example for row in held_out]
        known_texts, new_texts = ([example.prompt[-1]["content"] for example in rows] for rows in (train, new))
        guesses = baselines.guesses(known_texts, list(map(gold_of, train)), new_texts, bool(self.params.multi_label))
        return {
            name: None
            if rows is None
            else [labels.f1(Answer(guess), gold_of(row)) for guess, row in zip(rows, new, strict=True)]
            for name, rows in guesses.items()
        }


def _teaches_its_labels(labels: Collection[str], cells: Counter[Any]) -> bool:
    """A long list of bare names costs more tokens than the rows, and tells SFT nothing that the answers do not."""
    is_long = len(labels) > _LISTED and not isinstance(labels, dict)
    return is_long and cells.total() >= _ROWS_EACH * len(labels)


def gold_of(example: Example) -> Labels:
    return frozenset(example.facts["labels"])
