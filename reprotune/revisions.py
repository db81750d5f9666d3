"""Read the predictions of any commit or experiment of the project in the current folder."""

from dvc.api import DVCFileSystem
from dvc.exceptions import DvcException

from reprotune import UserError
from reprotune.formats.examples import Split
from reprotune.formats.predictions import Evaluation, evaluations_of
from reprotune.formats.storage import Row, parse_versioned


def evaluation_at(revision: str, model: str, split: Split) -> Evaluation:
    """`model` may be `released`, for the one that the revision's report chose."""
    try:
        files = DVCFileSystem(rev=None if revision == "workspace" else revision)
        _ = files.repo  # it opens on first use
    except DvcException as error:
        raise UserError(f"Cannot open {revision}: {error}. `dvc exp list -A` and `git log` list revisions.") from None

    def read(path: str) -> Row:
        try:
            return parse_versioned(files.read_text(path, encoding="utf-8"), f"{path} of {revision}")
        except (OSError, DvcException):
            raise UserError(
                f"{revision} has no {path} here. Run that revision, or fetch it with `dvc fetch -A`."
            ) from None

    name = read("metrics/report.json")["chosen"] if model == "released" else model
    splits = evaluations_of(read(f"data/predictions/{name}.json"))
    if split not in splits:
        raise UserError(f"{revision} was not scored on {split}. Add it to evaluate.splits there.")
    return splits[split]
