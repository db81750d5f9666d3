"""`reprotune init` and `upgrade`, also from a wheel that is installed outside the checkout."""

import json
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from reprotune import UserError
from reprotune.data.prepare import prepare
from reprotune.formats.params import flattened, load_params, read_yaml
from reprotune.formats.storage import digest
from reprotune.projects import template
from reprotune.projects.creation import create, recipes
from reprotune.projects.upgrading import upgrade_project
from reprotune.tasks import open_task, task_params
from reprotune.training.readiness import require_fit
from tests import tiny
from tests.kills import ORDER
from tests.projects import Project, stages_run
from tests.runs import SMALL, merged


@pytest.fixture
def made(tmp_path):
    create(tmp_path / "project", "custom", None, None, [])
    return tmp_path / "project"


@pytest.mark.parametrize("recipe", recipes())
def test_each_recipe_is_committed_whole_and_its_rows_fit_its_params(tmp_path, monkeypatch, recipe):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "none"))
    create(tmp_path / "project", recipe, None, None, [])
    monkeypatch.chdir(tmp_path / "project")
    assert subprocess.check_output(["git", "status", "--porcelain", "--ignored"]) == b""
    params = load_params(Path("params.yaml"))
    assert flattened(read_yaml(Path("params.yaml"))).keys() == flattened(params.model_dump()).keys()
    assert "clip_norm: 1.0 # of the gradient" in Path("params.yaml").read_text()
    prepared = prepare(open_task(params), params.data, ["validation", "test"])
    require_fit(prepared, params)
    assert (params.task.name, prepared.size("train") > 300) == (re.sub(r"-\d+[mb]$", "", recipe), True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("sorting", None, None, []), "Choose from memory-routing, "),
        (("classify", Path("nowhere.csv"), None, []), "does not exist"),
        (("classify", None, tiny.SAMPLE, []), "--recipe custom"),
        (("custom", None, Path(tiny.__file__), []), "has no reward"),
        (("classify", None, None, ["task.lables=[a, b]"]), r"Did you mean task\.labels"),
        (("classify", None, None, ["sft.lr"]), "NAME=VALUE"),
    ],
)
def test_a_refused_init_leaves_nothing(tmp_path, arguments, message):
    with pytest.raises(UserError, match=message):
        create(tmp_path / "project", *arguments)
    assert list(tmp_path.iterdir()) == []


def test_data_without_a_reward_makes_an_sft_only_run(tmp_path):
    (data := tmp_path / "prepared").mkdir()
    tiny.write_jsonl(data / "train.jsonl", [{"prompt": f"Say {n}", "completion": str(n)} for n in range(60)])
    create(tmp_path / "project", "custom", data, None, [])
    params = load_params(tmp_path / "project/params.yaml")
    assert (params.grpo.steps, params.data.path) == (0, "data/own-prepared")


def test_init_checks_the_data_and_says_how_to_set_the_param_that_it_names(tmp_path, capsys):
    data = tmp_path / "my rows.csv"
    data.write_text("text,label\n" + "".join(f"café number {n},{'ab'[n % 2]}\n" for n in range(80)), "cp1252")
    with pytest.raises(UserError, match=r"(?s)my rows\.csv, line 2: this is not UTF-8.*`-S data\.encoding=VALUE`"):
        create(tmp_path / "new/project", "classify", data, None, [])
    assert list(tmp_path.iterdir()) == [data]
    create(tmp_path / "new/project", "classify", data, None, ["data.encoding=cp1252"])
    assert re.search(r"\d+ train, \d+ validation", capsys.readouterr().out)


def test_init_reads_rows_for_a_remote_environment_without_contacting_it(tmp_path, capsys):
    data = tiny.write_jsonl(tmp_path / "seeds.jsonl", [{"seed": 1}, {"seed": 2}])
    create(tmp_path / "project", "environment", data, None, [], "http://127.0.0.1:9")
    assert "Read 2 rows" in capsys.readouterr().out


def test_init_never_writes_over_a_folder(made):
    with pytest.raises(UserError, match="not an empty folder"):
        create(made, "classify", None, None, [])
    assert (made / "task/rewards.py").exists()


def test_an_upgrade_keeps_edits_and_params(made, monkeypatch):
    (made / "params.yaml").write_text("# mine\ntask:\n  name: custom\n  system: |\n    x  # y\nsft: {lr: 0.5} # too\n")
    params, (files, _) = load_params(made / "params.yaml"), template.pipeline()
    for name in ("dvc.yaml", "stages/sft.py"):
        (made / name).write_text(files[name] + "# my edit\n")
    added = {"stages/sft.py": "NEW = 1\n", "stages/grpo.py": "NEW = 1\n", "stages/report.py": "# A new comment.\n"}
    newer = files | {name: files[name] + text for name, text in added.items()}
    monkeypatch.setattr(template, "pipeline", lambda: (newer, {name: digest(text) for name, text in newer.items()}))
    with pytest.raises(UserError, match=r"edited stages/sft\.py, and so"):
        list(upgrade_project(made, overwrite=False))
    assert (made / "stages/grpo.py").read_text() == files["stages/grpo.py"]
    list(upgrade_project(made, overwrite=True))
    ends = [
        (made / name).read_text().splitlines()[-1]
        for name in ("dvc.yaml", "stages/sft.py.orig", "stages/sft.py", "stages/grpo.py")
    ]
    assert ends == ["# my edit", "# my edit", "NEW = 1", "NEW = 1"]
    assert (made / "stages/report.py").read_text() == files["stages/report.py"]
    upgraded = load_params(made / "params.yaml")
    assert task_params(upgraded) == task_params(params)
    assert upgraded.model_dump(exclude={"task"}) == params.model_dump(exclude={"task"})
    assert read_yaml(made / "params.yaml")["grpo"]["curriculum"] == []
    assert (made / "params.yaml").read_text().startswith("# mine")


def test_a_project_of_release_0_5_is_told_to_upgrade_and_then_runs(tmp_path, llama):
    create(folder := tmp_path / "project", "memory-routing", None, None, [])
    current, stored = Project(folder).run("git ls-files stages fingerprints"), tiny.ROOT / "tests/stored/1"
    for name in ("stages", "fingerprints"):
        shutil.rmtree(folder / name)
    shutil.copytree(stored / "project", folder, dirs_exist_ok=True)
    shutil.copy(stored / "params.yaml", folder)
    shutil.copy(folder / "fingerprints/preprocess.json", folder / "fingerprints/retired.json")
    (folder / "metrics").mkdir()
    shutil.copy(stored / "report.json", folder / "metrics")
    (folder / "metrics/groups.csv").write_text("group,rows,score\n")
    (folder / ".gitignore").write_text((folder / ".gitignore").read_text().replace("/metrics/groups.csv\n", ""))
    tiny.write_jsonl(folder / "data/rows.jsonl", tiny.records(60))
    project = Project(folder, warm="shared")
    project.set(**merged(SMALL, {"data": {"path": "data/rows.jsonl"}, "model": {"path": str(llama)}}))
    project.commit()

    for command in ("dvc repro", "python -m stages push team/router"):
        assert "Run `reprotune upgrade`" in project.run(command, fails=True)
    assert "Removed stages/training.py" in project.run("reprotune upgrade")
    project.commit()
    assert stages_run(project.run("dvc repro")) == ORDER
    assert "test.released" in project.run("dvc metrics diff")
    assert project.run("git ls-files stages fingerprints") == current


def install_wheel(folder):
    """A new environment with the wheel, which borrows the other libraries and not this checkout's editable install."""
    pip = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    offline = ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "-w", folder, tiny.ROOT], check=True)
    venv.create(folder / "env")
    subprocess.run(
        [*pip, "--python", folder / "env/bin/python", "install", *offline, *folder.glob("*.whl")], check=True
    )
    [packages] = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder / "env/bin/python", packages / "reprotune"


def test_from_a_wheel_a_csv_and_a_reward_become_a_release_and_an_upgrade_reruns_what_it_touched(tmp_path, llama):
    python, installed = install_wheel(tmp_path)
    rows = "".join(f"private {n} {digest(n)};yes;3\n" for n in range(60))
    (tmp_path / "my rows.csv").write_text(f"prompt;completion;n\n{rows}")
    (tmp_path / "mine.py").write_text(
        "def near(completions, n, **_):\n    return [-abs(len(c) - n[0]) for c in completions]\n"
    )
    changes = flattened(SMALL) | {"model.path": str(llama)}
    options = [part for name, value in changes.items() for part in ("-S", f"{name}={json.dumps(value)}")]
    Project(tmp_path, python).run(
        ["reprotune", "init", "p", "--recipe", "custom", "--data", "my rows.csv", "--reward", "mine.py", *options]
    )
    project = Project(tmp_path / "p", python)
    assert stages_run(project.run("dvc repro")) == ORDER
    assert "near" in project.read("metrics/evaluate/grpo.json")["test"]
    project.commit()
    project.run(["git", "grep", "private 1"], fails=True)
    assert project.stale() == set()

    with (project.folder / "task/mine.py").open("a") as file:
        file.write("# changed\n")
    assert project.stale() == {
        "teach",
        "release",
        "preprocess",
        "grpo",
        "evaluate@base",
        "evaluate@sft",
        "evaluate@dpo",
        "evaluate@grpo",
    }
    project.run("git checkout task")

    with (installed / "training/sft.py").open("a") as file:
        file.write("# A new comment.\n")
    with (installed / "evaluation/page.html").open("a") as file:
        file.write("<p>A new release</p>\n")
    assert project.stale() == set()
    assert "report.json. Run `reprotune upgrade`" in project.run("dvc repro -f -s report", fails=True)
    project.run("git checkout metrics")
    assert "The code of report has changed" in project.run("reprotune upgrade")
    assert stages_run(project.run("dvc exp run --temp")) == ["report"]
