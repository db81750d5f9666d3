"""The loop that SFT and GRPO share: step, validate, keep the best, checkpoint, and stop when told to."""

import math
import shlex
import shutil
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Protocol

from reprotune import UserError
from reprotune.backends.protocol import Adam, Trainer
from reprotune.formats.params import TrainingParams
from reprotune.formats.predictions import Scores
from reprotune.formats.storage import Row, read_versioned, write_versioned
from reprotune.model.setup import Setup
from reprotune.running.job import Job
from reprotune.running.progress import Stopped
from reprotune.training import schedule

FIXED_LENGTH = "max_steps"  # in a method's state: the run's number of steps, once its updates have depended on that


@dataclass(frozen=True)
class Validation:
    """Higher `merit` is better. `scores` are by example id, where the method has them."""

    merit: float
    metrics: Row
    scores: Scores = field(default_factory=dict)

    def beats(self, merit: float, scores: Scores) -> bool:
        """Scores are compared over the same rows. An ungraded row counts as the lowest score on either side.

        Leaving such rows out would favour a step that goes ungraded where it is wrong. More graded rows win a tie.
        """
        both = [*self.scores.values(), *scores.values()]
        if None not in both:
            return self.merit > merit
        lowest = min(score for score in both if score is not None)

        def rank(found: Scores) -> tuple[float, int]:
            values = list(found.values())
            return fmean(lowest if value is None else value for value in values), -values.count(None)

        return rank(self.scores) > rank(scores)


@dataclass
class History:
    """All of a run's state but its weights. Step 0 is validated for comparison, and is never the best step."""

    steps: list[Row] = field(default_factory=list)
    validations: list[Row] = field(default_factory=list)
    best_step: int = 0
    best_merit: float | None = None
    first_scores: Scores = field(default_factory=dict)
    best_scores: Scores = field(default_factory=dict)
    method: Row = field(default_factory=dict)

    @property
    def step(self) -> int:
        return len(self.steps)

    @property
    def validated(self) -> bool:
        return bool(self.validations) and self.validations[-1]["step"] == self.step

    @property
    def stale(self) -> int:
        return sum(row["step"] > self.best_step for row in self.validations)

    def validation_at(self, step: int) -> Row:
        return next(row for row in self.validations if row["step"] == step)


class Method(Protocol):
    """SFT or GRPO."""

    @property
    def name(self) -> str: ...

    @property
    def headline(self) -> str:
        """The metric that the progress bar shows."""

    @property
    def state(self) -> Row:
        """What the method changes as it goes, in JSON types. A resumed run finds it filled in."""

    def update(self, step: int, adam: Adam) -> Row:
        """Take step number `step` (from 0), and return its metrics. One that is None is not known."""

    def validate(self) -> Validation: ...

    def annotate(self, adapter: Path) -> None:
        """Add the method's own files to an adapter that has just been exported."""

    def status(self, history: History) -> str:
        """What the run has shown so far, for someone who stops it."""


class Loop:
    def __init__(self, method: Method, trainer: Trainer, setup: Setup, options: TrainingParams, job: Job) -> None:
        self.method, self.trainer, self.setup, self.options, self.job = method, trainer, setup, options, job
        self.history = History(method=method.state)
        self._checkpoint: Path | None = None
        self._validation_seconds = math.inf

    @property
    def _best(self) -> Path:
        return self.job.checkpoints.folder / "best"

    def run(self, steps: int) -> History:
        self._resume(steps)
        history, monitor = self.history, self.job.monitor
        monitor.begin(history.step, steps)
        try:
            while work := self._next(steps):
                self.job.require_budget()
                self._validate() if work == "validate" else self._update(steps)
                following = self._next(steps)
                ahead = self._validation_seconds if following == "validate" else 0
                saved, stopping = self.job.checkpoint(self._write, not following, ahead)
                self._checkpoint = saved or self._checkpoint
                if stopping:
                    status = self.method.status(history)
                    raise Stopped(f"Stopped at step {history.step} of {steps}. {status}{self._kept()}", stopping)
            # A last, unscheduled validation stays out of the checkpoint: a longer run would not have had it.
            if not history.validated:
                self._validate()
        except FloatingPointError as error:
            name = self.method.name
            raise UserError(
                f"{name} stopped at step {history.step + 1}, because {error}. "
                f"Lower {name}.lr, or set {name}.clip_norm.{self._kept()}"
            ) from None
        if history.step < steps:
            monitor.say(f"stopped early at step {history.step}: validation was best at step {history.best_step}")
        return history

    def export_best(self, folder: Path) -> None:
        if self.history.best_step:
            shutil.copytree(self._best, folder, dirs_exist_ok=True)
            shutil.rmtree(self._best)
        else:
            self.export_last(folder)

    def export_last(self, folder: Path) -> None:
        remote = self.trainer.export(folder)
        self.method.annotate(folder)
        self.setup.stamp(folder, self.method.name, self.history.step, remote)

    def _next(self, steps: int) -> str | None:
        history, options = self.history, self.options
        if history.step % int(options.validate_every) == 0 and not history.validated:
            return "validate"
        return None if history.step == steps or history.stale >= (options.patience or math.inf) else "update"

    def _update(self, steps: int) -> None:
        adam = schedule.adam(self.options, self.history.step, steps)
        metrics = {"step": self.history.step + 1, **self.method.update(self.history.step, adam), "lr": adam.lr}
        metrics = {name: value for name, value in metrics.items() if value is not None}
        _require_finite(metrics)
        self.history.steps.append(metrics)
        self.job.monitor.advance(self.history.step, metrics, self.method.headline)

    def _validate(self) -> None:
        began = time.monotonic()
        history, result = self.history, self.method.validate()
        self._validation_seconds = time.monotonic() - began
        _require_finite(result.metrics)
        history.validations.append({"step": history.step, **result.metrics})
        self.job.monitor.record(history.step, result.metrics)
        self.job.monitor.say(f"step {history.step}: " + ", ".join(f"{k} {v:.4g}" for k, v in result.metrics.items()))
        if history.step == 0:
            history.first_scores = result.scores
        elif history.best_merit is None or result.beats(history.best_merit, history.best_scores):
            history.best_step, history.best_merit, history.best_scores = history.step, result.merit, result.scores
            self.export_last(self._best)

    def _write(self, folder: Path) -> None:
        self.setup.stamp(folder / "last", self.method.name, self.history.step, self.trainer.save(folder / "last"))
        if self.history.best_step:
            shutil.copytree(self._best, folder / "best")
        write_versioned(folder / "history.json", vars(self.history))

    def _resume(self, steps: int) -> None:
        def reached(checkpoint: Path) -> int | None:
            found = History(**read_versioned(checkpoint / "history.json"))
            return found.step if found.step <= steps == found.method.get(FIXED_LENGTH, steps) else None

        checkpoint = self.job.checkpoints.latest(steps, reached)
        shutil.rmtree(self._best, ignore_errors=True)
        if not checkpoint:
            return
        history = History(**read_versioned(checkpoint / "history.json"))
        if not all(self.trainer.holds(folder) for folder in checkpoint.iterdir() if folder.is_dir()):
            self.job.monitor.say("the service no longer has this run's checkpoint, so it starts from step 0")
            self.job.checkpoints.clear()
            return
        self.setup.verify(checkpoint / "last")
        self.trainer.load(checkpoint / "last")
        if history.best_step:
            shutil.copytree(checkpoint / "best", self._best)
        self.method.state.update(history.method)
        self.history, self._checkpoint = replace(history, method=self.method.state), checkpoint

    def _kept(self) -> str:
        if not self._checkpoint:
            return ""
        adapter = self._checkpoint / ("best" if (self._checkpoint / "best").exists() else "last")
        if not any(adapter.glob("*.safetensors")):  # a service holds them
            return ""
        return f"\nTo use the weights it has kept: {shlex.join(['reprotune', 'export', str(adapter), 'models/export'])}"


def _require_finite(metrics: Row) -> None:
    for name, value in metrics.items():
        if not math.isfinite(value):
            raise FloatingPointError(f"its {name} is {value}")
