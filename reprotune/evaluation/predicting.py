"""Score one model on held-out splits, and keep every prediction."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from math import comb
from pathlib import Path
from statistics import fmean

from reprotune import UserError
from reprotune.backends import open_sampler
from reprotune.backends.protocol import Datum, Sampling, Scorer
from reprotune.chat.tokens import Chat
from reprotune.episodes.protocol import Grade, Task, replayed
from reprotune.episodes.rollouts import Rollout, RolloutRunner, constraint_of, with_room_to_reply
from reprotune.formats.examples import Example, Split, last_said, stream_split
from reprotune.formats.hard_rows import read_hard_ids
from reprotune.formats.params import EvaluateParams, Params
from reprotune.formats.predictions import Evaluation, Prediction, graded
from reprotune.formats.storage import read_versioned, seed_of, write_versioned
from reprotune.model.setup import Setup
from reprotune.running.job import Job
from reprotune.running.progress import Stopped
from reprotune.tasks import open_task

ROWS_AT_ONCE = 64  # fixed, so that a resumed evaluation batches as an unbroken one does
_SEED = (
    0  # not the run's, so that all runs meet the same random events, and another seed leaves the base model's scores
)


def evaluate(setup: Setup, prepared: Path, adapter: Path | None, job: Job) -> dict[Split, Evaluation]:
    """`adapter` is a trained one. Without it, the model that training starts from is scored.

    `train`, if it is there, holds only the rows that SFT found hardest, among which the report looks for label errors.
    """
    setup = (setup.following(adapter) if adapter else setup).sized(stream_split(prepared, "train"))
    params, task, options = setup.params, open_task(setup.params, prepared), setup.params.evaluate
    splits: dict[Split, list[Example]] = {
        split: held_out_rows(
            setup.chat, task, islice(stream_split(prepared, split), options.max_rows), params, f"{split} rows"
        )
        for split in options.splits
    }
    for split, rows in splits.items():
        if not rows:
            raise UserError(
                f"There are no {split} rows. Raise data.{split}_share, or take {split} out of evaluate.splits."
            )
    if adapter and task.grammar and task.has_one_answer and (hard := _hard_rows(adapter, prepared)):
        splits["train"] = held_out_rows(setup.chat, task, hard, params, "hard training rows", allowed=1)
    with open_sampler(setup.spec(adapter), params.runtime, job.tokens.spend) as sampler:
        constraint = constraint_of(task, setup.chat, params)
        runner = RolloutRunner(
            sampler, setup.chat, task, params.runtime.episodes_at_once, constraint=constraint, scorer=sampler
        )
        found = _predict(runner, sampler, splits, options, job)
    ks = {split: [] if split == "train" else options.pass_at for split in splits}
    return {split: summarize(task, rows, found, ks[split]) for split, rows in splits.items() if rows}


def held_out_rows(
    chat: Chat, task: Task, examples: Iterable[Example], params: Params, what: str, allowed: float | None = None
) -> list[Example]:
    """The rows that evaluation makes of the examples, without those that leave no room for a reply."""
    rows = [row for example in examples for row in task.held_out(example)]
    return with_room_to_reply(
        chat, task, rows, params.evaluate.max_new_tokens, allowed or params.model.max_too_long, what
    )


def _hard_rows(adapter: Path, prepared: Path) -> list[Example]:
    ids = read_hard_ids(adapter)
    return [row for row in stream_split(prepared, "train") if row.id in ids] if ids else []


def batches(examples: Sequence[Example]) -> list[Sequence[Example]]:
    return [examples[start : start + ROWS_AT_ONCE] for start in range(0, len(examples), ROWS_AT_ONCE)]


def predict_batch(
    runner: RolloutRunner,
    scorer: Scorer,
    rows: Sequence[Example],
    options: EvaluateParams,
    sampled: Container[str] = (),
) -> list[Prediction]:
    """The rows whose ids are `sampled` also get the samples for pass@k."""
    sampling = Sampling(options.max_new_tokens, runner.chat.stop_tokens, options.temperature, options.top_p)
    batch = _with_logprobs(rows, runner, scorer)
    rollouts = [rollout for [rollout] in runner.run(batch, 1, sampling, _SEED)]
    again, for_pass_at = (
        [row for row in batch if row.id in sampled],
        replace(sampling, temperature=options.pass_temperature),
    )
    groups = runner.run(again, max(options.pass_at), for_pass_at, seed_of(_SEED, "pass")) if again else []
    tries = {row.id: group for row, group in zip(again, groups, strict=True)}
    return [
        _prediction(runner.task, rollout, tries.get(row.id, [])) for row, rollout in zip(batch, rollouts, strict=True)
    ]


def _predict(
    runner: RolloutRunner, scorer: Scorer, splits: Mapping[Split, list[Example]], options: EvaluateParams, job: Job
) -> dict[str, Prediction]:
    """Training rows get batches of their own, so that they cannot change the rounding of the others."""
    held_out = [rows for split, rows in splits.items() if split != "train"]
    work = batches([example for rows in held_out for example in rows]) + batches(splits.get("train", []))
    sampled = {example.id for rows in held_out for example in rows[: options.pass_rows] if options.pass_at}
    saved, total = job.checkpoints.latest(), sum(map(len, work))
    done = [Prediction(**row) for row in read_versioned(saved / "predictions.json")["rows"]] if saved else []
    finished = {row.id for row in done}

    def write(folder: Path) -> None:
        write_versioned(folder / "predictions.json", {"rows": list(map(vars, done))})

    job.monitor.begin(len(done), total)
    for batch in (batch for batch in work if batch[0].id not in finished):
        job.require_budget()
        done += (found := predict_batch(runner, scorer, batch, options, sampled))
        scores = [row.score for row in done[: sum(map(len, held_out))] if row.score is not None]
        job.monitor.advance(len(done), {"score": fmean(scores)} if scores else {}, "score")
        job.monitor.show(last_said(found[0].messages, "assistant"), found[0].reward)
        _, stopping = job.checkpoint(write, last=len(done) == total)
        if stopping:
            raise Stopped(f"Stopped after {len(done)} of {total} rows.", stopping)
    return {row.id: row for row in done}


def _with_logprobs(rows: Sequence[Example], runner: RolloutRunner, scorer: Scorer) -> Sequence[Example]:
    """A reference is scored as far as the context reaches. One that the model's format cannot hold gets None."""
    chat, limit = runner.chat, runner.chat.max_tokens
    references = [
        [
            [Datum(turn.prompt, turn.reply[: limit - len(turn.prompt)]) for turn in turns if len(turn.prompt) < limit]
            for turns in map(chat.expressible_turns, runner.task.references(row))
        ]
        for row in rows
    ]
    if not any(references):
        return rows
    scored = iter(scorer.logprobs([datum for own in references for data in own for datum in data]))
    means = [[fmean(chain(*islice(scored, len(data)))) if data else None for data in own] for own in references]
    return [replace(row, facts=row.facts | {"logprobs": own}) for row, own in zip(rows, means, strict=True)]


def _prediction(task: Task, rollout: Rollout, tries: Sequence[Rollout]) -> Prediction:
    transcript, example = rollout.transcript, rollout.transcript.example
    passed = [attempt.grade.parts.get("correct", attempt.grade.score or 0) >= 1 for attempt in tries]
    return Prediction(
        id=example.id,
        messages=transcript.messages,
        expected=example.expected,
        score=rollout.grade.score,
        reward=rollout.grade.reward,
        truncated=transcript.truncated,
        outcome=transcript.outcome,
        prompt_tokens=sum(len(turn.prompt) for attempt in (rollout, *tries) for turn in attempt.segments),
        sampled_tokens=sum(attempt.tokens for attempt in (rollout, *tries)),
        parts=rollout.grade.parts,
        passes=sum(passed) if passed else None,
        opening=transcript.opening if task.max_turns else None,
        thinking_cut=transcript.thinking_cut,
        group=str(example.facts["group"]) if "group" in example.facts else None,
        reason=rollout.grade.reason,
        logprobs={option: round(value, 3) for option, value in transcript.logprobs.items()},
        reply_logprob=round(sum(value for turn in rollout.segments for value in turn.sampled_logprobs), 3),
    )


def pass_at(k: int, passes: int, samples: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold one that passed."""
    return 1 - comb(samples - passes, k) / comb(samples, k)


def summarize(task: Task, examples: Sequence[Example], found: Mapping[str, Prediction], ks: list[int]) -> Evaluation:
    rows = [found[example.id] for example in examples]
    graded({row.id: row.score for row in rows})
    summary = task.summarize(list(map(replayed, examples, rows)), [Grade(r.reward, r.score, r.parts) for r in rows])
    passes = [row.passes for row in rows if row.passes is not None]
    metrics = summary.metrics | {f"pass@{k}": fmean(pass_at(k, count, max(ks)) for count in passes) for k in ks}
    if ungraded := fmean(row.score is None for row in rows):
        metrics["ungraded"] = ungraded
    if cut := fmean(row.thinking_cut for row in rows):
        metrics["thinking_cut"] = cut
    return Evaluation(rows, metrics, summary.breakdown, summary.reliability)
