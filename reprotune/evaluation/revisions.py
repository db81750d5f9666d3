"""Read the results of any commit or experiment of the project in the current folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from dvc.api import DVCFileSystem
from dvc.exceptions import DvcException
from ruamel.yaml import YAML

from reprotune import UserError
from reprotune.formats.examples import Split
from reprotune.formats.params import flattened
from reprotune.formats.predictions import Evaluation, evaluations_of
from reprotune.formats.storage import Row, parse_versioned
from reprotune.formats.versions import Versions

WORKSPACE = "workspace"


@dataclass(frozen=True)
class Run:
    """One model of a revision, on one split. `settings` are the params and inputs that it was made with."""

    name: str
    evaluation: Evaluation
    settings: Row
    versions: dict[str, Versions]


@dataclass(frozen=True)
class Revision:
    """`name` is a commit, branch, tag or experiment, or `workspace`."""

    name: str

    @property
    def exists(self) -> bool:
        with suppress(UserError):
            return self._files is not None
        return False

    @property
    def report(self) -> Row:
        return self.read("metrics/report.json")

    def evaluation(self, model: str, split: Split) -> Evaluation:
        return self._scored(model, split)[0]

    def run(self, model: str, split: Split) -> Run:
        evaluation, versions = self._scored(model, split)
        return Run(self.name, evaluation, self._settings(), versions)

    def training_ids(self) -> set[str]:
        with self._reading(path := "data/prepared/train.jsonl"), self._files.open(path) as lines:
            return {json.loads(line)["id"] for line in lines}

    def copy_files(self, path: str, folder: Path) -> None:
        """Without subfolders."""
        folder.mkdir(parents=True, exist_ok=True)
        with self._reading(path):
            for entry in self._files.ls(path, detail=True):
                if entry["type"] == "file":
                    self._files.get_file(entry["name"], str(folder / Path(entry["name"]).name))

    def read(self, path: str) -> Row:
        return parse_versioned(self.text(path), f"{path} of {self.name}")

    def text(self, path: str) -> str:
        with self._reading(path):
            return str(self._files.read_text(path, encoding="utf-8"))

    def experiments(self) -> list[str]:
        """The finished experiments that started from this commit."""
        found = self._files.repo.experiments.ls(rev=self.name)
        return sorted(name for listed in found.values() for name, _ in listed)

    def _scored(self, model: str, split: Split) -> tuple[Evaluation, dict[str, Versions]]:
        """`model` may be `released`, for the one that the report chose."""
        content = self.read(f"data/predictions/{self.report['chosen'] if model == 'released' else model}.json")
        if split not in (splits := evaluations_of(content)):
            raise UserError(f"{self.name} was not scored on {split}. Add it to evaluate.splits there.")
        return splits[split], content.get("versions", {})

    def _settings(self) -> Row:
        """From `dvc.lock`, because params.yaml may have been edited since the run."""
        stages = YAML(typ="safe").load(self.text("dvc.lock"))["stages"]
        values = flattened(stages["release"]["params"]["params.yaml"]) if "release" in stages else {}
        hashes = {dep["path"]: dep.get("md5", "")[:6] for stage in stages.values() for dep in stage.get("deps", ())}
        inputs = {"data": values.get("data.path"), "task/": "task", "start": values.get("model.path")}
        return values | {name: hashes.get(path) for name, path in inputs.items()}

    @cached_property
    def _files(self) -> Any:
        try:
            files = DVCFileSystem(rev=None if self.name == WORKSPACE else self.name)
            _ = files.repo  # it opens on first use
        except DvcException as error:
            listing = "`dvc exp list -A` and `git log` list revisions."
            raise UserError(f"Cannot open {self.name}: {error}. {listing}") from None
        return files

    @contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        try:
            yield
        except (OSError, DvcException):
            remedy = "Run that revision, or fetch it with `dvc fetch -A`."
            raise UserError(f"{self.name} has no {path} here. {remedy}") from None
