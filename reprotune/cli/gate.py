from typing import Annotated

from typer import Option


def gate(against: Annotated[str | None, Option(metavar="REV", help="A revision to compare with.")] = None) -> None:
    """Exit with 1 if the release failed the gate, or is clearly worse than the one at REV."""
    from reprotune.evaluation import regressions

    for line in regressions.gate(against):
        print(line)
