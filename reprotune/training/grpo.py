"""GRPO from a saved state.

It departs from the paper in three ways. The loss is a mean over all of a batch's reply tokens, so long replies weigh no
less per token. Probability ratios are taken against the sampler's own log-probs, which corrects for its rounding. The
KL penalty is part of the advantages.

On-policy distillation is that penalty towards a teacher: each sampled token's advantage is the teacher's log-prob of
it minus the student's.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from statistics import fmean

from reprotune.backends import open_trainer
from reprotune.backends.protocol import Adam, Batch, Datum, Logprobs, Loss, Sampling, Scorer, Trainer, Training
from reprotune.backends.support import require_machine
from reprotune.episodes.protocol import Task
from reprotune.episodes.rollouts import RolloutRunner, with_room_to_reply
from reprotune.evaluation.intervals import paired_interval, verdict
from reprotune.formats.examples import Example, read_split, stream_split
from reprotune.formats.params import GrpoParams
from reprotune.formats.predictions import mean_score
from reprotune.formats.storage import Row, seed_of, write_versioned
from reprotune.model.setup import Setup
from reprotune.rewards.trainer_state import Progress
from reprotune.running.job import Job
from reprotune.running.progress import Monitor
from reprotune.tasks import open_task
from reprotune.training import automatic, losses, schedule
from reprotune.training.advantages import Group, with_kl_penalty
from reprotune.training.curriculum import Curriculum
from reprotune.training.diagnosis import likely_causes, reward_trend, rollout_metrics
from reprotune.training.distillation import open_teacher
from reprotune.training.loop import FIXED_LENGTH, History, Loop, Validation
from reprotune.training.readiness import require_reward
from reprotune.training.sft import Demonstration, as_data, imitation, mean_loss
from reprotune.training.state import pass_on

_GROUPS_PER_KL_PROBE = 4  # without a penalty, KL is only watched, and a quarter of the groups is enough for that


@dataclass
class Grpo:
    trainer: Trainer
    reference: Scorer
    runner: RolloutRunner
    options: GrpoParams
    seed: int
    train: Sequence[Example]
    validation: Sequence[Example]
    monitor: Monitor
    skip_flat: bool = True
    name: str = "grpo"
    headline: str = "reward"
    steps: int = 0
    teacher: Scorer | None = None
    teacher_share: float = 0.0
    state: Row = field(default_factory=dict)
    _warned: bool = False

    def __post_init__(self) -> None:
        phases, window = self.options.curriculum, self.options.curriculum_window
        self._curriculum = Curriculum(phases, window, self.runner.task, self.train, self.state) if phases else None
        self._demonstrated = [row for row in self.train if self.options.rehearsal and row.demonstrates]

    def update(self, step: int, adam: Adam) -> Row:
        options = self.options
        groups, sampled = self._collect(step)
        data, divergences = self.training_data(groups)
        first_round = sampled[: options.prompts_per_step]
        metrics = {**rollout_metrics(self.runner.task, first_round), **divergences, "grad_norm": 0.0, "phase": 1}
        if self._curriculum:
            metrics["phase"] = self._curriculum.number
            episodes = [(one.transcript.example, one.grade) for group in first_round for one in group.rollouts]
            if news := self._curriculum.observe(episodes):
                self.monitor.say(f"step {step + 1}: {news}")
        rehearsed = self._rehearsed(step)
        metrics |= self._optimize(data, rehearsed, step, adam) if data or rehearsed else {}
        if (kl := divergences["kl"]) > options.kl_warning and not self._warned:
            self._warned = True
            self.monitor.say(
                f"KL to the saved state is {kl:.3g}, above grpo.kl_warning. Lower grpo.lr, or raise grpo.kl_weight."
            )
        for rollout in groups[0].rollouts[:2]:
            self.monitor.show(rollout.transcript.reply, rollout.grade.reward)
        if self.runner.task.max_turns:
            self.monitor.keep(step + 1, [rollout.record() for group in sampled for rollout in group.rollouts])
        turns = [turn for group in sampled for rollout in group.rollouts for turn in rollout.segments]
        trained = sum(len(turn.reply) for turn in (*data, *as_data(rehearsed)))
        return metrics | {
            "prompt_tokens": sum(len(turn.prompt) for turn in turns),
            "sampled_tokens": sum(len(turn.reply) for turn in turns),
            "trained_tokens": options.updates_per_batch * trained,
        }

    def _optimize(self, data: list[Datum], rehearsed: list[Demonstration], step: int, adam: Adam) -> Row:
        """Take the batch's updates. The loss's metrics are means over all of them, and the rest are the first one's."""
        options, metrics, of_loss = self.options, Row(), []
        clip = 1 - options.clip_low, 1 + options.clip_high
        loss = Loss(losses.POLICY_LOSSES[options.loss], options.temperature, clip)
        batches: list[Batch] = [(data, loss)]
        if rehearsed:
            batches.append(imitation(rehearsed, options.rehearsal, seed_of(self.seed, step)))
        for update in range(options.updates_per_batch):
            (logprobs, *shown), norm = self.trainer.update(batches, adam)
            of_loss.append(loss.metrics(data, logprobs) if data else {})
            if update == 0:
                metrics |= {"grad_norm": norm}
                metrics |= {"sampler_gap": fmean(map(abs, _log_ratios(data, logprobs)))} if data else {}
                metrics |= {"rehearsal_loss": mean_loss(*shown)} if shown else {}
            elif not math.isfinite(norm or 0):
                metrics["grad_norm"] = norm
        return metrics | {name: fmean(row[name] for row in of_loss) for name in of_loss[0]}

    def _collect(self, step: int) -> tuple[list[Group], list[Group]]:
        """The groups to train on, and all that were sampled. Each refill round shuffles the rows in its own way."""
        options, size = self.options, self.options.prompts_per_step
        sampling = Sampling(options.max_new_tokens, self.runner.chat.stop_tokens, options.temperature, options.top_p)
        progress = Progress((step, self.steps))
        runner = replace(self.runner, progress=progress)
        sampled: list[Group] = []
        useful: list[Group] = []
        for refill in range(1 + options.refill_rounds):
            examples = self._draw(step, seed_of(self.seed, "grpo", refill))[: size - len(useful)]
            rollouts = runner.run(examples, options.group_size, sampling, seed_of(self.seed, step, refill))
            groups = [Group.of(group, options, bool(self.teacher)) for group in rollouts]
            if progress.length_was_read:
                self.state[FIXED_LENGTH] = self.steps
            if not options.refill_rounds:
                return groups, groups
            sampled += groups
            flat: list[Group] = []
            for group in groups:
                (useful if group.is_useful else flat).append(group)
            if not flat:
                break
        return useful + flat, sampled

    def _rehearsed(self, step: int) -> list[Demonstration]:
        """As many demonstrations as the step has prompts."""
        if not self._demonstrated:
            return []
        chat, size = self.runner.chat, self.options.prompts_per_step
        rows = schedule.batch(seed_of(self.seed, "rehearsal"), step, len(self._demonstrated), size)
        shown = (chat.expressible_turns(self._demonstrated[row].messages) for row in rows)
        fitting = ([turn for turn in row if len(turn.prompt) + len(turn.reply) <= chat.max_tokens] for row in shown)
        return [row for row in fitting if row]

    def _draw(self, step: int, seed: int) -> list[Example]:
        size = self.options.prompts_per_step
        if self._curriculum:
            return self._curriculum.draw(size, seed_of(seed, step))
        return [self.train[row] for row in schedule.batch(seed, step, len(self.train), size)]

    def training_data(self, groups: list[Group]) -> tuple[list[Datum], dict[str, float]]:
        """Weighted turns, and the mean KL per token to the reference and to any teacher.

        Flat groups count towards the mean over tokens even when skipped, so skipping them changes no gradient. Under a
        KL penalty they still pull towards the reference, and are kept.
        """
        options = self.options
        turns = [pair for group in groups for pair in group.advantages]
        watched = groups if options.kl_weight else groups[::_GROUPS_PER_KL_PROBE]
        compared = [turn for group in watched for turn, _ in group.advantages]
        reference = self.reference.logprobs(compared, options.temperature)
        divergences, share = {"kl": _kl(compared, reference)}, self.teacher_share
        if self.teacher:
            taught = self.teacher.logprobs(sampled := [turn for turn, _ in turns], options.temperature)
            divergences["teacher_kl"] = _kl(sampled, taught)
        tokens, data = sum(len(turn.reply) for turn, _ in turns), []
        for index, (turn, advantage) in enumerate(turns):
            weights = [(1 - share) * advantage] * len(turn.reply)
            if self.teacher:
                weights = with_kl_penalty(weights, turn.sampled_logprobs, taught[index], share)
            if options.kl_weight:
                weights = with_kl_penalty(weights, turn.sampled_logprobs, reference[index], options.kl_weight)
            if any(weights) or not self.skip_flat:
                data.append(replace(turn, weights=[weight / tokens for weight in weights]))
        return data, divergences

    def validate(self) -> Validation:
        """A task with no reward is validated by the teacher: the score is minus the KL per token of a sample."""
        options, has_reward = self.options, self.runner.task.has_reward
        how = Sampling(options.max_new_tokens, self.runner.chat.stop_tokens, 0 if has_reward else options.temperature)
        rollouts = [rollout for [rollout] in self.runner.run(self.validation, 1, how, self.seed)]
        scores = {rollout.transcript.example.id: rollout.grade.score for rollout in rollouts}
        if self.teacher and not has_reward:
            taught = iter(self.teacher.logprobs([turn for one in rollouts for turn in one.segments], how.temperature))
            for one in rollouts:
                scores[one.transcript.example.id] = fmean(
                    _log_ratios(one.segments, [next(taught) for _ in one.segments])
                )
        return Validation(mean := mean_score(scores), {"validation_score": mean}, scores)

    def annotate(self, adapter: Path) -> None:
        pass

    def status(self, history: History) -> str:
        lines = ["Verdict so far: inconclusive, since no trained step has been validated."]
        if history.best_step:
            gain = paired_interval(history.first_scores, history.best_scores)
            lines = [
                f"Verdict so far: {verdict(gain)}. Step {history.best_step} changed the validation score by {gain:+}."
            ]
        if (trend := reward_trend(history.steps)) is not None:
            lines.append(f"Training reward moved by {trend:+.3f} from the first quarter to the last.")
        return " ".join(lines + likely_causes(history.steps, self.options, bool(self.runner.task.max_turns)))


def _kl(turns: Sequence[Datum], logprobs: Logprobs) -> float:
    """Schulman's k3 estimate of the KL per token from the sampler to the model that gave `logprobs`."""
    return fmean([math.expm1(min(ratio, 20)) - ratio for ratio in _log_ratios(turns, logprobs)] or [0.0])


def _log_ratios(turns: Sequence[Datum], logprobs: Logprobs) -> list[float]:
    """For each token, its log-prob in `logprobs` minus the sampler's."""
    pairs = zip(turns, logprobs, strict=True)
    return [new - old for turn, row in pairs for new, old in zip(row, turn.sampled_logprobs, strict=True)]


def grpo_training(setup: Setup, task: Task, rows: Sequence[Example], state: Path | None = None) -> Training:
    """Its typical step has replies of the full length. An episode with no demonstration fills the context."""
    params, options, limit = setup.params, automatic.with_rate(setup.params.grpo, setup, state), setup.chat.max_tokens
    length, step = min(options.max_new_tokens * (task.max_turns or 1), limit - 1), []
    for row in rows[: options.prompts_per_step]:
        prompt = setup.chat.prompt(row.prompt) if row.demonstrates or not task.max_turns else [0] * limit
        for member in range(options.group_size):  # a group's episodes soon part ways
            own = [member] * min(len(prompt), limit - length) if task.max_turns else prompt
            step.append(Datum(own, [member] * length))
    return Training(params.lora, options, params.seed, step, max(len(datum.prompt) for datum in step) + length)


def train_grpo(setup: Setup, prepared: Path, state: Path, output: Path, job: Job) -> tuple[History, Row]:
    """Write the best step's adapter to `output`, and return the curves and the headline metrics."""
    require_machine(setup.params)
    setup = setup.following(state).sized(stream_split(prepared, "train"))
    params, options = setup.params, setup.params.grpo
    task, limits = open_task(params, prepared), (options.max_new_tokens, params.model.max_too_long)
    require_reward(task, params)
    train = with_room_to_reply(setup.chat, task, read_split(prepared, "train"), *limits, "training rows")
    held_out = list(islice(stream_split(prepared, "validation"), options.validation_rows))
    validation = with_room_to_reply(setup.chat, task, held_out, *limits, "validation rows")
    steps = schedule.total_steps(options, len(train), options.prompts_per_step)
    training = grpo_training(setup, task, train, state)
    with (
        open_teacher(setup, job.tokens.spend) as teacher,
        open_trainer(setup.spec(state), params.runtime, training, job.tokens.spend) as trainer,
    ):
        reference = trainer.reference()
        runner = RolloutRunner(trainer.sampler(), setup.chat, task, params.runtime.episodes_at_once)
        parts = trainer, reference, runner, options, params.seed, train, validation, job.monitor
        method = Grpo(*parts, steps=steps, teacher=teacher, teacher_share=params.distill.share)
        loop = Loop(method, trainer, setup, training.options, job)
        history = loop.run(steps)
        loop.export_best(output)
        trainer.keep(output)
    for cause in (causes := likely_causes(history.steps, options, bool(task.max_turns))):
        job.monitor.say(cause)
    _describe(output, history, causes)
    useful = fmean(row["useful_groups"] for row in history.steps)
    return history, {"best_step": history.best_step, "useful_groups": useful, **job.tokens.metrics()}


def skip_grpo(state: Path, output: Path) -> tuple[History, Row]:
    pass_on(state, output)
    _describe(output, history := History(), [])
    return history, {"best_step": 0}


def _describe(output: Path, history: History, causes: list[str]) -> None:
    facts = {"steps": history.step, "trend": reward_trend(history.steps), "causes": causes}
    write_versioned(output / "training.json", facts)
