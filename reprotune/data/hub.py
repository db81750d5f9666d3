"""Save a Hub data set as files, since DVC can watch files and cannot watch a Hub id."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import datasets

from reprotune import UserError
from reprotune.data.reading import SPLIT_NAMES
from reprotune.exits import without_secrets
from reprotune.formats.examples import Split


def fetch(name: str, folder: Path, config: str | None, revision: str | None, splits: dict[Split, str]) -> Iterator[str]:
    """Write a Parquet file for each split, and say what was written. `splits` maps our names to the data set's."""
    if folder.exists():
        raise UserError(f"{folder} exists. Name a new folder, or remove that one.")
    try:
        loaded = datasets.load_dataset(name, config, revision=revision)
    except Exception as error:  # of HTTP, of the Hub client, of Arrow and of `datasets` itself
        raise UserError(
            f"Cannot load the data set {name}: {without_secrets(' '.join(str(error).split()))[:400]}\n"
            "Check the name, --config, the connection and, for a private or gated one, HF_TOKEN."
        ) from None
    chosen = {SPLIT_NAMES[theirs]: theirs for theirs in loaded if theirs in SPLIT_NAMES} | splits
    chosen = {ours: theirs for ours, theirs in chosen.items() if ours in splits or theirs not in splits.values()}
    if "train" not in chosen or set(chosen.values()) - set(loaded):
        raise UserError(f"{name} has the splits {', '.join(loaded)}. Name them with --train, --validation and --test.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (draft := Path(scratch, "draft")).mkdir()
        for ours, theirs in chosen.items():
            _with_label_names(loaded[theirs]).to_parquet(draft / f"{ours}.parquet")
        draft.rename(folder)
    for theirs, rows in loaded.items():
        places = [f"saved as {folder / ours}.parquet" for ours in chosen if chosen[ours] == theirs]
        yield f"{theirs}: {len(rows)} rows, {' and '.join(places) or 'not saved'}."


def _with_label_names(rows: Any) -> Any:
    """Class labels are stored as numbers, and a model learns their names more easily. -1 hides a label."""
    for column, feature in rows.features.items():
        if isinstance(labels := getattr(feature, "feature", feature), datasets.ClassLabel):
            names = dict(enumerate(labels.names))
            named = [list(map(names.get, cell)) if isinstance(cell, list) else names.get(cell) for cell in rows[column]]
            rows = rows.remove_columns(column).add_column(column, named)
    return rows
