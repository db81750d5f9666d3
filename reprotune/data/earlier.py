"""The rows that an earlier release was trained on. A run that goes on from that release must not hold them out."""

from collections.abc import Iterable
from pathlib import Path

from reprotune.formats.storage import read_versioned, write_versioned

NAME = "trained.json"


def earlier_ids(start: Path) -> list[str]:
    """`start` is `model.path`. The list lies beside the weights, and there is none unless they are a release's."""
    found = next((file for file in (start / "adapter" / NAME, start / NAME) if file.is_file()), None)
    return list(read_versioned(found)["ids"]) if found else []


def write_earlier_ids(folder: Path, ids: Iterable[str]) -> None:
    write_versioned(folder / NAME, {"ids": sorted(ids)})
