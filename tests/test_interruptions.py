"""Killed runs and queued experiments, through real DVC."""

import json
import random
import re
import resource
import signal

import pytest

from tests import kills
from tests.kills import kill_at
from tests.projects import Project

SHORTER = {"sft": {"steps": 50, "validate_every": 20}, "grpo": {"steps": 16}}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("interruptions") / "start", **kills.LONG)
    project.set(**SHORTER)
    project.commit()
    return project


def resumed_at(output, stage):
    return int(re.search(rf"{stage}: resuming at (\d+)", output)[1])


@pytest.mark.slow
def test_pitfalls_16_and_25_a_run_killed_again_and_again_equals_a_temporary_experiment(start, tmp_path):
    unbroken, project = start.copy(tmp_path / "unbroken", warm="another hash seed"), start.copy(tmp_path / "broken")
    unbroken.run("dvc exp run --temp -n whole")
    unbroken.run("dvc exp apply whole")

    def full_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    kill_at(project, "sft", signal.SIGKILL, step=22)  # in the second epoch
    output = project.run("python -m stages sft", fails=True, preexec_fn=full_disk)
    assert resumed_at(output, "sft") >= 18
    assert "The disk is full" in output
    output = kill_at(project, "grpo", signal.SIGINT, step=9)
    assert resumed_at(output, "sft") >= 18
    assert re.search(r"Stopped at step \d+ of 16\. Verdict so far: .* validation score by", output)
    project.run(re.search("reprotune export .*", output)[0].replace("models/export", str(tmp_path / "export")))
    assert (tmp_path / "export/adapter_model.safetensors").exists()
    assert kills.broken_run(project, 2, 1, random.Random(1), stages=["evaluate@grpo", "report", "release"])
    assert kills.differences(project, unbroken.results()) == []


def test_pitfall_20_another_learning_rate_starts_from_zero_and_a_longer_grpo_goes_on(start, tmp_path):
    project = start.copy(tmp_path / "project")
    kill_at(project, "sft", signal.SIGTERM, step=10)
    project.set(sft={"lr": 5e-3}, grpo={"steps": 3})
    assert "resuming" not in project.run("dvc repro grpo")
    project.set(grpo={"steps": 5}, runtime={"micro_batch_tokens": 200})
    assert resumed_at(project.run("dvc repro grpo"), "grpo") == 3


def test_pitfall_25_a_queued_experiment_finds_its_files_even_with_nothing_to_train(start, tmp_path):
    project = start.copy(tmp_path / "project")
    project.run("dvc exp run --queue -n queued -S sft.steps=0 -S grpo.steps=0 -S evaluate.splits=[validation]")
    project.run("dvc exp run --run-all")
    project.run("dvc exp apply queued")
    report = project.read("metrics/report.json")
    assert (report["chosen"], report["verdict"], "test" in report) == ("base", "inconclusive", False)
    assert not json.loads(project.run("dvc plots show --json")).get("errors")
