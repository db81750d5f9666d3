import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from reprotune.cli.options import Base, TrustRemoteCode
from reprotune.cli.printing import print_row, print_table

if TYPE_CHECKING:
    from reprotune.evaluation.comparison import Comparison
    from reprotune.evaluation.intervals import Interval
    from reprotune.release.scoring import Scored

_GROUPS = 15


def evaluate(
    file: Annotated[Path, Argument(help="Rows with answers, in any format that training takes.")],
    release: Annotated[str, Option(help="A release's folder or Hub id, or a revision.")] = "models/release",
    against: Annotated[str | None, Option(help="Another of those to pair it with, or `base`.")] = None,
    chats: Annotated[
        bool, Option("--chats", help="Take the file as general chats, to measure forgetting against the base model.")
    ] = False,
    max_rows: Annotated[int | None, Option(min=1, help="Score a random sample of this many rows.")] = None,
    show: Annotated[int, Option(min=0, help="How many of the worst rows to print.")] = 10,
    as_json: Annotated[bool, Option("--json", help="Print the metrics as one JSON object.")] = False,
    encoding: Annotated[str | None, Option(help="The file's encoding, if it is not data.encoding.")] = None,
    base: Base = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Score a release on a file of new rows, with a 95% interval, groups and the worst rows."""
    from reprotune.projects.ignoring import ignore_input
    from reprotune.release import scoring

    ignore_input(file)
    request = scoring.FileRequest(file, release, against, chats, max_rows, encoding, base, trust_remote_code)
    with redirect_stdout(sys.stderr):
        sides = scoring.score_file(request)
    pair = scoring.paired(sides)
    if not as_json:
        return _print_report(sides, pair, show)
    found = _metrics(sides[0])
    if sides[1:]:
        found |= {"against": _metrics(sides[1]), "difference": pair and _numbers(pair.gain)}
    return print(json.dumps(found))


def _metrics(side: "Scored") -> dict[str, Any]:
    from reprotune.evaluation.intervals import score_interval

    found, unseen = side.evaluation, _unseen(side)
    return _numbers(score_interval(found)) | {
        "name": side.name,
        "metric": side.score_name,
        "metrics": found.metrics,
        "groups": found.breakdown,
        "dropped": side.dropped,
        "trained_rows": len(side.seen),
        "unseen": unseen and _numbers(unseen),
    }


def _numbers(interval: "Interval") -> dict[str, Any]:
    return {"rows": interval.rows, "score": interval.mean, "low": interval.low, "high": interval.high}


def _unseen(side: "Scored") -> "Interval | None":
    from reprotune.evaluation.intervals import score_interval
    from reprotune.release.scoring import without

    rest = without(side.evaluation, side.seen)
    return score_interval(rest) if any(row.score is not None for row in rest.predictions) else None


def _print_report(sides: list["Scored"], pair: "Comparison | None", show: int) -> None:
    from reprotune.evaluation.intervals import score_interval

    for side in sides:
        score = score_interval(side.evaluation)
        others = "".join(f", {name} {value:.3f}" for name, value in side.evaluation.metrics.items())
        print(f"{side.name}: {side.score_name} {score:} on {score.rows} rows{others}.")
        if side.seen:
            rest = f" On the other {unseen.rows}, it has {unseen:}." if (unseen := _unseen(side)) else ""
            print(f"It was trained on {len(side.seen)} of these rows, which flatters that score.{rest}")
    if pair:
        rows = f"{pair.gain.rows} rows" + " that neither was trained on" * any(side.seen for side in sides)
        print(f"Against {sides[1].name} on {rows}: {pair.gain:+}, {pair.conclusion}.")
    elif sides[1:]:
        print("The two are not compared, because every row is a training row of one of them.")
    for cause, count in sorted(sides[0].dropped.items()):
        print(f"Dropped {count}: {cause}.")
    _print_groups(sides)
    replies = {row.id: row.reply for side in sides[1:] for row in side.evaluation.predictions}
    graded = [row for row in sides[0].evaluation.predictions if row.score is not None and row.score != 1]
    for row in sorted(graded, key=lambda row: row.score or 0)[:show]:
        texts = {"prompt": row.asked, "expected": row.expected, "reply": row.reply}
        print_row(f"{row.score:.2f} {row.id}", texts | ({"against": replies[row.id]} if row.id in replies else {}))


def _print_groups(sides: list["Scored"]) -> None:
    groups = sorted((row for row in sides[0].evaluation.breakdown if row["rows"]), key=lambda row: row["score"])
    scores = [{row["group"]: f"{row['score']:.3f}" for row in side.evaluation.breakdown} for side in sides]
    rows = [[row["group"], str(row["rows"]), *(own.get(row["group"], "") for own in scores)] for row in groups]
    if rows:
        print()
        heading = "Group" if len(rows) <= _GROUPS else f"The worst {_GROUPS} of {len(rows)} groups"
        print_table([heading, "Rows", *["Score", "Against"][: len(sides)]], rows[:_GROUPS])
