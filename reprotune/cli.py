"""The `reprotune` command. Each subcommand imports what it needs, so that `--help` starts at once."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

import reprotune
from reprotune import UserError
from reprotune.exits import plain_errors

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
ParamsFile = Annotated[Path, Option("--params", help="The params file.")]
_PREDICT_AT_ONCE = 256


@app.callback()
def _describe() -> None:
    """Inspect and use a reprotune project. To train, run `dvc repro`."""


@app.command()
def check(params: ParamsFile = Path("params.yaml")) -> None:
    """Validate params, data, rewards and credentials, and count the run's tokens."""
    from reprotune import checking
    from reprotune.formats.params import load_params

    for finding in checking.check(load_params(params)):
        print(finding, flush=True)


@app.command()
def predict(
    text: Annotated[
        str | None, Argument(help="One input. Without it or --file, each line of standard input is one.")
    ] = None,
    file: Annotated[Path | None, Option(help="Records in a .jsonl or .json file, or else one text a line.")] = None,
    release: Annotated[str, Option(help="A release's folder, or its Hub id.")] = "models/release",
    base: Annotated[str | None, Option(help="The folder of a local base model that has moved.")] = None,
    trust_remote_code: Annotated[bool, Option("--trust-remote-code", help="Run the base model's own code.")] = False,
) -> None:
    """Answer with a release, as one line of JSON for each input."""
    from reprotune.data.reading import read_inputs

    if text is not None and file:
        raise UserError("Give a text or --file, not both.")
    if file:
        sum(1 for _ in read_inputs(file))  # a broken line shows up before the work does
    inputs: Iterator[tuple[str, Any]] = read_inputs(file) if text is None else iter([("the text", text)])
    with redirect_stdout(sys.stderr):
        model = reprotune.load(release, base=base, trust_remote_code=trust_remote_code)
    at_once = 1 if not file and sys.stdin.isatty() else _PREDICT_AT_ONCE
    while batch := list(islice(inputs, at_once)):
        places, given = zip(*batch, strict=True)
        for place, result in zip(places, model.predict_many(given, places), strict=True):
            print(json.dumps({"input": place, **vars(result)}), flush=True)


@app.command()
def compare(
    before: Annotated[str, Argument(help="A commit, branch, tag or experiment name, or `workspace`.")],
    after: Annotated[str, Argument(help="The same, for the run to judge.")] = "workspace",
    split: Annotated[Literal["validation", "test"], Option(help="Keep test for the final figure.")] = "validation",
    model: Annotated[Literal["released", "base", "sft", "grpo"], Option(help="Which model of each run.")] = "released",
    show: Annotated[int, Option(min=0, help="How many changed examples to print.")] = 10,
    csv: Annotated[Path | None, Option(help="Write every changed example to this file.")] = None,
) -> None:
    """Give the paired 95% interval between two runs, and list the examples that changed."""
    from reprotune.formats.storage import write_csv
    from reprotune.report import comparison
    from reprotune.revisions import evaluation_at

    sides = [evaluation_at(revision, model, split) for revision in (before, after)]
    found = comparison.compare(*sides)
    print(f"{before}: {sides[0].score:.3f}\n{after}: {sides[1].score:.3f}")
    print(f"Difference on {found.gain.rows} {split} rows: {found.gain:+}, {found.conclusion}.")
    gained, lost = (sum(sign * row["change"] > 0 for row in found.changed) for sign in (1, -1))
    print(f"{len(found.changed)} examples changed: {gained} for the better and {lost} for the worse.")
    for row in sorted(found.changed, key=lambda row: -abs(row["change"]))[:show]:
        print(f"\n{row['change']:+.2f} {row['id']}")
        for name in ("prompt", "expected", "before", "after"):
            print(f"  {name:9}{row[name][:200]!r}")
    if csv:
        write_csv(csv, found.changed, ["id", "change", "prompt", "expected", "before", "after"])


@app.command()
def export(
    adapter: Annotated[Path, Argument(help="The folder that a stopped run named, or models/state or models/grpo.")],
    folder: Annotated[Path, Argument(help="A new folder.")],
    params: ParamsFile = Path("params.yaml"),
) -> None:
    """Turn a run's weights into a release that `predict` and stock PEFT can load."""
    from reprotune.formats.params import load_params
    from reprotune.model.setup import Setup
    from reprotune.shipping.release import assemble

    assemble(Setup.open(load_params(params)), adapter, folder, evidence=None)
    print(f"Exported to {folder}.")


def main() -> None:
    from dotenv import load_dotenv

    load_dotenv(".env")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    with plain_errors():
        app()
