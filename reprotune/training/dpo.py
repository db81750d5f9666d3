"""Preference training from the saved SFT state: DPO on pairs, and KTO on replies with a thumb up or down.

These losses are functions of whole replies' log-probs, and a back end takes sums over tokens. So a step first scores
its replies, and then weights each by the loss's derivative with respect to its log-prob. The gradient is the same.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from statistics import fmean

from reprotune import UserError
from reprotune.backends import open_trainer
from reprotune.backends.protocol import Adam, Datum, Loss, Scorer, Trainer, Training
from reprotune.chat.tokens import Chat, Turn
from reprotune.formats.examples import Example, stream_split
from reprotune.formats.params import DpoParams
from reprotune.formats.storage import Row, seed_of
from reprotune.model.setup import Setup
from reprotune.running.job import Job
from reprotune.training import automatic, schedule
from reprotune.training.loop import History, Loop, Validation
from reprotune.training.losses import weighted_logprobs
from reprotune.training.sft import Demonstration, compact, length_of


@dataclass(frozen=True)
class Preference:
    """The `replies` are a chosen and a rejected one, or else one that was `liked` or not."""

    id: str
    replies: list[Demonstration]
    liked: bool | None = None


@dataclass
class Dpo:
    """`state` keeps the reference's log-probs by row, so that each is computed once."""

    trainer: Trainer
    reference: Scorer
    options: DpoParams
    seed: int
    train: Sequence[Preference]
    validation: Sequence[Preference]
    max_tokens: int
    name: str = "dpo"
    headline: str = "loss"
    state: Row = field(default_factory=dict)

    def __post_init__(self) -> None:
        counts = {liked: sum(row.liked is liked for row in self.train) for liked in (True, False)}
        # KTO's two weights make up for unequal numbers of liked and disliked replies.
        self.balance = {liked: max(counts.values()) / count if count else 1.0 for liked, count in counts.items()}

    def update(self, step: int, adam: Adam) -> Row:
        order = schedule.batch(seed_of(self.seed, "dpo"), step, len(self.train), self.options.batch_size)
        data, metrics = self.training_data([self.train[row] for row in order])
        _, norm = self.trainer.update([(data, Loss(weighted_logprobs))], adam)
        tokens = {"prompt_tokens": sum(len(d.prompt) for d in data), "trained_tokens": sum(len(d.reply) for d in data)}
        return metrics | {"grad_norm": norm} | tokens

    def training_data(self, rows: Sequence[Preference]) -> tuple[list[Datum], Row]:
        rewards = self._rewards(rows)
        losses, weights = zip(*self._losses(rows, rewards, self._baseline(rows)), strict=True)
        data = _as_data(rows, [[weight / len(rows) for weight in own] for own in weights])
        return data, {"loss": fmean(losses), **_ranking(rows, rewards)}

    def validate(self) -> Validation:
        rows = self.validation
        rewards = self._rewards(rows)
        loss = fmean(loss for loss, _ in self._losses(rows, rewards, self._baseline(rows)))
        metrics = {"loss": loss, **_ranking(rows, rewards)}
        return Validation(-loss, {f"validation_{name}": value for name, value in metrics.items()})

    def annotate(self, adapter: Path) -> None:
        pass

    def status(self, history: History) -> str:
        if not history.best_step:
            return "No trained step has been validated yet."
        return f"The lowest validation loss so far is at step {history.best_step}."

    def _rewards(self, rows: Sequence[Preference]) -> list[list[float]]:
        """Each reply's implicit reward: beta times its log-prob ratio to the reference."""
        new = list({row.id: row for row in rows if row.id not in self.state}.values())
        self.state.update(zip((row.id for row in new), _logprobs(self.reference, new), strict=True))
        return [
            [self.options.beta * (now - then) for now, then in zip(own, self.state[row.id], strict=True)]
            for row, own in zip(rows, _logprobs(self.trainer.scorer(), rows), strict=True)
        ]

    def _baseline(self, rows: Sequence[Preference]) -> float:
        """KTO's estimate of beta times the KL to the reference, from each prompt with the reply of the row before."""
        turns = [row.replies[0][0] for row in rows if row.liked is not None]
        mismatched = [
            Preference("", [[Turn(turn.prompt, other.reply[: self.max_tokens - len(turn.prompt)])]])
            for turn, other in zip(turns, turns[-1:] + turns[:-1], strict=True)
        ]
        pairs = zip(_logprobs(self.trainer.scorer(), mismatched), _logprobs(self.reference, mismatched), strict=True)
        return self.options.beta * max(0.0, fmean([now - then for [now], [then] in pairs] or [0.0]))

    def _losses(
        self, rows: Sequence[Preference], rewards: list[list[float]], baseline: float
    ) -> list[tuple[float, list[float]]]:
        """Each row's loss, and minus its derivative by each reply's log-prob."""
        beta, found = self.options.beta, []
        for row, own in zip(rows, rewards, strict=True):
            if row.liked is None:
                weight = beta * _sigmoid(own[1] - own[0])
                found.append((_softplus(own[1] - own[0]), [weight, -weight]))
            else:
                sign, scale = 1 if row.liked else -1, self.balance[row.liked]
                value = _sigmoid(sign * (own[0] - baseline))
                found.append((scale * (1 - value), [sign * scale * beta * value * (1 - value)]))
        return found


def _softplus(x: float) -> float:
    return max(x, 0.0) + math.log1p(math.exp(-abs(x)))


def _sigmoid(x: float) -> float:
    return math.exp(-_softplus(-x))


def _ranking(rows: Sequence[Preference], rewards: list[list[float]]) -> Row:
    """The share of pairs that are ranked right, and their mean margin. Each thumb up pairs with each thumb down."""
    margins = [own[0] - own[1] for own in rewards if len(own) == 2]
    liked, disliked = (
        [own[0] for row, own in zip(rows, rewards, strict=True) if row.liked is up] for up in (True, False)
    )
    if not (margins := margins or [good - bad for good in liked for bad in disliked]):
        return {}
    return {"accuracy": fmean((margin > 0) + (margin == 0) / 2 for margin in margins), "margin": fmean(margins)}


def _as_data(rows: Sequence[Preference], weights: Sequence[Sequence[float]] | None = None) -> list[Datum]:
    return [
        Datum(list(turn.prompt), turn.reply, [weights[number][side]] * len(turn.reply) if weights else (), group=number)
        for number, row in enumerate(rows)
        for side, reply in enumerate(row.replies)
        for turn in reply
    ]


def _logprobs(scorer: Scorer, rows: Sequence[Preference]) -> list[list[float]]:
    """Of each row's whole replies."""
    turns = map(sum, scorer.logprobs(_as_data(rows)) if rows else [])
    return [[sum(islice(turns, len(reply))) for reply in row.replies] for row in rows]


def preferences(chat: Chat, examples: Sequence[Example], allowed: float, what: str) -> list[Preference]:
    rows = []
    for example in (judged := [example for example in examples if example.judged]):
        replies = [chat.expressible_turns(messages) for messages in example.judged]
        rows += (
            [Preference(example.id, list(map(compact, replies)), example.facts.get("liked"))] if all(replies) else []
        )
    if not rows:
        raise UserError(f"None of the {what} has a rejected reply or a thumb. Add some, or set dpo.steps to 0.")
    if lost := len(judged) - len(rows):
        print(f"{lost} of {len(judged)} {what} cannot be written in this model's format, and are left out.")
    return chat.fitting(rows, lambda row: max(map(length_of, row.replies)), allowed, what)


def dpo_training(setup: Setup, rows: Sequence[Preference], state: Path | None = None) -> Training:
    params, size = setup.params, setup.params.dpo.batch_size
    options = automatic.with_rate(params.dpo, setup, state)
    options = options.model_copy(update={"steps": schedule.total_steps(options, len(rows), size)})
    longest = max(length_of(reply) for row in rows for reply in row.replies)
    return Training(params.lora, options, params.seed, _as_data(rows[:size]), longest)


def train_dpo(setup: Setup, prepared: Path, state: Path, output: Path, job: Job) -> tuple[History, Row]:
    """Write the best step's adapter to `output`, and return the curves and the headline metrics."""
    setup = setup.following(state)
    params, options, allowed = setup.params, setup.params.dpo, setup.params.model.max_too_long
    train = preferences(setup.chat, list(stream_split(prepared, "train")), allowed, "training rows")
    held_out = islice((row for row in stream_split(prepared, "validation") if row.judged), options.validation_rows)
    validation = preferences(setup.chat, list(held_out), allowed, "validation rows")
    training = dpo_training(setup, train, state)
    with open_trainer(setup.spec(state), params.runtime, training, job.tokens.spend) as trainer:
        method = Dpo(trainer, trainer.reference(), options, params.seed, train, validation, setup.chat.max_tokens)
        loop = Loop(method, trainer, setup, training.options, job)
        history = loop.run(training.options.steps or 0)
        loop.export_best(output)
        trainer.keep(output)
    best = {name: value for name, value in history.validation_at(history.best_step).items() if name != "step"}
    return history, {"best_step": history.best_step, **best, **job.tokens.metrics()}
