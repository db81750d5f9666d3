"""`make skyrl`: `backend: tinker` through real DVC and the real SDK, against a server that others wrote."""

import json
import re
import signal
import warnings

import pytest
import tinker
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from reprotune.formats.params import flattened
from reprotune.formats.storage import read_metrics
from reprotune.projects.creation import create
from tests import tiny
from tests.kills import ORDER, kill_at
from tests.projects import Project, stages_run
from tests.skyrl.server import MODEL, serve

KEY = "tml-" + "loopback" * 3
ON_TINKER = {
    "backend": "tinker",
    "model": {"name": MODEL, "revision": "main", "path": "models/start", "dtype": "auto"},
    "lora": {"rank": 8, "alpha": 32},
    "sft": {"steps": 30, "batch_size": 4, "lr": 1e-2, "validate_every": 15, "validation_rows": 8},
    "grpo": {"steps": 4, "prompts_per_step": 4, "group_size": 4, "lr": 1e-3, "validate_every": 2, "validation_rows": 8},
    "evaluate": {"max_rows": 8},
    "runtime": {"checkpoint_steps": 2},
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("skyrl")
    model = tiny.save_model(folder / MODEL)
    with serve(folder) as proxy:
        proxy.model = model
        yield proxy


@pytest.fixture(autouse=True)
def _served(server, hub, monkeypatch):
    hub.add(MODEL, server.model)
    monkeypatch.setenv("TINKER_BASE_URL", server.url)


def remote(project, folder):
    return project.read(f"models/{folder}/manifest.json")["remote"]


def test_one_turn_with_a_kill_a_budget_and_a_dead_pointer(server, tmp_path, monkeypatch):
    project = Project.create(tmp_path / "project", **ON_TINKER)
    assert "Put TINKER_API_KEY in the environment or in .env" in project.run("dvc repro", fails=True)
    (project.folder / ".env").write_text(f"TINKER_API_KEY={KEY}\n")
    kill_at(project, "sft", signal.SIGKILL, step=9)
    project.set(runtime={"token_budget": 30_000})
    output = project.run("dvc repro", fails=True)
    assert int(re.search(r"sft: resuming at (\d+)", output)[1]) >= 6
    assert "runtime.token_budget is 30,000" in output
    project.set(runtime={"token_budget": None})
    kill_at(project, "grpo", signal.SIGKILL, step=3)
    assert "grpo: resuming at" in project.run("dvc repro")

    sft, grpo = (read_metrics(project.folder / f"metrics/{stage}.csv") for stage in ("sft", "grpo"))
    assert [row["step"] for row in sft] == list(range(1, 31))
    assert sft[-1]["loss"] < 0.7 * sft[0]["loss"]
    gaps = [row["sampler_gap"] for row in grpo if "sampler_gap" in row]
    print("sampler gaps", gaps, "first KL", grpo[0]["kl"])
    assert gaps and max(gaps) < 1e-4 and grpo[0]["kl"] < 1e-8 < grpo[-1]["kl"]  # the server's tokens line up with ours
    base, tuned = (project.read(f"metrics/evaluate/{name}.json") for name in ("base", "sft"))
    assert 0 < tuned["tokens"]["sampled"] < base["tokens"]["sampled"]  # it has learned to stop
    assert min(project.read("metrics/grpo.json")["tokens"].values()) > 0 == base["tokens"]["trained"]
    assert {path for path, life in server.lives.items() if life is None} == {
        remote(project, "state"),
        remote(project, "grpo"),
    }
    assert not [name for name, content in project.results().items() if KEY.encode() in content]
    assert "reply" in json.loads(project.run(["reprotune", "predict", "Hello"]).splitlines()[-1])

    # Pitfall 19
    monkeypatch.setenv("TINKER_API_KEY", KEY)
    tokens = tiny.tokenizer().encode(tiny.records(1)[0]["conversation"][0]["content"])
    datum = tinker.Datum(
        tinker.ModelInput.from_ints(tokens[:-1]), {"target_tokens": tokens[1:], "weights": [1.0] * len(tokens[1:])}
    )
    with tinker.ServiceClient() as session:
        trainer = session.create_training_client_from_state(remote(project, "grpo")).result(120)
        served = torch.tensor(trainer.forward([datum], "cross_entropy").result(120).loss_fn_outputs[0]["logprobs"].data)
    with warnings.catch_warnings(action="error", category=UserWarning):
        stock = PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(server.model), project.folder / "models/grpo"
        )

    def gap():
        found = stock(torch.tensor([tokens[:-1]])).logits[0].log_softmax(-1)[range(len(served)), tokens[1:]]
        return (found - served).abs().max().item()

    print("largest gap to stock PEFT", gap())
    assert gap() < 1e-3
    with stock.disable_adapter():
        assert gap() > 1

    tinker.RestClient().delete_checkpoint_from_tinker_path(remote(project, "state")).result(60)
    project.set(evaluate={"max_rows": 4})
    command = re.search(r"Train it again with `(.+?)`", project.run("dvc repro evaluate@sft", fails=True))[1]
    assert "starts from step 0" in project.run(command)
    assert stages_run(project.run("dvc repro evaluate@sft")) == ["save_state", "evaluate@sft"]


def test_many_turns_with_a_kill(tmp_path, monkeypatch):
    monkeypatch.setenv("TINKER_API_KEY", KEY)
    changes = flattened(ON_TINKER) | {"task.max_turns": 3, "grpo.kl_weight": 0.05, "grpo.rehearsal": 0.1}
    create(
        tmp_path / "p", "environment", None, None, [f"{name}={json.dumps(value)}" for name, value in changes.items()]
    )
    project = Project(tmp_path / "p")
    assert stages_run(kill_at(project, "grpo", signal.SIGKILL, step=3)) == ORDER[:6]
    assert "grpo: resuming at" in project.run("dvc repro")
    steps = read_metrics(project.folder / "metrics/grpo.csv")
    assert [row["step"] for row in steps] == [1, 2, 3, 4]
    assert min(row["turns"] for row in steps) > 1
    assert max(row["sampler_gap"] for row in steps) < 1e-4
    assert project.read("metrics/evaluate/grpo.json")["test"]["turns"] > 1
    assert (project.folder / "models/release/adapter_model.safetensors").exists()
