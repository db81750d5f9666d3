"""`predict` on inputs that fail, the gate's warning, and what the commands leave for `git add -A`."""

import json
import shutil
import subprocess
import sys
import warnings
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

import reprotune
from reprotune import UserError, cli
from reprotune.projects.creation import create
from reprotune.release.assembly import assemble
from reprotune.release.manifest import NAME
from tests.projects import Project
from tests.runs import Run


@pytest.fixture(scope="module")
def exported(tmp_path_factory, llama):
    run = Run(tmp_path_factory.mktemp("exported"), llama)
    run.sft(sft={"steps": 1})
    run.save_state()
    assemble(run.setup(), run.state, run.folder / "export", run.prepared, findings=None)
    return run.folder / "export"


@pytest.fixture
def old_project(tmp_path, monkeypatch):
    """With the `.gitignore` of an earlier release."""
    create(tmp_path / "project", "classify", None, None, [])
    monkeypatch.chdir(tmp_path / "project")
    (tmp_path / "project/.gitignore").write_text("/data/?*\n!/data/*.dvc\n/models/?*\n")
    git("commit", "-am", "Older")
    return tmp_path / "project"


def git(*arguments):
    return subprocess.check_output(["git", *arguments], text=True)


def command(*arguments):
    cli.app(list(map(str, arguments)), standalone_mode=False)


def added():
    git("add", "-A")
    return git("status", "--porcelain").splitlines()


@pytest.mark.parametrize("piped", [False, True])
def test_every_input_gets_a_line_and_a_failure_fails_the_command(exported, tmp_path, capsys, monkeypatch, piped):
    texts = ["Café", "", "long " * 3000, "\ud83d", "Bye"]
    lines = [json.dumps({"conversation": text}).replace("\\u00e9", "é") for text in texts]
    (path := tmp_path / "in.jsonl").write_text("\n".join(["{broken", *lines]), "cp1252")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cli.predict, "_AT_ONCE", 2)
    with path.open() as file, pytest.raises(UserError, match=r"4 of 6 inputs got no answer.*line 1: not valid JSON"):
        monkeypatch.setattr(sys, "stdin", file)
        command("predict", "--release", exported, "--encoding", "cp1252", *([] if piped else ["--file", path]))
    out, err = capsys.readouterr()
    answers = list(map(json.loads, out.splitlines()))
    assert [answer["input"][-6:] for answer in answers] == [f"line {number}" for number in range(1, 7)]
    assert [answer["error"] is None for answer in answers] == [False, True, False, False, False, True]
    assert [answer["reply"] is None for answer in answers] == [True, False, True, True, True, False]
    assert "has not passed its gate: it was exported without an evaluation." in err


def test_load_warns_only_about_a_release_that_failed_its_gate(exported, tmp_path):
    with pytest.warns(reprotune.GateWarning, match="exported without an evaluation"):
        reprotune.load(exported)
    passed = shutil.copytree(exported, tmp_path / "passed")
    (passed / NAME).write_text(json.dumps(json.loads((passed / NAME).read_text()) | {"gate_failures": []}))
    with warnings.catch_warnings(record=True) as caught:
        reprotune.load(passed)
    assert reprotune.GateWarning not in [warning.category for warning in caught]


def test_the_inputs_and_outputs_of_predict_stay_out_of_git(old_project, exported):
    for name in ("task/my [1].json", "texts.txt", "answers.jsonl", "requirements.txt"):
        (old_project / name).write_text('{"conversation": "Private"}')
    command("predict", "--release", exported, "--file", "task/my [1].json")
    assert added() == ["M  requirements.txt"]


def test_changed_examples_stay_out_of_git_also_where_they_were_committed(old_project, monkeypatch):
    row = dict.fromkeys(("id", "prompt", "expected", "before", "after"), "Private") | {"change": 1.0}
    found = SimpleNamespace(
        gain=MagicMock(__format__=lambda *_: ""), conclusion="", changed=[row], means=[0, 1], left_out=0
    )
    run = SimpleNamespace(name="HEAD", evaluation=None, versions={})
    monkeypatch.setattr("reprotune.evaluation.revisions.Revision.run", lambda *_: run)
    monkeypatch.setattr("reprotune.evaluation.comparison.compare", lambda *_: found)
    (old_project / "changed.csv").write_text("Earlier")
    git("add", "changed.csv")
    git("commit", "-m", "Earlier")
    for name in ("changed.csv", "new/changed.csv"):
        command("compare", "HEAD", "--csv", name)
        assert "Private" in (old_project / name).read_text()
    assert added() == ["D  changed.csv"]


def test_a_fetched_folder_stays_out_of_git_and_dvc_can_track_it(old_project, monkeypatch):
    def fetch(name, folder, *_):
        folder.mkdir()
        (folder / "train.parquet").write_text("Private")
        return []

    monkeypatch.setattr("reprotune.data.hub.fetch", fetch)
    for folder in ("rows", "data/rows"):
        command("fetch", "team/rows", folder)
    assert added() == []
    Project(old_project).run("dvc add rows data/rows")
    assert {"A  data/rows.dvc", "A  rows.dvc"} <= set(added())
    assert "parquet" not in git("ls-files")
