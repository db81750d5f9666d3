"""The training rows that SFT found hardest. The list lies beside SFT's weights, and holds only ids."""

from collections.abc import Iterable
from pathlib import Path

from reprotune.formats.storage import read_versioned, write_versioned

_NAME = "hard_rows.json"


def write_hard_ids(weights: Path, ids: Iterable[str]) -> None:
    write_versioned(weights / _NAME, {"ids": sorted(ids)})


def read_hard_ids(weights: Path) -> set[str]:
    return set(read_versioned(weights / _NAME)["ids"]) if (weights / _NAME).is_file() else set()
