"""A copy of this repository's pipeline around a tiny model, driven through real git and DVC."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from ruamel.yaml import YAML

from tests import tiny
from tests.runs import SMALL, merged
from tests.warm import COMMAND, folder_with_python

_COPIED = [
    "reprotune",
    "stages",
    "task",
    "models/start",
    "dvc.yaml",
    "params.yaml",
    ".gitignore",
    ".dvcignore",
    ".dvc/config",
    ".dvc/.gitignore",
]
_GIT = {
    f"GIT_{who}_{what}": value
    for who in ("AUTHOR", "COMMITTER")
    for what, value in (("NAME", "tests"), ("EMAIL", "tests@example.invalid"))
}
PROGRAMS = {"dvc": ["-m", "dvc"], "reprotune": COMMAND}
LEARNS = {
    "sft": {"steps": 40, "batch_size": 8, "validate_every": 20},
    "data": {"path": "data/rows.jsonl"},
    "model": {"path": "models/tiny"},
    "gate": {"strict": False, "no_worse_than_constant": False},  # the tiny model learns only the format
}


class Project:
    """With the name of a `warm` server, stages are forked from it."""

    def __init__(self, folder, python=sys.executable, warm=None):
        self.folder, self.python, self.warm = folder, python, warm

    @classmethod
    def create(cls, folder, **changes):
        """Data and model are added as the README says."""
        project = cls(folder)
        for name in _COPIED:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if (tiny.ROOT / name).is_dir() else shutil.copy)(tiny.ROOT / name, folder / name)
        tiny.write_jsonl(folder / "data/rows.jsonl", tiny.records(160))
        tiny.save_model(folder / "models/tiny")
        project.set(**merged(merged(SMALL, LEARNS), changes))
        project.run("git init -q -b main")
        project.run("dvc add -q data/rows.jsonl models/tiny")
        project.commit()
        return project

    def copy(self, folder, warm="shared"):
        return Project(shutil.copytree(self.folder, folder), warm=warm)

    def set(self, **changes):
        path, yaml = self.folder / "params.yaml", YAML(typ="safe")
        yaml.dump(merged(yaml.load(path), changes), path)

    def commit(self):
        self.run("git add -A")
        self.run("git commit -q --allow-empty -m Run")

    def start(self, command, **options):
        program, *arguments = command.split() if isinstance(command, str) else command
        pythons = [folder_with_python(self.warm)] if self.warm else []
        path = os.pathsep.join(map(str, [*pythons, Path(self.python).parent, os.environ["PATH"]]))
        environment = os.environ | _GIT | {"PATH": path, "DVC_SITE_CACHE_DIR": str(self.folder.parent / "dvc-site")}
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
        python = pythons[0] / "python" if pythons and program == "reprotune" else self.python
        line = [python, *PROGRAMS[program], *arguments] if program in PROGRAMS else [program, *arguments]
        return subprocess.Popen(line, cwd=self.folder, env=environment, text=True, process_group=0, **streams)

    def run(self, command, fails=False, typed="", **options):
        process = self.start(command, **options)
        output = process.communicate(typed, timeout=600)[0]
        assert bool(process.returncode) == fails, output
        assert "Traceback" not in output, output
        return output

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def stale(self):
        return set(json.loads(self.run("dvc status --json")))

    def results(self):
        paths = [
            path for name in ("models", "metrics", "data") for path in (self.folder / name).rglob("*") if path.is_file()
        ]
        return {
            path.relative_to(self.folder).as_posix(): path.read_bytes()
            for path in paths
            if not path.name.startswith(".")
        }


def stages_run(output):
    """Without `fingerprint`, which only a checkout has."""
    return re.findall(r"^Running stage '(?!fingerprint')(.+)':", output, re.MULTILINE)
