"""The files that every project gets. They are this repository's own, which a wheel carries in `reprotune/template`."""

import re
from collections import defaultdict
from importlib.metadata import version
from pathlib import Path

from reprotune.formats import fingerprints
from reprotune.formats.storage import digest, write_versioned

_PACKED = fingerprints.INSTALLED / "reprotune" / "template"
ROOT = _PACKED if _PACKED.is_dir() else fingerprints.INSTALLED
RECORD = fingerprints.FOLDER / "project.json"
# Written once, and the user's from then on.
STARTERS = [
    ".gitignore",
    ".gitattributes",
    ".dvcignore",
    ".dvc/config",
    ".dvc/.gitignore",
    "models/start/README.md",
    "task/README.md",
]


def pipeline() -> tuple[dict[str, str], dict[str, list[str]]]:
    """The text of `dvc.yaml` and of each stage's file, and the library code behind each stage's fingerprint."""
    lines, code, stage = [], defaultdict[str, list[str]](list), ""
    for line in (ROOT / "dvc.yaml").read_text("utf-8").splitlines(keepends=True):
        stage = heading[1] if (heading := re.fullmatch(r"  (\w+):\n", line)) else stage
        if dep := re.fullmatch(r"( +- )(reprotune/\S+)\n", line):
            lines += [] if stage in code else [f"{dep[1]}{fingerprints.FOLDER}/{stage}.json\n"]
            code[stage].append(dep[2])
        else:
            lines.append(line)
    stages = {f"stages/{path.name}": path.read_text("utf-8") for path in sorted((ROOT / "stages").glob("*.py"))}
    return {"dvc.yaml": "".join(lines), **stages}, code


def accept_installed(project: Path) -> None:
    """Write the fingerprints, and record the pipeline's files as released, to tell a user's edits by."""
    files, code = pipeline()
    for stage, parts in code.items():
        write_versioned(project / fingerprints.FOLDER / f"{stage}.json", {"code": fingerprints.fingerprint(parts)})
    hashes = {name: digest(text) for name, text in files.items()}
    write_versioned(project / RECORD, {"reprotune": version("reprotune"), "files": hashes})


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8", newline="\n")
