"""The `reprotune` command. A subcommand imports the library only when it runs, so that `--help` starts at once."""

import os

import typer

from reprotune.cli import check, compare, evaluate, export, fetch, gate, init, predict, serve, start_from, upgrade
from reprotune.exits import plain_errors

app = typer.Typer(
    help="Make, inspect and use a reprotune project. To train, run `dvc repro`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (init, upgrade, fetch, check, predict, serve, evaluate, gate, compare, start_from, export):
    app.command()(getattr(module, module.__name__.rpartition(".")[2]))


def main() -> None:
    from dotenv import load_dotenv

    load_dotenv(".env")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    with plain_errors():
        app()
