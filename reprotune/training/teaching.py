"""The `teach` stage: a hosted model writes the answers that the data's rows lack."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from reprotune import UserError
from reprotune.data.answers import Answers, filled, key_of
from reprotune.data.messages import messages_in
from reprotune.data.reading import read_records, split_files
from reprotune.episodes.protocol import Task, Transcript
from reprotune.formats.examples import Example, Message
from reprotune.formats.params import Params
from reprotune.formats.records import Dropped, Notes, Record
from reprotune.formats.storage import Row
from reprotune.model.endpoint import Endpoint, on_the_wire


@dataclass(frozen=True)
class Question:
    """A record whose `column` lacks the answer. `example` is what the reward grades a reply against, if it is asked."""

    record: Record
    column: str
    prompt: list[Message]
    example: Example | None


def questions(task: Task, params: Params) -> tuple[Task, dict[str, Question]]:
    """The task once it has seen the data, and the rows to ask about, by their hashes. Nothing is sent."""

    def records() -> Iterator[tuple[str, Record]]:
        for file in split_files(Path(params.data.path)).values():
            yield from read_records(file, columns, params.data.encoding)

    columns, found = task.columns, {}
    task = task.fitted(record for _, record in records())[0].for_teacher()
    if params.teacher.min_reward is not None and not task.has_reward:
        raise UserError("teacher.min_reward needs a reward. List one in task.rewards, or set it to null.")
    for place, record in records():
        try:
            if column := task.unanswered_column(record):
                example = None if params.teacher.min_reward is None else _gradable(task, record)
                found[key_of(record)] = Question(record, column, task.prompt(record), example)
        except Dropped:
            continue
        except UserError as error:
            raise UserError(f"{place}: {str(error).removesuffix('.')}.") from None
    return task, found


def still_to_ask(task: Task, params: Params, written: Answers) -> str | None:
    """What `teach` would send, if it has anything left to send."""
    if not params.teacher.url or not (count := len(questions(task, params)[1].keys() - written.keys())):
        return None
    return (
        f"Teacher: `dvc repro teach` sends {count} rows without an answer to {params.teacher.url}. "
        "`reprotune check` checks the data once their answers are written."
    )


def teach(task: Task, params: Params) -> tuple[Answers, Counter[str]]:
    """The answers, and how many were kept or left out for each cause. A failure that may pass stops the stage."""
    options, endpoint = params.teacher, Endpoint("teacher", params.teacher.url, params.runtime)
    task, asked = questions(task, params)
    requests = [{"model": options.model, **on_the_wire(one.prompt)} | options.options for one in asked.values()]
    answers: Answers = dict.fromkeys(asked)
    counts, usable = Counter[str](), {}
    for (key, question), answer in zip(asked.items(), endpoint.chat(requests, _reply), strict=True):
        if answer.may_pass:
            raise endpoint.refusal(answer.problem, "Check the server")
        if not answer.value:
            counts["cut short or empty" if answer.was_received else "refused by the server"] += 1
        elif cell := _cell(task, question, answer.value):
            answers[key], usable[key] = cell, answer.value
        else:
            counts["not an answer that the task accepts"] += 1
    if options.min_reward is not None and usable:
        grades = task.grade([_transcript(asked[key], reply) for key, reply in usable.items()])
        for key, grade in zip(usable, grades, strict=True):
            if grade.reward is None or grade.reward < options.min_reward:
                answers[key] = None
                counts["not graded" if grade.reward is None else "below teacher.min_reward"] += 1
    return answers, Counter(kept=len(answers) - counts.total()) + counts


def _gradable(task: Task, record: Record) -> Example:
    try:
        return task.example(record, Notes())
    except Dropped as cause:
        raise UserError(f"it has {cause}, so the teacher's cannot be graded. Set teacher.min_reward to null") from None


def _reply(_: Row, given: Message) -> Message:
    """The teacher's reasoning is left out, since the student may have no place for it."""
    try:
        [reply] = messages_in([given | {"role": "assistant"}], "the reply")
    except UserError:
        raise ValueError from None
    if not reply["content"] and not reply.get("tool_calls"):
        raise ValueError
    return reply


def _cell(task: Task, question: Question, reply: Message) -> Row | None:
    """None unless `preprocess` would take the row with this answer."""
    if (value := task.answer_cell(question.record, reply)) is None:
        return None
    try:
        example = task.example(filled(question.record, cell := {question.column: value}), Notes())
    except (Dropped, UserError):
        return None
    return cell if example.demonstrates else None


def _transcript(question: Question, reply: Message) -> Transcript:
    assert question.example
    return Transcript(question.example, [*question.prompt, reply], opening=len(question.prompt))
