"""`reprotune gate`: hold the workspace's release to its gate, and to the release of an earlier revision."""

from collections.abc import Iterator

from reprotune import UserError
from reprotune.evaluation.comparison import compare
from reprotune.evaluation.revisions import WORKSPACE, Revision
from reprotune.formats.storage import Row


def gate(against: str | None = None) -> Iterator[str]:
    """Yields what to print. Raises if the release failed its gate, or is clearly worse than the one at `against`."""
    report = (new := Revision(WORKSPACE)).report
    if report["gate"] != "passed":
        reasons = report.get("gate_failures", ["metrics/report.html says why"])
        raise UserError("\n".join(f"Gate failed: {reason}." for reason in reasons))
    yield "Gate passed."
    if against is not None:
        is_worse, evidence = _by_metrics((old := Revision(against)).report, report) or _by_predictions(old, new)
        if is_worse:
            raise UserError(f"The release is clearly worse than the one at {against}: {evidence}.")
        yield f"The release is not clearly worse than the one at {against}: {evidence}."


def _by_metrics(before: Row, after: Row) -> tuple[bool, str] | None:
    """What git's metrics settle by themselves: on the same rows, a score that is no lower, or intervals apart."""
    for old, new in zip(before.get("on_validation", ()), after.get("on_validation", ()), strict=False):
        is_worse = new["high"] < old["low"]
        if old["hash"] == new["hash"] and (is_worse or new["mean"] >= old["mean"]):
            return is_worse, f"{new['mean']:.3f} against {old['mean']:.3f} on the same {new['rows']} validation rows"
    return None


def _by_predictions(*sides: Revision) -> tuple[bool, str]:
    gain = compare(*(side.evaluation("released", "validation") for side in sides)).gain
    return gain.sign < 0, f"{gain:+} on {gain.rows} shared validation rows"
