"""Compare the candidate models with the base model and the baselines, and say what was found."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import pairwise
from pathlib import Path
from statistics import fmean

from reprotune.episodes.protocol import Task
from reprotune.episodes.scripted import limits_of
from reprotune.evaluation import confidence
from reprotune.evaluation.baselines import CEILINGS, GUESSES, NAMES, score_baselines
from reprotune.evaluation.gate import choose, failures
from reprotune.evaluation.intervals import Interval, mean_interval, paired_interval, units, verdict
from reprotune.formats.examples import Split, stream_split
from reprotune.formats.params import GateParams
from reprotune.formats.predictions import Evaluation, Evaluations, graded_in_all
from reprotune.formats.storage import FORMAT, Row, digest, read_versioned, rounded

BASE = "base"
UNCONSTRAINED = "Tinker cannot constrain replies, so every model was scored without a constraint, and is released so."
_FOLLOWS_RELEASE = (
    "The base model here is the earlier release that training went on from. Neither model has trained on these rows."
)
_STANDINGS = {1: "ahead", -1: "behind", 0: "no clear difference"}


def title(name: str) -> str:
    """What people call a model or a baseline. A trained model goes by its stage."""
    return "Base model" if name == BASE else NAMES.get(name, name.upper())


@dataclass(frozen=True)
class Findings:
    """The choice and the gate rest on validation. The verdict rests on `split`: test, where it was scored.

    `gains` are named `AFTER-BEFORE`. The verdict is about `judged`, the released model against the base model, and
    `stages` names each trained model against its start. `reward_gain` is `judged` by reward, where reward and score
    differ. `baseline_metrics` are on `split`. `validation_hash` identifies the rows behind the validation scores.
    `temperature` calibrates the released classifier's probabilities.
    """

    score_name: str
    chosen: str
    split: Split
    judged: str
    scores: dict[Split, dict[str, Interval]]
    gains: dict[Split, dict[str, Interval]]
    gate_failures: list[str]
    trend: float | None
    causes: list[str]
    reward_gain: Interval | None = None
    baseline_metrics: dict[str, dict[str, float]] = field(default_factory=dict)
    stages: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    validation_hash: str | None = None
    temperature: float = 1.0

    @property
    def verdict(self) -> str:
        return verdict(self.gains[self.split][self.judged])

    @property
    def baselines(self) -> list[str]:
        models = {BASE, *(pair.split("-")[0] for pair in self.gains[self.split])}
        return [name for name in self.scores[self.split] if name not in models]

    def sentences(self) -> list[str]:
        gate = [f"Gate failed: {reason}." for reason in self.gate_failures] or ["Gate passed."]
        return [*self._headline(), *gate, *self._by_stage(), *self.causes, *self.notes]

    def _headline(self) -> list[str]:
        scores, gains = self.scores[self.split], self.gains[self.split]
        released, gain = scores[self.chosen], gains[self.judged]
        scored = f"{self.score_name} {released.mean:.3f} on {released.rows} {self.split} rows"
        after, before = self.judged.split("-")
        if after == before:
            lines = [f"No stage trained, so the release is the base model, with {scored}."]
        else:
            lines = [
                f"Verdict: {self.verdict}. The released model, {title(self.chosen)}, has {scored}. "
                f"{title(after)} against {title(before)} ({scores[before].mean:.3f}): {gain:+}."
            ]
        if usable := [name for name in self.baselines if name not in CEILINGS]:
            strongest = max(usable, key=lambda name: scores[name].mean)
            lead = gains[f"{self.chosen}-{strongest}"]
            lines.append(
                f"Against the strongest baseline, {title(strongest)} ({scores[strongest].mean:.3f}): "
                f"{lead:+}, {_STANDINGS[lead.sign]}."
            )
        if self.reward_gain:
            lines.append(f"By reward, {title(after)} against {title(before)}: {self.reward_gain:+}.")
        if self.split == "validation" and after != before:
            lines.append("Checkpoints were chosen on these rows, which flatters them. Score test for a final result.")
        return lines

    def _by_stage(self) -> list[str]:
        lines = []
        for pair in self.stages:
            (after, before), gain = pair.split("-"), self.gains[self.split][pair]
            lines.append(f"{title(after)} added {gain:+} to {title(before)}: {verdict(gain)}.")
            if gain.sign < 0 and not self.causes:
                lines.append(f"{title(after)} lowered the score. Lower {after}.lr, or raise {after}.warmup_steps.")
        if self.trend is not None:
            lines.append(f"Training reward moved by {self.trend:+.3f} from the first quarter of the steps to the last.")
        return lines

    def metrics(self) -> Row:
        """The few that belong in `dvc exp show`, which leaves out lists, and what `reprotune gate` reads."""
        scores, gains = self.scores[self.split], self.gains[self.split]
        gain, validation = gains[self.judged], self.scores["validation"][self.chosen]
        numbers = {
            "released": scores[self.chosen].mean,
            "gain": gain.mean,
            "gain_low": gain.low,
            "gain_high": gain.high,
            **{f"{pair.split('-')[0]}_gain": gains[pair].mean for pair in self.stages},
            **{name: scores[name].mean for name in self.baselines},
        }
        metrics: Row = {
            self.split: rounded(numbers),
            "verdict": self.verdict,
            "chosen": self.chosen,
            "gate": "failed" if self.gate_failures else "passed",
        }
        if self.gate_failures:
            metrics["gate_failures"] = self.gate_failures
        if self.validation_hash:
            metrics["on_validation"] = [rounded(asdict(validation), 9) | {"hash": self.validation_hash}]
        return metrics | {"format": FORMAT}

    def stored(self) -> Row:
        return asdict(self)

    @classmethod
    def restored(cls, content: Row) -> "Findings":
        tables: Row = {
            key: {
                split: {name: Interval(**found) for name, found in row.items()} for split, row in content[key].items()
            }
            for key in ("scores", "gains")
        }
        if content.get("reward_gain"):
            tables["reward_gain"] = Interval(**content["reward_gain"])
        return cls(**(content | tables))


def weigh(
    task: Task,
    models: Mapping[str, Evaluations],
    prepared: Path,
    training: Row,
    gate: GateParams,
    score_name: str | None = None,
    notes: Sequence[str] = (),
) -> Findings:
    """`models` are the base model and then the candidates, each trained from the one before it.

    `training` holds the reward's `trend` and the `causes` that training has noted about itself.
    """
    validation = {name: splits["validation"] for name, splits in models.items()}
    chosen = choose({name: found for name, found in validation.items() if name != BASE} or validation)
    final: Split = "test" if "test" in models[BASE] else "validation"
    baselines = score_baselines(task, models[chosen], prepared, final)
    stages = [(after, before) for before, after in pairwise(models)]
    pairs = dict.fromkeys([(chosen, BASE), *((chosen, name) for name in baselines.scores[final]), *stages])
    rows: dict[Split, dict[str, dict[str, float]]] = {}
    scores, gains = {}, {}
    for split, base in models[BASE].items():
        given = {name: splits[split].scores for name, splits in models.items()} | baselines.scores[split]
        shared, groups = graded_in_all(*given.values()), base.groups
        rows[split] = table = {name: {row: shared[row][at] for row in shared} for at, name in enumerate(given)}
        scores[split] = {name: mean_interval([*table[name].values()], units([*shared], groups)) for name in table}
        gains[split] = {f"{a}-{b}": paired_interval(table[b], table[a], groups) for a, b in pairs}
    guesses = {GUESSES[name]: found for name, found in baselines.scores["validation"].items() if name in GUESSES}
    expected = {row.id: row.expected for row in validation[BASE].predictions}
    temperature = confidence.fitted_temperature(validation[chosen].predictions)
    return Findings(
        score_name=score_name or task.score_name,
        chosen=chosen,
        split=final,
        judged=f"{chosen}-{BASE}",
        scores=scores,
        gains=gains,
        gate_failures=list(failures(validation[chosen], validation[BASE], guesses, task.top_score, gate)),
        trend=training["trend"],
        causes=[*training["causes"], *_truncation(models[chosen], task)],
        reward_gain=_reward_gain(models[BASE][final], models[chosen][final]),
        baseline_metrics=baselines.metrics,
        stages=[f"{after}-{before}" for after, before in stages],
        notes=[
            *notes,
            *[_FOLLOWS_RELEASE] * read_versioned(prepared / "manifest.json").get("follows_release", False),
            *confidence.summary(confidence.ranked(models[chosen][final].predictions, temperature), final),
            *_compared(task, models, final),
            *_ungraded(models[BASE], scores),
            *baselines.notes,
            *_taught(prepared, final),
        ],
        validation_hash=digest([(row, expected[row]) for row in rows["validation"][BASE]]),
        temperature=temperature,
    )


def _reward_gain(base: Evaluation, released: Evaluation) -> Interval | None:
    before, after = ({row.id: row.reward for row in found.predictions} for found in (base, released))
    if released is base or (before, after) == (base.scores, released.scores):
        return None
    return paired_interval(before, after, base.groups)


def _compared(task: Task, models: Mapping[str, Evaluations], split: Split) -> Iterator[str]:
    """Each stage's paired change in the parts that the task names, such as tool-call accuracy or reply length."""
    for part, name in task.compared.items():
        values = {
            model: {row.id: row.parts[part] for row in splits[split].predictions if part in row.parts}
            for model, splits in models.items()
        }
        for before, after in pairwise(models) if values[BASE] else ():
            change = paired_interval(values[before], values[after], models[BASE][split].groups)
            old, new = (fmean(values[model].values()) for model in (before, after))
            yield (
                f"{name} on {change.rows} {split} rows: {new:.3f} for {title(after)} against {old:.3f} for "
                f"{title(before)}, {change:+}."
            )


def _taught(prepared: Path, split: Split) -> Iterator[str]:
    taught = ["taught" in example.facts for example in stream_split(prepared, split)]
    if any(taught):
        yield (
            f"The teacher wrote the answers of {sum(taught)} of the {len(taught)} {split} rows. A score that compares "
            "a reply with such an answer measures agreement with the teacher."
        )


def _truncation(splits: Evaluations, task: Task) -> Iterator[str]:
    rows = [row for found in splits.values() for row in found.predictions]
    if (cut := fmean(row.truncated for row in rows)) > 0.05:
        limits = limits_of("evaluate", many_turns=bool(task.max_turns))
        yield f"Truncated: {cut:.0%} of the released model's replies were cut short. Raise {limits}."


def _ungraded(splits: Evaluations, scores: Mapping[Split, Mapping[str, Interval]]) -> Iterator[str]:
    for split, found in splits.items():
        if left_out := len(found.predictions) - scores[split][BASE].rows:
            yield (
                f"Ungraded: the reward gave no verdict on {left_out} of {len(found.predictions)} {split} rows for one "
                "model or more. Every score here leaves those rows out."
            )


def breakdown(models: Mapping[str, Evaluations], findings: Findings) -> list[Row]:
    """The released model's metrics by group, beside the scores of the models that were graded on the same rows."""
    shown = {name: splits[findings.split] for name, splits in models.items()}
    ungraded = {name: {row.id for row in found.predictions if row.score is None} for name, found in shown.items()}
    others = {
        name: {row["group"]: row["score"] for row in found.breakdown}
        for name, found in shown.items()
        if ungraded[name] == ungraded[findings.chosen]
    }
    rows = shown[findings.chosen].breakdown
    return [row | {name: scores.get(row["group"]) for name, scores in others.items()} for row in rows]
