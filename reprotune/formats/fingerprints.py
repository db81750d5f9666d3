"""In a project made by `reprotune init`, a stage depends on a committed fingerprint of its library code."""

from collections.abc import Iterable
from pathlib import Path

from reprotune import UserError
from reprotune.formats.storage import Row, digest_files, read_versioned

FOLDER = Path("fingerprints")
INSTALLED = Path(__file__).parents[2]  # the folder that holds the package


def fingerprint(parts: Iterable[str]) -> Row:
    """A hash of each installed file or folder, such as `reprotune/tasks`."""
    return {part: digest_files([INSTALLED / part]) if (INSTALLED / part).exists() else None for part in parts}


def require_accepted(stage: str) -> None:
    """Otherwise DVC would record the results of new code as those of the old."""
    if not (path := FOLDER / f"{stage}.json").exists():
        return
    accepted = read_versioned(path)["code"]
    if changed := [part for part, found in fingerprint(accepted).items() if found != accepted[part]]:
        raise UserError(
            f"The installed reprotune differs from the one that this project has accepted, in {', '.join(changed)}. "
            "Run `reprotune upgrade` to accept it, or install the version in fingerprints/project.json."
        )
