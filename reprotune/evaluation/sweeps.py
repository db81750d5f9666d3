"""Rank many runs on the rows that they share. Runs that differ only in their seed count as one setting."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from reprotune.evaluation.comparison import on_shared_rows
from reprotune.evaluation.intervals import Interval, paired_interval
from reprotune.evaluation.revisions import Run
from reprotune.formats.predictions import graded_in_all
from reprotune.formats.storage import Row

_NO_EFFECT = ("seed", "evaluate.splits", "gate.", "release.")  # on a setting's expected score


@dataclass(frozen=True)
class Setting:
    """`params` are those in which the settings differ. `scores` has one for each seed. The best has no `gap`."""

    runs: list[str]
    params: dict[str, str]
    scores: list[float]
    gap: Interval | None

    @property
    def score(self) -> float:
        return fmean(self.scores)

    @property
    def spread(self) -> float | None:
        return stdev(self.scores) if len(self.scores) > 1 else None


@dataclass(frozen=True)
class Ranking:
    """The best setting comes first."""

    settings: list[Setting]
    rows: int
    left_out: int


def rank(runs: Sequence[Run]) -> Ranking:
    """A setting's score on a row is the mean over its seeds."""
    evaluations, left_out = on_shared_rows([run.evaluation for run in runs])
    table = graded_in_all(*(found.scores for found in evaluations))
    columns = [tuple(column) for column in zip(*table.values(), strict=True)]
    params = _differing([run.settings for run in runs])
    groups: list[list[int]] = []
    for at, run in enumerate(runs):
        seed = run.settings.get("seed")
        for group in groups:
            twins = [other for other in group if runs[other].settings.get("seed") == seed]
            # With the same seed and other scores, the runs differ in something that no param shows, such as code.
            if params[group[0]] == params[at] and all(columns[other] == columns[at] for other in twins):
                group.append(at)
                break
        else:
            groups.append([at])
    seeds = [list({runs[at].settings.get("seed"): columns[at] for at in group}.values()) for group in groups]
    means = [dict(zip(table, map(fmean, zip(*own, strict=True)), strict=True)) for own in seeds]
    best, *_ = order = sorted(range(len(groups)), key=lambda place: -fmean(means[place].values()))
    settings = [
        Setting(
            [runs[at].name for at in groups[place]],
            params[groups[place][0]],
            list(map(fmean, seeds[place])),
            None if place == best else paired_interval(means[best], means[place], evaluations[0].groups),
        )
        for place in order
    ]
    return Ranking(settings, len(table), left_out)


def _differing(settings: Sequence[Row]) -> list[dict[str, str]]:
    """A param that an older release of reprotune did not have is no difference."""
    names = dict.fromkeys(name for own in settings for name in own if not name.startswith(_NO_EFFECT))
    shown = [{name: _text(own[name]) for name in names if name in own} for own in settings]
    varied = [name for name in names if len({own[name] for own in shown if name in own}) > 1]
    return [{name: own.get(name, "?") for name in varied} for own in shown]


def _text(value: object) -> str:
    return value if isinstance(value, str) else f"{value:g}" if isinstance(value, float) else json.dumps(value)
