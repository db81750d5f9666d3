"""What users do with DVC: reproduce, experiment, compare, share and push."""

import csv
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from reprotune.formats.fingerprints import FOLDER, Code, declared
from reprotune.formats.params import load_params
from reprotune.formats.storage import read_metrics
from tests import tiny
from tests.kills import ORDER
from tests.lines import covered_lines
from tests.projects import Project, stages_run

EVALUATIONS = {"evaluate@base", "evaluate@sft", "evaluate@grpo"}
COMPUTED = ", ETA "  # in a line of progress
STAGES = YAML(typ="safe").load(tiny.ROOT / "dvc.yaml")["stages"]
# It records the functions of the project's code that are called from the start of a stage's `run`.
SPY = """
import atexit, inspect, json, os, sys, threading

calls, started = set(), []

def trace(frame, *_):
    module, code = str(frame.f_globals.get("__name__")), frame.f_code
    if not module.startswith(("reprotune", "stages")) or "<" in code.co_name or code.co_filename == "<string>":
        return
    if code.co_name == "run" and module == f"stages.{sys.argv[1]}":
        started.append(sys.argv[1])
    if started and code.co_flags & inspect.CO_OPTIMIZED:
        calls.add((module, code.co_firstlineno, code.co_name))

def write():
    if started:
        with open(os.path.join(os.path.dirname(__file__), f"{started[0]}.json"), "w") as file:
            json.dump(list(calls), file)

def start():
    sys.settrace(trace)
    threading.settrace(trace)
    atexit.register(write)

if "serve" in sys.orig_argv:  # the warm server, which has imported torch by the time that it forks a stage
    os.register_at_fork(after_in_child=start)
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """The project after one run, with the functions that each stage really called."""
    project = Project.create(tmp_path_factory.mktemp("pipeline") / "project")
    spy = tmp_path_factory.mktemp("spy")
    (spy / "sitecustomize.py").write_text(SPY)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(spy), prepend=":")
        project.output = Project(project.folder, warm="traced").run("dvc repro")
    project.called = {path.stem: json.loads(path.read_text()) for path in spy.glob("*.json")}
    project.commit()
    return project


@pytest.fixture
def project(finished, tmp_path):
    return finished.copy(tmp_path / "project")


def test_a_run_writes_the_promised_files_and_a_second_runs_nothing(finished):
    assert stages_run(finished.output) == ORDER
    assert re.search(r"sft: \d+/40, loss [\d.]+, ETA \d", finished.output)
    base, tuned = (finished.read(f"metrics/evaluate/{name}.json") for name in ("base", "sft"))
    assert list(tuned["test"]) == ["rows", "score", "exact", "any", "f1_of_means"]
    assert tuned["validation"]["score"] > base["validation"]["score"]
    assert "seconds=" in (finished.folder / "logs/sft.log").read_text()
    assert stages_run(finished.run("dvc repro")) == []
    assert finished.stale() == set()
    assert finished.run("git status --porcelain") == ""


def test_git_holds_no_rows_and_outputs_hold_no_absolute_path(finished):
    words = tiny.records(1)[0]["conversation"][0]["content"][:25]
    assert words.encode() in finished.results()["data/rows.jsonl"]
    finished.run(["git", "grep", "-F", words], fails=True)
    assert "metrics/report.html" not in finished.run("git ls-files")
    assert [name for name, data in finished.results().items() if str(finished.folder).encode() in data] == []


def test_pitfall_22_every_function_that_a_stage_calls_is_in_its_fingerprints(finished, monkeypatch):
    monkeypatch.chdir(finished.folder)
    code, values = Code(finished.folder), load_params(Path("params.yaml")).model_dump()
    assert finished.called.keys() == STAGES.keys() - {"push", "fingerprint"}
    for stage, calls in finished.called.items():
        deps = [dep for dep in declared(stage, values)[1] if dep.is_relative_to(FOLDER)]
        lines = covered_lines(code, [dep.relative_to(FOLDER).with_suffix("").as_posix() for dep in deps])
        missed = {name for module, line, name in calls if line not in lines[module]}
        assert len(calls) > (2 if stage in ("teach", "dpo") else 10)  # those two are skipped here
        # These read params, or end the command.
        assert missed <= {"read_yaml", "validated", "_migrate", "plain_errors"}, stage


def test_editing_code_that_no_stage_runs_or_a_comment_reruns_nothing(project):
    for name, text in {"training/sft.py": "# A comment.\n", "backends/tinker/service.py": "NEW = 1\n"}.items():
        with (project.folder / "reprotune" / name).open("a") as file:
            file.write(text)
    output = project.run("dvc repro")
    assert "Running stage 'fingerprint'" in output
    assert stages_run(output) == []


def test_a_temporary_experiment_reruns_what_an_edit_of_the_library_affects(project):
    with (project.folder / "reprotune/evaluation/page.html").open("a") as file:
        file.write("<p>New</p>\n")
    assert "Run `dvc repro fingerprint`" in project.run("dvc repro -f -s report", fails=True)
    project.run("git checkout metrics")
    assert stages_run(project.run("dvc exp run --temp")) == ["report"]


def test_pitfall_22_editing_a_reward_reruns_grpo_and_evaluation_but_not_sft(project):
    task = project.folder / "reprotune/tasks/classify/task.py"
    task.write_text(task.read_text().replace("FORMAT_FAILURE = -1.0", "FORMAT_FAILURE = -5.0"))
    output = project.run("dvc repro grpo")
    assert stages_run(output) == ["teach", "preprocess", "grpo"]
    assert "resuming" not in output
    assert project.stale() >= EVALUATIONS


def test_pitfall_23_new_bytes_at_an_old_path_rerun_what_they_affect(project):
    project.set(runtime={"micro_batch_tokens": 64, "checkpoint_steps": 1})
    assert project.stale() == set()
    tiny.tokenizer(eos="<|eos|>").save_pretrained(project.folder / "models/tiny")
    assert project.stale() >= {"sft", "save_state", "grpo"} | EVALUATIONS
    project.run("dvc checkout -f models/tiny")
    tiny.write_jsonl(project.folder / "data/rows.jsonl", tiny.records(170))
    assert stages_run(project.run("dvc repro preprocess")) == ["teach", "preprocess"]
    assert "sft" in project.stale()


def test_an_experiment_reruns_only_what_follows_and_can_be_read_and_undone(project):
    output = project.run("dvc exp run -n slow -S grpo.lr=1e-5")
    assert stages_run(output) == ["grpo", "evaluate@grpo", "report", "release"]
    assert read_metrics(project.folder / "metrics/grpo.csv")[-1]["lr"] == 1e-5  # pitfall 24
    table = list(csv.DictReader(io.StringIO(project.run("dvc exp show --csv"))))
    assert list(table[0])[5] == "test.released"
    assert {row["grpo.lr"] for row in table} == {"0.001", "1e-05"}
    assert "metrics/evaluate/grpo.json" in project.run("dvc metrics diff --all")
    plots = json.loads(project.run("dvc plots diff --json"))
    assert {name.rpartition(":")[2] for name in plots["data"]} >= {"loss", "reward", "kl"}
    assert not plots.get("errors")

    assert re.search(r"Difference on \d+ validation rows: [+-][\d.]+ \[", project.run("reprotune compare HEAD slow"))
    itself = project.run("reprotune compare slow workspace --split test")
    assert re.search(r"\+0\.000 \[.*\], no clear difference\.\n0 examples changed", itself)
    assert "not clearly worse" in project.run("reprotune gate --against slow")
    assert project.run("git ls-files metrics/groups.csv") == ""
    assert "Cannot open nowhere" in project.run("reprotune compare nowhere", fails=True)

    project.set(grpo={"lr": 1e-3})  # pitfall 21
    assert stages_run(project.run("dvc repro")) == []
    assert project.run("git status --porcelain metrics") == ""


def test_grpo_with_no_steps_and_its_evaluation_load_no_model_unless_forced(project, monkeypatch):
    scored = set(project.folder.glob(".checkpoints/evaluate-*/*/finished"))
    assert len(scored) == 3
    project.set(grpo={"steps": 0})
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPROFILEIMPORTTIME", "1")
        output = Project(project.folder).run("dvc repro evaluate@grpo")
    assert set(re.findall(r"\| +(torch|transformers|typer)$", output, re.MULTILINE)) == {"typer"}
    assert stages_run(output) == ["grpo", "evaluate@grpo"]
    assert set(project.folder.glob(".checkpoints/evaluate-*/*/finished")) == scored
    assert "evaluate-sft: reusing" in output
    assert project.read("data/predictions/grpo.json") == project.read("data/predictions/sft.json")
    assert COMPUTED in project.run("dvc repro -f -s evaluate@grpo")


def test_a_forced_stage_computes_again_and_one_that_dvc_has_not_recorded_does_not(project, monkeypatch):
    before = project.results()
    output = project.run("dvc repro -f -s sft grpo")
    assert re.search(r"sft: 1/40.*grpo: 1/4", output, re.DOTALL)
    with monkeypatch.context() as patch:  # the stage ends as under DVC, which then records nothing
        patch.setenv("DVC_STAGE", "evaluate@sft")
        assert COMPUTED in project.run("python -m stages evaluate sft")
    assert "reusing" in project.run("dvc repro -f -s evaluate@sft")
    assert COMPUTED in project.run("dvc repro -f -s evaluate@sft")
    assert project.results() == before


def test_a_mistake_gives_one_message(project):
    project.set(sft={"batchsize": 3})
    assert "sft.batchsize is not a param. Did you mean sft.batch_size?" in project.run("dvc repro", fails=True)


def test_a_second_clone_pulls_and_trains_nothing(project, tmp_path):
    project.run(f"dvc remote add -d shared {tmp_path / 'remote'}")
    project.commit()
    project.run("dvc push")
    project.run(f"git clone -q . {tmp_path / 'clone'}")
    clone = Project(tmp_path / "clone")
    clone.run("dvc pull")
    assert stages_run(clone.run("dvc repro")) == []
    assert clone.results() == project.results()


def test_only_a_plain_repro_with_repos_uploads(project, hub, monkeypatch):
    project.run("dvc repro")
    project.run(["dvc", "exp", "run", "-n", "ship", "-S", "push.repos=[team/router]"])
    assert hub.requests == []
    project.run("git checkout .")
    project.run("dvc exp apply ship")
    assert stages_run(project.run("dvc repro")) == ["push@team/router"]
    assert "already has this release" in project.run("dvc repro")
    assert hub.commits == ["team/router"]

    monkeypatch.delenv("HF_TOKEN")
    project.set(sft={"steps": 61})
    output = project.run("dvc repro", fails=True)
    assert "there is no Hugging Face token" in output
    assert "sft: step" not in output


def test_predict_takes_a_text_a_file_or_standard_input(project, tmp_path):
    kept = project.read(f"data/predictions/{project.read('metrics/report.json')['chosen']}.json")
    rows = kept["splits"]["test"]["predictions"][:5]
    records = [{"conversation": row["messages"][1]["content"]} for row in rows]
    file = tiny.write_jsonl(tmp_path / "inputs.jsonl", records)

    def replies(arguments, typed=""):
        output = project.run(["reprotune", "predict", *arguments], typed=typed, stderr=subprocess.DEVNULL)
        return [json.loads(line)["reply"] for line in output.splitlines()]

    expected = [row["messages"][-1]["content"] for row in rows]
    assert replies(["--file", str(file)]) == replies([], "\n" + file.read_text()) == expected
    assert replies([records[0]["conversation"]]) == expected[:1]


@pytest.mark.parametrize(
    "module", ["reprotune.cli", "stages.__main__", "stages.preprocess", "stages.report", "stages.push"]
)
def test_light_commands_import_no_heavy_library(module):
    code = f"import sys, {module}; print(*{{'torch', 'transformers', 'peft', 'dvc'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tiny.ROOT).strip() == b""


def test_dvc_finds_only_this_repositorys_own_pipeline():
    listed = Project(tiny.ROOT).run("dvc stage list --all --name-only --fail").split()
    assert sorted(listed) == sorted(["fingerprint", *(stage for stage in ORDER if stage != "fingerprint")])
