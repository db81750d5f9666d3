"""Compare base, SFT and GRPO, choose the model to release, and hold it to the gate."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from statistics import fmean

from reprotune.formats.examples import Split, stream_split
from reprotune.formats.params import GateParams
from reprotune.formats.predictions import Evaluations, graded
from reprotune.formats.storage import FORMAT, Row, rounded
from reprotune.intervals import Interval, mean_interval, paired_interval, verdict
from reprotune.tasks.episodes import limits_of
from reprotune.tasks.protocol import Task, replayed

_PAIRS = (("sft", "base"), ("grpo", "sft"), ("grpo", "base"))
_BASELINE_ROWS = 100_000  # of train
NAMES = {
    "base": "Base model",
    "sft": "SFT",
    "grpo": "GRPO",
    "constant": "Best constant guess",
    "tfidf": "TF-IDF baseline",
    "commonest": "Commonest answer",
    "constant_confidence": "SFT at one confidence",
    "heuristic": "Heuristic",
    "oracle": "Greedy oracle",
    "random": "Random actions",
    "script": "Scripted policy",
}


@dataclass(frozen=True)
class Findings:
    """The choice and the gate rest on validation. The verdict rests on `split`: test, where it was scored.

    `gains` are named like `grpo-sft`. The verdict is about `judged`: the last stage that trained, against its start.
    `reward_gain` is that comparison by reward, where reward and score differ. `baseline_metrics` are on `split`.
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

    @property
    def verdict(self) -> str:
        return verdict(self.gains[self.split][self.judged])

    @property
    def baselines(self) -> list[str]:
        return [name for name in self.scores[self.split] if name not in ("base", "sft", "grpo")]

    def sentences(self) -> list[str]:
        after, before = (NAMES[name] for name in self.judged.split("-"))
        gains = self.gains[self.split]
        gain = gains[self.judged]
        lines = [
            f"Verdict: {self.verdict}. {after} against {before}: "
            f"{gain:+} {self.score_name} on {gain.rows} {self.split} rows."
        ]
        if self.reward_gain:
            lines.append(f"By reward, which is what GRPO climbs: {self.reward_gain:+}.")
        if self.split == "validation":
            lines.append(
                "Checkpoints were chosen on these same rows, which flatters them. Score test for a final figure."
            )
        if self.trend is not None:
            lines.append(f"Training reward moved by {self.trend:+.3f} from the first quarter of GRPO to the last.")
        lines += self.causes
        if gain.sign < 0 and not self.causes:
            lines.append(f"{after} lowered the score. Lower {after.lower()}.lr, or raise {after.lower()}.warmup_steps.")
        lines.append(f"Released: {NAMES[self.chosen]}, chosen on validation.")
        for name in self.baselines:
            lines.append(f"{NAMES[self.chosen]} against {NAMES[name]}: {gains[f'{self.chosen}-{name}']:+}.")
        return lines + ([f"Gate failed: {reason}." for reason in self.gate_failures] or ["Gate passed."])

    def figures(self) -> Row:
        """The few that belong in `dvc exp show`."""
        scores, gain = self.scores[self.split], self.gains[self.split][self.judged]
        numbers = {
            "released": scores[self.chosen].mean,
            "gain": gain.mean,
            "gain_low": gain.low,
            "gain_high": gain.high,
        }
        return {
            self.split: rounded(numbers | {name: scores[name].mean for name in self.baselines}),
            "verdict": self.verdict,
            "chosen": self.chosen,
            "gate": "failed" if self.gate_failures else "passed",
            "format": FORMAT,
        }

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


def weigh(task: Task, models: Mapping[str, Evaluations], prepared: Path, training: Row, gate: GateParams) -> Findings:
    """`training` is what GRPO noted about its own run."""
    on_validation = {name: splits["validation"].score for name, splits in models.items()}
    chosen = "grpo" if on_validation["grpo"] > on_validation["sft"] else "sft"
    rows = {split: {name: dict(models[name][split].scores) for name in models} for split in models["base"]}
    tuned = {row.id: row for found in models["sft"].values() for row in found.predictions}
    held_out = [(split, example) for split in rows for example in stream_split(prepared, split) if example.id in tuned]
    train = list(islice(stream_split(prepared, "train"), _BASELINE_ROWS))
    baselines = task.baselines(train, [replayed(example, tuned[example.id]) for _, example in held_out])
    for name, found in baselines.items():
        for (split, example), score in zip(held_out, found, strict=True):
            rows[split].setdefault(name, {})[example.id] = score
    pairs = [*_PAIRS, *((chosen, name) for name in baselines)]
    final: Split = "test" if "test" in rows else "validation"
    judged = ("grpo", "sft") if training["steps"] else ("sft", "base")
    after, before = ({row.id: row.reward for row in models[name][final].predictions} for name in judged)
    return Findings(
        score_name=task.score_name,
        chosen=chosen,
        split=final,
        judged="-".join(judged),
        scores={
            split: {name: mean_interval(graded(found)) for name, found in row.items()} for split, row in rows.items()
        },
        gains={split: {f"{a}-{b}": paired_interval(row[b], row[a]) for a, b in pairs} for split, row in rows.items()},
        gate_failures=_gate_failures(on_validation[chosen], on_validation["base"], gate),
        trend=training["trend"],
        causes=[*training["causes"], *_gaps(models[chosen])],
        reward_gain=None
        if (after, before) == tuple(rows[final][name] for name in judged)
        else paired_interval(before, after),
        baseline_metrics=task.baseline_metrics([example for split, example in held_out if split == final]),
    )


def _gaps(splits: Evaluations) -> list[str]:
    rows = [row for found in splits.values() for row in found.predictions]
    cut, ungraded = fmean(row.truncated for row in rows), sum(row.score is None for row in rows)
    limits = limits_of("evaluate", many_turns=rows[0].opening is not None)
    truncated = f"Truncated: {cut:.0%} of the released model's replies were cut short. Raise {limits}."
    unjudged = f"Ungraded: the reward gave no verdict on {ungraded} of the released model's replies. Scores omit them."
    return [truncated] * (cut > 0.05) + [unjudged] * (ungraded > 0)


def _gate_failures(score: float, base: float, gate: GateParams) -> list[str]:
    floors = {"gate.min_score": gate.min_score, "the base model's": base if gate.no_worse_than_base else None}
    return [
        f"the validation score, {score:.4g}, is below {name}, {floor:.4g}"
        for name, floor in floors.items()
        if floor is not None and score < floor
    ]


def breakdown(models: Mapping[str, Evaluations], findings: Findings) -> list[Row]:
    """The released model's figures by group, with the other models' scores beside them."""
    others = {name: {row["group"]: row["score"] for row in models[name][findings.split].breakdown} for name in models}
    rows = models[findings.chosen][findings.split].breakdown
    return [row | {name: scores.get(row["group"]) for name, scores in others.items()} for row in rows]
