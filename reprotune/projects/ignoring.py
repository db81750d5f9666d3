"""Keep files that hold rows out of git, also in a project whose `.gitignore` is older or has been edited.

Patterns for files go into the repository's `info/exclude`, so no tracked file changes.
"""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from reprotune.projects import template

_HEADING = "# Inputs and outputs of `reprotune predict` and `reprotune compare` hold rows too.\n"


def ignore_loose_rows(project: Path) -> None:
    """Ignore data files at the top of a project, since a shell redirection can create them unseen by reprotune."""
    if (project / "dvc.yaml").is_file() and (project / "stages/preprocess.py").is_file():
        ours = (template.ROOT / ".gitignore").read_text("utf-8").partition(_HEADING)[2]
        own = project / ".gitignore"
        if not own.is_file() or _HEADING.encode() not in own.read_bytes():
            _exclude(project, ours.splitlines())


def ignore_input(file: Path | None) -> None:
    """For a command that reads rows, in the current folder."""
    ignore_loose_rows(Path())
    if file and file.is_file() and file.resolve().is_relative_to(Path.cwd()):
        ignore_file(file)


def ignore_file(path: Path) -> None:
    """A file that git already tracks stays tracked."""
    path = path.resolve()
    if _git(path.parent, "check-ignore", "--", f"./{path.name}") is None:
        _exclude(path.parent, [f"/{_escaped(path.name)}"])


def untrack_file(path: Path) -> None:
    """Take a file out of git before rows are written to it."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    if _git(path.parent, "rm", "--cached", "--force", "--ignore-unmatch", "--", f":(literal){path.name}"):
        print(f"git no longer tracks {path.name}, since it holds rows. Earlier commits keep it.", file=sys.stderr)
    ignore_file(path)


def ignore_folder(folder: Path) -> None:
    """Write a `.gitignore` inside the folder, which `dvc add` carries along to every clone."""
    if _git(folder.parent, "check-ignore", "--", f"./{folder.name}") is None:
        template.write_text(folder / ".gitignore", "*\n")


def _exclude(folder: Path, patterns: list[str]) -> None:
    """`patterns` start with `/` or `!/`, which stands for `folder`."""
    if found := _git(folder, "rev-parse", "--git-path", "info/exclude", "--show-prefix"):
        name, prefix = found.split("\n")[:2]
        file, lines = folder / name, [pattern.replace("/", f"/{_escaped(prefix)}", 1) for pattern in patterns]
        with suppress(OSError):  # nothing can be committed to a read-only repository
            file.parent.mkdir(exist_ok=True)
            known = file.read_text("utf-8", "replace").splitlines() if file.exists() else []
            if new := [line for line in lines if line not in known]:
                with file.open("a", encoding="utf-8", errors="surrogateescape", newline="\n") as stream:
                    print("", *new, sep="\n", file=stream)


def _escaped(name: str) -> str:
    return re.sub(r"([\\*?\[ ])", r"\\\1", name)


def _git(folder: Path, *arguments: str) -> str | None:
    """The output, or None where the command fails, as it does outside a repository."""
    if not shutil.which("git"):
        return None
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    return None if done.returncode else os.fsdecode(done.stdout)
