"""The pins and the workflow that a project gets."""

import json
import shutil
import subprocess
from importlib.metadata import version
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement

from reprotune.formats.params import read_yaml
from reprotune.projects import requirements
from reprotune.projects.creation import create


def pins(folder):
    return [line for line in (folder / requirements.NAME).read_text().splitlines() if not line.startswith("#")]


def test_a_project_pins_what_is_installed_and_names_no_path(tmp_path):
    create(tmp_path / "project", "classify", None, None, [], workflow=True)
    found = {need.name: need for need in map(Requirement, pins(tmp_path / "project"))}
    assert all(found[name].specifier.contains(version(name)) for name in ("torch", "peft", "dvc", "dvc-data"))
    assert not [name for name in found if name.startswith(("nvidia", "mypy", "reprotune"))]
    tracked = subprocess.check_output(["git", "ls-files"], cwd=tmp_path / "project", text=True).split()
    workflow = ".github/workflows/reprotune.yml"
    assert {requirements.NAME, workflow} <= set(tracked)
    steps = read_yaml(tmp_path / "project" / workflow)["jobs"]["train"]["steps"]
    assert not [step for step in steps if "${{" in step.get("run", "")]  # text from a pull request stays text
    if shutil.which("actionlint"):
        subprocess.run(["actionlint"], cwd=tmp_path / "project", check=True)


def test_pinning_again_keeps_the_users_lines(tmp_path):
    own = ["reprotune @ git+https://example.invalid/r@1", "my-reward-library>=2"]
    (tmp_path / requirements.NAME).write_text("\n".join(["Torch==0.1", *own]))
    assert requirements.pin(tmp_path) and not requirements.pin(tmp_path)
    assert pins(tmp_path)[-2:] == own and "Torch==0.1" not in pins(tmp_path)


@pytest.mark.parametrize(
    ("url", "kept"),
    [
        ("https://me:secret@example.invalid/r.git?token=secret", "https://example.invalid/r.git"),
        ("ssh://git@example.invalid/r.git", "ssh://git@example.invalid/r.git"),
    ],
)
def test_reprotune_is_pinned_to_its_commit_without_a_password(monkeypatch, url, kept):
    origin = json.dumps({"url": url, "vcs_info": {"vcs": "git", "commit_id": "abc"}})
    monkeypatch.setattr(requirements, "distribution", lambda _: SimpleNamespace(read_text=lambda _: origin))
    assert requirements._own_source() == f"reprotune @ git+{kept}@abc"
