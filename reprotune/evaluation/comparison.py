"""Compare the predictions of two models, row by row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from reprotune import UserError
from reprotune.evaluation.intervals import Interval, change, paired_interval
from reprotune.formats.predictions import Evaluation, paired_means
from reprotune.formats.storage import Row


@dataclass(frozen=True)
class Comparison:
    """`means` are the scores before and after on the compared rows. `left_out` counts the rows of one side alone.

    `changed` holds the rows whose reply or score differs, the largest loss first.
    """

    means: list[float]
    gain: Interval
    changed: list[Row]
    left_out: int

    @property
    def conclusion(self) -> str:
        return conclusion(self.gain)


def conclusion(gain: Interval) -> str:
    return {1: "better", -1: "worse", 0: "no clear difference"}[gain.sign]


def on_shared_rows(sides: Sequence[Evaluation]) -> tuple[list[Evaluation], int]:
    """Each side with only the rows that all have, with the same expected answer, and the number of other rows."""
    shared = set.intersection(*({(row.id, row.expected) for row in side.predictions} for side in sides))
    if not shared:
        raise UserError(
            "The runs have no held-out row with the same prompt and answer in common, so they cannot be compared. "
            "Score their releases on one file with `reprotune evaluate FILE --release A --against B`."
        )
    kept = [[row for row in side.predictions if (row.id, row.expected) in shared] for side in sides]
    every = {row.id for side in sides for row in side.predictions}
    return [replace(side, predictions=rows) for side, rows in zip(sides, kept, strict=True)], len(every) - len(shared)


def compare(before: Evaluation, after: Evaluation) -> Comparison:
    (before, after), left_out = on_shared_rows([before, after])
    earlier = {row.id: row for row in before.predictions}
    pairs = [(earlier[row.id], row) for row in after.predictions]
    changed = [
        {"id": new.id, "change": change(old.score, new.score) or 0.0, "prompt": new.asked, "expected": new.expected}
        | {"before": old.reply, "after": new.reply}
        for old, new in sorted(pairs, key=lambda pair: change(pair[0].score, pair[1].score) or 0.0)
        if (old.reply, old.score) != (new.reply, new.score)
    ]
    gain = paired_interval(before.scores, after.scores, after.groups)
    return Comparison(paired_means(before.scores, after.scores), gain, changed, left_out)
