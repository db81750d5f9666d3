"""Score one model on held-out splits, and keep every prediction."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean

from reprotune import UserError
from reprotune.backends import open_backend
from reprotune.backends.protocol import Sampling
from reprotune.formats.examples import Example, Split, read_split
from reprotune.formats.predictions import Evaluation, Prediction
from reprotune.formats.storage import read_versioned, write_versioned
from reprotune.model.setup import Setup
from reprotune.rollouts import Player, Rollout, playable
from reprotune.running.job import Job
from reprotune.running.progress import Stopped
from reprotune.tasks import open_task
from reprotune.tasks.protocol import Task, Transcript

ROWS_AT_ONCE = 64  # fixed, so that a resumed evaluation batches as an unbroken one does


def evaluate(setup: Setup, prepared: Path, adapter: Path | None, job: Job) -> dict[Split, Evaluation]:
    """`adapter` is a trained one. Without it, the model that training starts from is scored."""
    params, task, options = setup.params, open_task(setup.params.task), setup.params.evaluate
    if adapter:
        setup.verify(adapter)
    splits = {
        split: playable(
            setup.chat,
            task,
            read_split(prepared, split)[: options.max_rows],
            options.max_new_tokens,
            params.model.max_too_long,
            f"{split} rows",
        )
        for split in options.splits
    }
    for split, rows in splits.items():
        if not rows:
            raise UserError(
                f"There are no {split} rows. Raise data.{split}_share, or take {split} out of evaluate.splits."
            )
    player = Player(open_backend(params, setup.source, adapter or setup.source.adapter), setup.chat, task)
    sampling = Sampling(options.max_new_tokens, setup.chat.stop_tokens, options.temperature, options.top_p)
    found = _predict(player, [example for rows in splits.values() for example in rows], sampling, params.seed, job)
    return {split: _summarize(task, rows, found) for split, rows in splits.items()}


def _predict(
    player: Player, examples: Sequence[Example], sampling: Sampling, seed: int, job: Job
) -> dict[str, Prediction]:
    saved = job.checkpoints.latest()
    done = [Prediction(**row) for row in read_versioned(saved / "predictions.json")["rows"]] if saved else []

    def write(folder: Path) -> None:
        write_versioned(folder / "predictions.json", {"rows": list(map(vars, done))})

    job.monitor.begin(len(done), len(examples))
    for start in range(len(done), len(examples), ROWS_AT_ONCE):
        rollouts = [group[0] for group in player.play(examples[start : start + ROWS_AT_ONCE], 1, sampling, seed)]
        done.extend(map(_prediction, rollouts))
        job.monitor.advance(len(done), {"score": fmean(row.score for row in done)}, "score")
        job.monitor.show(rollouts[0].transcript.reply, rollouts[0].grade.reward)
        stopping = job.monitor.signal
        job.checkpoint(write, last=len(done) == len(examples))
        if stopping:
            raise Stopped(f"Stopped after {len(done)} of {len(examples)} rows.", job.monitor.signal)
    return {row.id: row for row in done}


def _prediction(rollout: Rollout) -> Prediction:
    transcript, example = rollout.transcript, rollout.transcript.example
    return Prediction(
        id=example.id,
        messages=transcript.messages,
        expected=example.answer,
        score=rollout.grade.score,
        reward=rollout.grade.reward,
        truncated=transcript.truncated,
        outcome=transcript.outcome,
        prompt_tokens=sum(len(turn.prompt) for turn in rollout.turns),
        sampled_tokens=rollout.tokens,
    )


def _summarize(task: Task, examples: Sequence[Example], found: Mapping[str, Prediction]) -> Evaluation:
    rows = [found[example.id] for example in examples]
    summary = task.summarize(
        [Transcript(e, row.messages, row.truncated, row.outcome) for e, row in zip(examples, rows, strict=True)]
    )
    return Evaluation(rows, summary.metrics, summary.breakdown)
