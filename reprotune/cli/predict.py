import json
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from reprotune import UserError
from reprotune.cli.options import Base, Release, TrustRemoteCode, open_release

if TYPE_CHECKING:
    from reprotune.release.predictor import Predictor, Result

_AT_ONCE = 256


def predict(
    text: Annotated[
        str | None, Argument(help="One input. Without it or --file, each line of standard input is one.")
    ] = None,
    file: Annotated[Path | None, Option(help="Records in a data file, or one text a line in a .txt file.")] = None,
    output: Annotated[Path | None, Option(help="A .csv, .parquet or .jsonl file for your columns and answers.")] = None,
    encoding: Annotated[str, Option(help="The encoding of a text with no byte order mark, such as cp1252.")] = "utf-8",
    release: Release = "models/release",
    base: Base = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Answer with a release, in a table or as one line of JSON for each input. The exit code is 1 if any fails."""
    from tqdm import tqdm

    from reprotune.data.reading import read_inputs
    from reprotune.projects.ignoring import ignore_file, ignore_input
    from reprotune.release.tables import require_writable, write_table

    if text is not None and file:
        raise UserError("Give a text or --file, not both.")
    ignore_input(file)
    if file:
        file.stat()  # a wrong name shows up before the model loads
    if output:
        require_writable(output, file)
        ignore_file(output)
    model = open_release(release, base, trust_remote_code)
    inputs = read_inputs(file, model.columns, encoding) if text is None else iter([("the text", text)])
    count, failed, first = 0, 0, ""

    def answers() -> Iterator[tuple[str, Any, "Result | UserError"]]:
        nonlocal count, failed, first
        for place, given, result in _answers(model, inputs, 1 if not file and sys.stdin.isatty() else _AT_ONCE):
            count += 1
            if isinstance(result, UserError):
                failed, first = failed + 1, first or f"{place}: {result}"
            yield place, given, result

    if output:
        write_table(
            output, (model.row(given, result) for _, given, result in tqdm(answers(), "Answered", unit=" rows"))
        )
        print(f"Wrote {count} rows to {output}.", file=sys.stderr)
    for line in () if output else answers():
        print(json.dumps(_line(*line), default=str), flush=True)
    if failed:
        raise UserError(f"{failed} of {count} inputs got no answer. The first is {first}" if count > 1 else first)


def _answers(
    model: "Predictor", inputs: Iterator[tuple[str, Any]], at_once: int
) -> Iterator[tuple[str, Any, "Result | UserError"]]:
    from reprotune.data.texts import Fault

    while batch := list(islice(inputs, at_once)):
        results = iter(model.predict_each([given for _, given in batch if not isinstance(given, Fault)]))
        for place, given in batch:
            yield (place, {}, UserError(given.cause)) if isinstance(given, Fault) else (place, given, next(results))


def _line(place: str, given: Any, result: "Result | UserError") -> dict[str, Any]:
    from reprotune.formats.records import column_key
    from reprotune.release.predictor import Result

    own = {} if isinstance(given, str) else {name: given[name] for name in given if column_key(name) == "id"}
    if isinstance(result, UserError):
        return {"input": place, **own, **vars(Result(None, "", False)), "reply": None, "error": str(result)}
    return {"input": place, **own, **vars(result), "error": None}
