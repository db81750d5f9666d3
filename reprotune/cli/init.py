import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def init(
    folder: Annotated[Path, Argument(help="A new or empty folder.")],
    recipe: Annotated[
        str,
        Option(
            help="memory-routing, memory-routing-360m, memory-routing-8b, classify, extract, custom, chat, "
            "preferences, calibration, reasoning, sales, budget-router or environment."
        ),
    ] = "memory-routing",
    data: Annotated[Path | None, Option(help="Your file, or folder of splits, in place of the recipe's rows.")] = None,
    reward: Annotated[
        Path | None, Option(help="Your Python file of reward functions, or an OpenAI grader.json.")
    ] = None,
    environment: Annotated[str | None, Option(help="Your environment: a Python file, or a server's URL.")] = None,
    changes: Annotated[
        list[str] | None, Option("--set-param", "-S", metavar="NAME=VALUE", help="Change a param. May be repeated.")
    ] = None,
    github: Annotated[
        bool, Option("--github", help="Add a GitHub Actions workflow that trains, compares and applies the gate.")
    ] = False,
) -> None:
    """Make a project: a committed git and DVC repository in which `dvc repro` runs."""
    from reprotune.projects.creation import create

    create(folder, recipe, data, reward, changes or [], environment, github)
    print(f"Made the project. Next: cd {shlex.quote(str(folder))} && dvc repro")
