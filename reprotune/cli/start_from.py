from typing import Annotated

from typer import Argument


def start_from(
    revision: Annotated[str, Argument(help="A commit, branch, tag or experiment, or `workspace`.")] = "workspace",
) -> None:
    """Make a release of this project the model that the next `dvc repro` trains on from."""
    from reprotune.projects import continuing

    print(continuing.start_from(revision))
