"""95% intervals for a mean score, and for the difference between two models on the same rows.

They are Gaffke's bounds: a Bayesian bootstrap with one more row, which has the worst value for the lower end and the
best for the upper. That row stands for what a small sample may have missed. On 0/1 scores this is the Clopper-Pearson
interval, and a difference leaves out zero where the exact sign test says so.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from reprotune.formats.predictions import Evaluation, Scores, graded_in_all

Groups = Mapping[str, str]  # by example id; a row that it leaves out stands alone
_RESAMPLES, _AT_ONCE = 10_000, 250
_REACH = 10  # an unseen row may change by this many times the largest change seen, within the range of the scores


@dataclass(frozen=True)
class Interval:
    """A mean over `rows` rows, with its 95% interval."""

    mean: float
    low: float
    high: float
    rows: int

    @property
    def sign(self) -> int:
        """1 or -1 where the interval leaves out zero, otherwise 0."""
        return (self.low > 0) - (self.high < 0)

    def __format__(self, sign: str) -> str:
        """An end close to zero keeps a digit, so that readers see which side it is on."""
        low, high = (f"{end:{sign}{'.1g' if 0 < abs(end) < 0.0005 else '.3f'}}" for end in (self.low, self.high))
        return f"{self.mean:{sign}.3f} [{low}, {high}]"


def mean_interval(values: Sequence[float], groups: Sequence[Hashable] | None = None) -> Interval:
    """Values with the same entry in `groups` count as one draw."""
    return _interval(values, groups, *_range_of(values))


def score_interval(found: Evaluation) -> Interval:
    """On the rows that are graded."""
    rows = graded_in_all(found.scores)
    return mean_interval([score for [score] in rows.values()], units([*rows], found.groups))


def paired_interval(before: Scores, after: Scores, groups: Groups | None = None) -> Interval:
    """The mean change on the rows that are graded on both sides."""
    rows = graded_in_all(before, after)
    changes = [after_row - before_row for before_row, after_row in rows.values()]
    worst, best = _range_of([score for pair in rows.values() for score in pair])
    reach = min(best - worst, _REACH * max(map(abs, changes)) or np.inf)
    return _interval(changes, units(list(rows), groups or {}), -reach, reach)


def units(rows: Sequence[str], groups: Groups) -> list[Hashable]:
    """The independent draw that each row belongs to."""
    return [(row in groups, groups.get(row, row)) for row in rows]


def _range_of(scores: Sequence[float]) -> tuple[float, float]:
    return min(0.0, *scores), max(1.0, *scores)


def _interval(values: Sequence[float], groups: Sequence[Hashable] | None, worst: float, best: float) -> Interval:
    numbers: dict[Hashable, int] = {}
    unit = [numbers.setdefault(group, len(numbers)) for group in groups or range(len(values))]
    sizes = np.bincount(unit)
    # Equal units share one gamma weight, so that 0/1 scores cost the same at any number of rows.
    distinct, counts = np.unique(np.column_stack([np.bincount(unit, values), sizes]), axis=0, return_counts=True)
    random = np.random.default_rng(0)
    batches = [random.standard_gamma(counts, (_AT_ONCE, len(counts))) @ distinct for _ in range(_RESAMPLES // _AT_ONCE)]
    totals, rows = np.concatenate(batches).T
    unseen = random.standard_exponential(_RESAMPLES) * (sizes @ sizes) / len(values)  # as large as a row's group
    low, high = (
        np.quantile((totals + unseen * end) / (rows + unseen), q) for end, q in ((worst, 0.025), (best, 0.975))
    )
    return Interval(float(np.mean(values)), max(worst, float(low)), min(best, float(high)), len(values))


def change(before: float | None, after: float | None) -> float | None:
    return None if before is None or after is None else after - before


def verdict(gain: Interval) -> str:
    """`not learning` needs evidence too: the interval rules out any gain."""
    return "learning" if gain.low > 0 else "not learning" if gain.high <= 0 else "inconclusive"
