"""The local back end in several real processes, against one."""

import io
import os
import re
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reprotune import UserError
from reprotune.backends.local import processes
from reprotune.backends.local.shares import divide, in_order, picked, tokens
from reprotune.backends.protocol import Adam, Datum, Request, Training
from reprotune.episodes.rollouts import RolloutRunner
from reprotune.formats.examples import read_split
from reprotune.formats.params import GrpoParams, LoraParams, RuntimeParams, SftParams
from reprotune.model.source import ModelSpec, Source
from reprotune.running.progress import Monitor
from reprotune.tasks import open_task
from reprotune.training.grpo import Grpo
from reprotune.training.sft import Sft, demonstrations
from tests import kills, tiny
from tests.projects import Project
from tests.runs import Run, adapter_vector, distance, trainer_of

LIKE_SGD = Adam(1e-2, betas=(0.0, 0.0), eps=1.0)  # so that a step in the weights shows the gradient
TWO = {"processes": 2}
VOWELS = """
import random

class Environment:
    def start(self):
        self.left = random.randint(2, 4)
        return "Go."

    def respond(self, reply):
        self.left -= 1
        return random.choice("xyz") if self.left else None, len(reply) % 3
"""


@given(st.lists(st.tuples(st.integers(0, 6), st.integers(1, 40)), max_size=20), st.integers(1, 5))
def test_groups_stay_whole_and_no_process_is_more_than_a_group_ahead(rows, count):
    data = [Datum([0] * 9 + [group + 1], [number] * size, group=group) for number, (group, size) in enumerate(rows)]
    own = picked(data, shares := divide(data, count))
    assert in_order(own, shares) == data
    assert sum(len({datum.group for datum in share}) for share in own) == len({group for group, _ in rows})
    largest = max(tokens([datum for datum in data if datum.group == group]) for group in range(7))
    assert max(map(tokens, own)) - min(map(tokens, own)) <= largest


def test_an_episode_stays_with_the_process_that_holds_its_cache():
    placed = {}
    first = [Request([1] * 9, group="a"), Request([2] * 5, group="b"), Request([3] * 3, group="c")]
    later = [Request([2] * 6, group="b"), Request([3] * 30, group="c"), Request([4] * 50, group="new")]
    assert (divide(first, 2, 4, placed), divide(later, 2, 4, placed)) == ([[0], [1, 2]], [[2], [0, 1]])


def test_two_processes_give_the_gradients_of_one_also_where_one_has_no_rows(run, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("task").mkdir()
    Path("task/environment.py").write_text(VOWELS)
    game = Run(tmp_path / "game", run.model, [{"seed": seed} for seed in range(30)], task={"name": "environment"})
    found = {}
    for count in (1, 2):
        setup, found[count] = run.setup(runtime={"processes": count}, grpo={"kl_weight": 0.1, "rehearsal": 0.5}), []
        with trainer_of(setup, trained.state, "grpo") as trainer:
            reference, before = trainer.reference(), adapter_vector(trained.state)
            rows = demonstrations(setup, read_split(run.prepared, "train"), "rows")
            methods = [Sft(trainer, SftParams(batch_size=size), 0, rows, rows[:3]) for size in (5, 1)]
            for source, size in [(run, 3), (run, 1), (game, 5), (game, 1)]:
                runner = RolloutRunner(trainer.sampler(), setup.chat, open_task(source.params(), source.prepared), 12)
                options = setup.params.grpo.model_copy(update={"prompts_per_step": size, "max_new_tokens": 16})
                train, monitor = read_split(source.prepared, "train"), Monitor("grpo", io.StringIO(), None, [])
                methods.append(Grpo(trainer, reference, runner, options, 0, train, train[:3], monitor))
            for method in methods:
                metrics = method.update(0, LIKE_SGD) | method.validate().metrics
                trainer.export(Path("step"))
                found[count].append((metrics, adapter_vector(Path("step")) - before))
                before = adapter_vector(Path("step"))
    assert found[1][4][0]["sampled_tokens"] > 5 * 4 * 4  # the episodes had several turns
    for (expected, step), (metrics, own) in zip(found[1], found[2], strict=True):
        assert metrics == pytest.approx(expected, rel=1e-3, abs=1e-5)
        assert distance(own, step) < 1e-3


def test_two_machines_on_loopback_train_and_one_process_resumes_their_run(run, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    with socket.create_server(("127.0.0.1", 0)) as free:
        where = f"main_process_ip: 127.0.0.1\nmain_process_port: {free.getsockname()[1]}\nsame_network: true\n"
    config = tmp_path / "machines.yaml"
    config.write_text(f"distributed_type: MULTI_CPU\nnum_machines: 2\nnum_processes: 2\nmachine_rank: 0\n{where}")
    options = {"batch_size": 5, "decay": "none", "eps": 1e-4}
    expected, adapter = run.sft(sft=options), adapter_vector(run.folder / "sft/last")
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", config, "--multi_gpu"]
    with subprocess.Popen([*launch, "--machine_rank", "1", "-m", "reprotune.backends.local.worker"]) as other:
        try:
            run.sft("key", sft=options | {"steps": 3}, runtime={"accelerate_config": str(config)})
            assert other.wait(30) == 0
        finally:
            other.terminate()
    found = run.sft("key", sft=options)
    assert re.search(r"2 processes on 2 machines.*resuming at 3", capfd.readouterr().out, re.DOTALL)
    assert found.steps == [pytest.approx(row, rel=1e-3) for row in expected.steps]
    assert distance(adapter_vector(run.folder / "sft/last"), adapter) < 1e-3


def members(project):
    """The stage's launcher and its workers, by rank."""
    found = {}
    for process in psutil.process_iter(["cwd", "cmdline", "environ"]):
        if process.info["cwd"] == str(project.folder) and "reprotune.backends.local.worker" in process.info["cmdline"]:
            found[process.info["environ"].get("RANK", "launcher")] = process
    return found


@pytest.mark.slow
def test_a_kill_of_any_process_ends_them_all_and_the_run_resumes_to_the_same_bytes(tmp_path):
    start = Project.create(tmp_path / "start", **kills.LONG)
    start.set(runtime=TWO, sft={"steps": 40}, grpo={"steps": 8, "validate_every": 4})
    unbroken, project = start.copy(tmp_path / "unbroken"), start.copy(tmp_path / "broken")
    whole = unbroken.start("dvc repro grpo")
    for stage, step, victim in [("sft", 9, "1"), ("sft", 21, "launcher"), ("grpo", 3, "0")]:
        process, log = project.start("dvc repro grpo"), project.folder / f"logs/{stage}.log"
        while process.poll() is None and not (log.exists() and f" step {step}: " in log.read_text()):
            time.sleep(0.01)
        (running := members(project))[victim].kill()
        output = process.communicate(timeout=120)[0]
        assert "The training processes have stopped. One was killed" in output and "Traceback" not in output
        assert not [one for one in psutil.wait_procs(running.values(), 2)[1] if one.status() != psutil.STATUS_ZOMBIE]
    assert "grpo: resuming at" in project.run("dvc repro grpo")
    assert "2 processes" in whole.communicate(timeout=300)[0] and whole.returncode == 0
    assert kills.differences(project, unbroken.results()) == []


@pytest.mark.slow
def test_the_slurm_script_saves_a_checkpoint_on_its_signal_is_requeued_and_resumes(tmp_path):
    project = Project.create(tmp_path / "start", sft={"steps": 150}, grpo={"steps": 0}).copy(tmp_path / "project")
    script = re.search(r"```sh\n(#!/bin/bash.*?)```", (tiny.ROOT / "docs/slurm.md").read_text(), re.DOTALL)[1]
    (tmp_path / "job.sh").write_text(script)
    scontrol = f'scontrol() {{ echo "scontrol $*"; }}; SLURM_JOB_ID=7; . {tmp_path / "job.sh"}'
    job, log = project.start(["bash", "-c", scontrol]), project.folder / "logs/sft.log"
    while job.poll() is None and not (log.exists() and " step 5: " in log.read_text()):
        time.sleep(0.01)
    os.kill(job.pid, signal.SIGUSR1)
    output = job.communicate(timeout=120)[0]
    step = re.search(r"Stopped at step (\d+) of 150.*scontrol requeue 7", output, re.DOTALL)[1]
    output = project.run(["bash", "-c", scontrol])
    assert f"sft: resuming at {step} of 150" in output and "The release is in" in output and "scontrol" not in output


@pytest.mark.parametrize(
    ("cores", "shared", "steps", "options", "expected"),
    [
        (2, 10, 10**6, SftParams, 2),
        (16, 10, 10**7, SftParams, 4),
        (1, 10, 10**6, SftParams, 1),
        (2, 10, 100, SftParams, 1),  # the processes would take longer to start than they save
        (2, 900, 10**6, SftParams, 1),  # each would compute the shared prefix
        (2, 10, 10**6, GrpoParams, 1),
    ],
)
def test_auto_takes_several_cpu_processes_only_where_that_pays(
    llama, monkeypatch, cores, shared, steps, options, expected
):
    monkeypatch.setattr("torch.get_num_threads", lambda: cores)
    step = [Datum([1] * shared + [row + 2] * 90, [5] * 10) for row in range(8)]
    training = Training(LoraParams(), options(steps=steps), 0, step, shared + 100)
    config = processes.launch_config(ModelSpec(Source(str(llama), None)), RuntimeParams(device="cpu"), training)
    assert (config or {}).get("num_processes", 1) == expected


def test_auto_takes_every_gpu_unless_one_is_named(llama, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 4)
    spec, training = ModelSpec(Source(str(llama), None)), Training(LoraParams(), GrpoParams())
    assert processes.launch_config(spec, RuntimeParams(), training)["num_processes"] == 4
    assert processes.launch_config(spec, RuntimeParams(device="cuda:1"), training) is None
    assert processes.launch_config(spec, RuntimeParams(), replace(training, options=SftParams(steps=0))) is None
    with pytest.raises(UserError, match="8 processes on this machine need a GPU each"):
        processes.launch_config(spec, RuntimeParams(processes=8), training)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("distributed_type: FSDP", "Set backend to trl"),
        ("{distributed_type: MULTI_CPU, num_processes: 4}", "has another num_processes"),
        ("{distributed_type: MULTI_CPU, num_machines: 3}", "cannot share 2 processes evenly"),
    ],
)
def test_a_config_that_the_local_back_end_cannot_follow_is_refused(run, tmp_path, config, message):
    (tmp_path / "config.yaml").write_text(config)
    with pytest.raises(UserError, match=message):
        run.sft(runtime=TWO | {"accelerate_config": str(tmp_path / "config.yaml")})
