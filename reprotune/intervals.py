"""Bootstrap intervals for a mean score, and for the difference between two models on the same rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reprotune import UserError
from reprotune.formats.predictions import Scores, graded

MIN_ROWS = 10  # with fewer, a bootstrap interval is too narrow to support a verdict
_RESAMPLES = 10_000


@dataclass(frozen=True)
class Interval:
    """A mean over `rows` rows, with its 95% percentile interval."""

    mean: float
    low: float
    high: float
    rows: int

    @property
    def sign(self) -> int:
        """1 or -1 where the interval leaves out zero, otherwise 0."""
        return 0 if self.rows < MIN_ROWS else (self.low > 0) - (self.high < 0)

    def __format__(self, sign: str) -> str:
        return f"{self.mean:{sign}.3f} [{self.low:{sign}.3f}, {self.high:{sign}.3f}]"


def mean_interval(values: Sequence[float]) -> Interval:
    # Resampling the distinct values by their counts is the same bootstrap, at a cost that does not grow with the rows.
    distinct, counts = np.unique(values, return_counts=True)
    random, rows = np.random.default_rng(0), len(values)
    means = [random.multinomial(rows, counts / rows, 100) @ distinct / rows for _ in range(_RESAMPLES // 100)]
    low, high = np.quantile(means, [0.025, 0.975])
    return Interval(float(np.mean(values)), float(low), float(high), rows)


def paired_interval(before: Scores, after: Scores) -> Interval:
    if before.keys() != after.keys():
        raise UserError(
            f"The two evaluations cover different rows ({len(before)} and {len(after)}, of which "
            f"{len(before.keys() & after.keys())} are in both), so their scores cannot be compared. "
            "Evaluate both with the same data.*, model.max_tokens and evaluate.max_rows."
        )
    return mean_interval(graded({row: change(before[row], after[row]) for row in sorted(before)}))


def change(before: float | None, after: float | None) -> float | None:
    return None if before is None or after is None else after - before


def verdict(gain: Interval) -> str:
    """`not learning` needs evidence too: the interval rules out any gain."""
    if gain.sign > 0:
        return "learning"
    return "not learning" if gain.rows >= MIN_ROWS and gain.high <= 0 else "inconclusive"
