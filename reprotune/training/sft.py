"""Supervised fine-tuning on assistant tokens. It knows messages, and nothing of tasks."""

import shutil
from array import array
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from statistics import median_low

from reprotune import UserError
from reprotune.backends import open_trainer
from reprotune.backends.protocol import Adam, Batch, Datum, Logprobs, Loss, Trainer, Training
from reprotune.backends.support import require_machine
from reprotune.chat.codec import Inexpressible
from reprotune.chat.tokens import Turn
from reprotune.formats.examples import Example, last_said, stream_split
from reprotune.formats.hard_rows import write_hard_ids
from reprotune.formats.params import SftParams
from reprotune.formats.storage import Row, seed_of, write_versioned
from reprotune.model.setup import Setup
from reprotune.running.job import Job
from reprotune.training import automatic, schedule
from reprotune.training.loop import History, Loop, Validation
from reprotune.training.losses import cross_entropy

Demonstration = list[Turn]
_GREETING = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hello. How can I help?"}]


@dataclass(frozen=True)
class Sft:
    trainer: Trainer
    options: SftParams
    seed: int
    train: Sequence[Demonstration]
    validation: Sequence[Demonstration]
    probe: Turn | None = None
    ids: Sequence[str] = ()  # of the training rows
    name: str = "sft"
    headline: str = "loss"
    state: Row = field(default_factory=dict)

    def update(self, step: int, adam: Adam) -> Row:
        rows = schedule.batch(seed_of(self.seed, "sft"), step, len(self.train), int(self.options.batch_size))
        turns, loss = imitation([self.train[row] for row in rows], 1.0, seed_of(self.seed, "dropout", step))
        [logprobs], norm = self.trainer.update([(turns, loss)], adam)
        if self.ids:
            self._note_hard_rows(rows, logprobs)
        return {
            "loss": mean_loss(logprobs),
            "grad_norm": norm,
            "prompt_tokens": sum(len(turn.prompt) for turn in turns),
            "trained_tokens": sum(len(turn.reply) for turn in turns),
        }

    def _note_hard_rows(self, rows: Sequence[int], logprobs: Logprobs) -> None:
        """Keep the rows whose latest loss stood out most from their batch's. A step has these losses for free."""
        turns = iter(logprobs)
        losses = {self.ids[row]: -sum(map(sum, islice(turns, len(self.train[row])))) for row in rows}
        usual = 1 + median_low(losses.values())
        known = self.state.get("hard_rows", {}) | {row: round(loss / usual, 4) for row, loss in losses.items()}
        kept = min(max(16, len(self.ids) // 20), 200)
        self.state["hard_rows"] = dict(sorted(known.items(), key=lambda entry: (-entry[1], entry[0]))[:kept])

    def validate(self) -> Validation:
        loss = mean_loss(self.trainer.scorer().logprobs(as_data(self.validation)))
        return Validation(-loss, {"validation_loss": loss})

    def annotate(self, adapter: Path) -> None:
        """Record log-probs from the weights in memory. `save_state` must get the same ones from the files."""
        write_hard_ids(adapter, self.state.get("hard_rows", ()))
        if self.probe:
            [logprobs] = self.trainer.scorer().logprobs([Datum(self.probe.prompt, self.probe.reply)])
            write_versioned(
                adapter / "probe.json",
                {"prompt": list(self.probe.prompt), "reply": list(self.probe.reply), "logprobs": logprobs},
            )

    def status(self, history: History) -> str:
        if not history.best_step:
            return "No trained step has been validated yet."
        first, best = (history.validation_at(step)["validation_loss"] for step in (0, history.best_step))
        return f"Validation loss went from {first:.4g} to {best:.4g}, at step {history.best_step}."


def as_data(rows: Sequence[Demonstration], weight: float | None = None) -> list[Datum]:
    """A compact prompt may be a view, which could not be sent to another process."""
    return [
        Datum(list(turn.prompt), turn.reply, () if weight is None else [weight] * len(turn.reply), group=number)
        for number, row in enumerate(rows)
        for turn in row
    ]


def imitation(rows: Sequence[Demonstration], weight: float, seed: int) -> Batch:
    """`weight` times the mean loss over the replies' tokens."""
    tokens = sum(len(turn.reply) for row in rows for turn in row)
    return as_data(rows, weight / tokens), Loss(cross_entropy, dropout_seed=seed)


def mean_loss(logprobs: Logprobs) -> float:
    return -sum(map(sum, logprobs)) / sum(map(len, logprobs))


def compact(turns: list[Turn]) -> Demonstration:
    """All rows stay in memory. A list takes nine times the space, and most prompts are the start of the last one."""
    last = array("i", turns[-1].prompt)
    prompts = (array("i", turn.prompt) for turn in turns[:-1])
    earlier = [memoryview(last)[: len(prompt)] if last[: len(prompt)] == prompt else prompt for prompt in prompts]
    return [Turn(prompt, array("i", turn.reply)) for prompt, turn in zip([*earlier, last], turns, strict=True)]


def demonstrations(setup: Setup, examples: Sequence[Example], what: str) -> list[Demonstration]:
    return [row for _, row in _with_ids(setup, examples, what)]


def _with_ids(setup: Setup, examples: Sequence[Example], what: str) -> list[tuple[str, Demonstration]]:
    """Says how many rows are left out, or lose a part, because the model's format cannot hold them."""
    rows, allowed = [], setup.params.model.max_too_long
    refused, lost = defaultdict[str, list[Example]](list), Counter[str]()
    for example in examples:
        try:
            turns = setup.chat.turns(example.messages)
        except Inexpressible as cause:
            refused[str(cause)].append(example)
            continue
        lost.update({part for turn in turns for part in turn.lost})
        rows += [(example.id, compact(turns))] if turns else []
    facts = [
        f"{len(held)} of {len(examples)} {what} cannot be trained, because {cause}. "
        f"The first is the row with the prompt {last_said(held[0].messages, 'user')[:60]!r}."
        for cause, held in refused.items()
    ]
    if sum(map(len, refused.values())) > allowed * len(examples):
        remedy = "Change those rows, choose another model, or accept the loss with model.max_too_long."
        raise UserError("\n".join([*facts, remedy]))
    for fact in facts:
        print(f"{fact} They are left out.")
    for part, count in lost.items():
        print(f"{count} of {len(examples)} {what} lose {part}.")
    if not rows:
        raise UserError(f"None of the {what} has an assistant turn to learn from. Add answers, or set sft.steps to 0.")
    return setup.chat.fitting(rows, lambda entry: length_of(entry[1]), allowed, what)


def length_of(row: Demonstration) -> int:
    return max(len(turn.prompt) + len(turn.reply) for turn in row)


def sft_training(setup: Setup, rows: Sequence[Demonstration], validation_rows: int = 1) -> Training:
    """Its options hold numbers in place of `auto`."""
    params, options = setup.params, SftParams(steps=0)
    if rows:
        options = automatic.for_rows(
            automatic.with_rate(params.sft, setup, setup.source.adapter), rows, validation_rows
        )
    size = int(options.batch_size)
    options = options.model_copy(update={"steps": schedule.total_steps(options, len(rows), size)})
    first = [rows[row] for row in schedule.batch(seed_of(params.seed, "sft"), 0, len(rows), size)] if rows else []
    return Training(params.lora, options, params.seed, as_data(first), max(map(length_of, rows), default=0))


def train_sft(setup: Setup, prepared: Path, output: Path, job: Job) -> tuple[History, Row]:
    """Write the `best` and the `last` adapter under `output`, and return the curves and the headline metrics."""
    require_machine(params := setup.params)
    given = params.sft
    train: Sequence[Demonstration] = ()
    ids: Sequence[str] = ()
    validation: list[Demonstration] = []
    examples = [] if given.steps == 0 else [row for row in stream_split(prepared, "train") if row.demonstrates]
    if examples or given.steps:
        ids, train = zip(*_with_ids(setup, examples, "training rows"), strict=True)
        held_out = (row for row in stream_split(prepared, "validation") if row.demonstrates)
        validation = demonstrations(setup, list(islice(held_out, given.validation_rows)), "validation rows")
    elif given.steps is None:
        job.monitor.say("no row has an answer to learn from, so this is a GRPO-only run")
    if setup.source.adapter and params.lora.rank == 0:
        raise UserError(f"lora.rank 0 trains all weights, and {setup.source.adapter} is an adapter. Merge it first.")
    if setup.source.adapter:
        job.monitor.say(f"going on from the adapter in {setup.source.adapter}, whose own settings replace lora.*")
    probe = validation[0][-1] if validation else setup.chat.turns(_GREETING)[0]
    options = (training := sft_training(setup, train, len(validation))).options
    assert isinstance(options, SftParams)
    with open_trainer(setup.spec(), params.runtime, training, job.tokens.spend) as trainer:
        loop = Loop(Sft(trainer, options, params.seed, train, validation, probe, ids), trainer, setup, options, job)
        history = loop.run(steps) if (steps := options.steps) else loop.history
        loop.export_best(output / "best")
        if history.best_step == history.step:
            shutil.copytree(output / "best", output / "last", dirs_exist_ok=True)
        else:
            loop.export_last(output / "last")
    metrics: Row = {"best_step": history.best_step}
    if train:
        metrics["validation_loss"] = history.validation_at(history.best_step)["validation_loss"]
    if left_out := len(examples) - len(train):
        metrics["rows_left_out"] = left_out
    return history, metrics | job.tokens.metrics()
