"""`backend: trl`, in real processes under Accelerate, against the local back end."""

import json
import signal
from types import SimpleNamespace

import psutil
import pytest
import torch
from accelerate.utils import DeepSpeedPlugin
from transformers import AutoModelForCausalLM, AutoTokenizer

from reprotune import UserError
from reprotune.backends.protocol import Adam, Datum, Loss, Request, Sampling
from reprotune.backends.trl import settings
from reprotune.formats.params import RuntimeParams
from reprotune.formats.storage import read_metrics
from reprotune.training.losses import clipped
from tests.kills import ORDER, kill_at
from tests.projects import Project, stages_run
from tests.rows import parse_params
from tests.runs import adapter_bytes, adapter_vector, distance, trainer_of

TWO_CPUS = "distributed_type: MULTI_CPU\nnum_processes: 2\nmain_process_ip: 127.0.0.1\nmain_process_port: 0\n"


@pytest.fixture
def two(tmp_path):
    (tmp_path / "two.yaml").write_text(TWO_CPUS)
    return {"accelerate_config": str(tmp_path / "two.yaml")}


def test_sft_in_two_processes_follows_the_local_run_and_resumes_in_one(run, two, capfd):
    options = {"steps": 6, "batch_size": 5, "decay": "none", "warmup_steps": 3, "eps": 1e-4, "weight_decay": 0.1}
    expected, adapter = run.sft(sft=options), adapter_vector(run.folder / "sft/last")
    run.sft("key", backend="trl", sft=options | {"steps": 3}, runtime=two | {"gradient_checkpointing": True})
    found = run.sft("key", backend="trl", sft=options, runtime={"micro_batch_tokens": 4096})
    said = capfd.readouterr().out
    assert "2 processes, of distributed type MULTI_CPU" in said
    assert "resuming at 3" in said
    for ours, theirs in zip(expected.steps + expected.validations, found.steps + found.validations, strict=True):
        assert theirs == pytest.approx(ours, rel=1e-3)
    assert distance(adapter_vector(run.folder / "sft/last"), adapter) < 1e-3
    assert run.save_state() == 6  # by the local back end


def test_grpo_in_two_processes_samples_scores_and_steps_as_the_local_back_end_does(run, trained, two, tmp_path):
    """From a state that the local back end trained. The first two turns make one sequence, and the third does not."""
    changes = {"grpo": {"temperature": 0.8, "eps": 1e-3, "clip_norm": None}, "runtime": two}
    prompts = [run.setup().chat.prompt(row.prompt) for row in run.method().train[:3]]
    turns = [(prompts[0], [5, 6]), ([*prompts[0], 5, 6, 9], [7, 2]), (prompts[0], [8]), (prompts[1], [9, 9, 2])]
    stop = run.setup().chat.stop_tokens
    results = {}
    for name in ("local", "trl"):
        setup = run.setup(backend=name, **changes)
        with trainer_of(setup, trained.state, "grpo") as trainer:
            reference = trainer.reference()
            greedy = trainer.sampler().sample([Request(prompt) for prompt in prompts], Sampling(6, stop))
            drawn = trainer.sampler().sample([Request(prompts[0], seed) for seed in range(9)], Sampling(6, stop, 0.8))
            assert len({tuple(sample.tokens) for sample in drawn}) > 2
            [scored] = trainer.scorer().logprobs([Datum(prompts[0], drawn[-1].tokens)], 0.8)
            assert scored == pytest.approx(drawn[-1].logprobs, abs=1e-4)
            before = trainer.scorer().logprobs([Datum(*turn) for turn in turns], 0.8)
            data = [  # the offsets have some ratios clipped
                Datum(*turn, [weight] * len(own), [value - offset for value in own])
                for turn, own, weight, offset in zip(turns, before, (0.3, -0.1, 0.2, -0.2), (0, 0.1, 1, 0), strict=True)
            ]
            [during], norm = trainer.update([(data, Loss(clipped, 0.8))], Adam(1e-3, eps=1e-3))
            after, frozen = (scorer.logprobs(data, 0.8) for scorer in (trainer.scorer(), reference))
            trainer.export(tmp_path / name)
        flat = [torch.tensor([value for row in rows for value in row]) for rows in (before, during, frozen, after)]
        assert distance(flat[1], flat[0]) < 1e-5 and distance(flat[2], flat[0]) < 1e-5 < distance(flat[3], flat[0])
        results[name] = [sample.tokens for sample in greedy], norm, flat[3]
    assert results["trl"][:2] == (results["local"][0], pytest.approx(results["local"][1], rel=1e-4))
    assert distance(results["trl"][2], results["local"][2]) < 1e-4
    start = adapter_vector(trained.state)
    assert distance(adapter_vector(tmp_path / "trl") - start, adapter_vector(tmp_path / "local") - start) < 1e-3
    assert adapter_bytes(tmp_path / "trl") != adapter_bytes(trained.state)


@pytest.mark.slow
def test_dvc_repro_in_two_processes_survives_ctrl_c_and_leaves_no_process(tmp_path, two):
    changes = {"backend": "trl", "runtime": two, "sft": {"steps": 25}, "grpo": {"trl": {"loss_type": "dr_grpo"}}}
    project = Project.create(tmp_path / "start", **changes).copy(tmp_path / "project")
    assert "Stopped at step" in kill_at(project, "grpo", signal.SIGINT, step=1)
    output = project.run("dvc repro")
    assert stages_run(output) == ORDER[ORDER.index("grpo") :]
    assert "grpo: resuming at" in output and "2 processes" in output
    steps = read_metrics(project.folder / "metrics/grpo.csv")
    assert [row["step"] for row in steps] == [1, 2, 3, 4]
    assert steps[0]["kl"] < 1e-8 < steps[-1]["kl"]  # after resuming, the reference is still the saved state
    assert max(row.get("sampler_gap", 0) for row in steps) < 1e-4
    assert not [found for found in psutil.process_iter(["cwd"]) if found.info["cwd"] == str(project.folder)]


def test_no_worker_starts_for_zero_steps(run, monkeypatch):
    run.sft(sft={"steps": 0})
    expected = adapter_bytes(run.folder / "sft/best")
    monkeypatch.setattr("reprotune.backends.trl.trainer.Workers", lambda *_: pytest.fail("a worker started"))
    run.sft(backend="trl", sft={"steps": 0})
    assert adapter_bytes(run.folder / "sft/best") == expected


def test_an_option_reaches_trl_and_its_refusal_is_one_message(run, capfd):
    with pytest.raises(UserError, match="Any message of theirs is above"):
        run.sft(backend="trl", sft={"trl": {"loss_type": "nonsense"}})
    errors = capfd.readouterr().out
    assert "TRL refused the run" in errors and "nonsense" in errors and "Traceback" not in errors


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sft": {"trl": {"packing": True}}}, r"sft\.trl\.packing is unknown, or is decided by other params"),
        ({"grpo": {"trl": {"learning_rate": 1.0}}}, "grpo.trl.learning_rate"),
        ({"grpo": {"rehearsal": 0.5}}, "Set grpo.rehearsal to 0"),
        ({"grpo": {"top_p": 0.9, "trl": {"use_vllm": True}}}, "Set grpo.top_p to 1"),
        ({"runtime": {"device": "cuda:1"}}, "gpu_ids"),
        ({"runtime": {"processes": 2}}, "Set runtime.processes to auto"),
        ({"model": {"dtype": "float16"}}, "Set model.dtype to auto"),
    ],
)
def test_a_setting_that_would_be_ignored_is_refused(changes, message):
    parse_params(changes)
    with pytest.raises(UserError, match=message):
        parse_params({"backend": "trl", **changes})


def test_every_option_that_may_pass_is_one_of_trls():
    from trl import GRPOConfig, SFTConfig

    from reprotune.backends.support import TRL_OPTIONS

    for stage, config in (("sft", SFTConfig), ("dpo", GRPOConfig), ("grpo", GRPOConfig)):
        assert set(TRL_OPTIONS[stage]) <= config.__dataclass_fields__.keys()


def test_a_missing_accelerate_config_is_named_by_the_first_stage_with_a_model(run):
    with pytest.raises(UserError, match=r"there is no nowhere\.yaml"):
        run.evaluate(None, backend="trl", runtime={"accelerate_config": "nowhere.yaml"})


def test_what_the_machine_lacks_is_refused_before_sft(run, monkeypatch):
    monkeypatch.setattr("reprotune.backends.support.find_spec", lambda _: None)
    with pytest.raises(UserError, match="needs vLLM, which is not installed"):
        run.sft(backend="trl", grpo={"trl": {"use_vllm": True}})
    monkeypatch.setattr("reprotune.backends.support.os", SimpleNamespace(name="nt"))
    with pytest.raises(UserError, match="backend trl needs Linux or macOS"):
        run.sft(backend="trl")


def test_params_overrule_the_answers_given_to_accelerates_wizard(monkeypatch):
    wizard = {"GRADIENT_ACCUMULATION_STEPS": "1", "GRADIENT_CLIPPING": "5.0", "DEEPSPEED_ZERO_STAGE": "3"}
    monkeypatch.setattr("os.environ", {f"ACCELERATE_{name}": value for name, value in wizard.items()})
    settings.follow_params()
    config = DeepSpeedPlugin().deepspeed_config
    assert config["gradient_accumulation_steps"] == config["gradient_clipping"] == "auto"
    assert config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] is True


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"gradient_accumulation_steps": 4, "fp16": {"enabled": True}}, "gradient_accumulation_steps, fp16.enabled"),
        ({"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3}}, "ZeRO-3 would save no weights"),
    ],
)
def test_a_deepspeed_file_that_contradicts_params_is_refused(tmp_path, own, message):
    (tmp_path / "zero.json").write_text(json.dumps(own))
    config = {"distributed_type": "DEEPSPEED", "deepspeed_config": {"deepspeed_config_file": f"{tmp_path}/zero.json"}}
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        settings.checked_config(RuntimeParams(accelerate_config=str(tmp_path / "config.yaml")))


def test_a_vllm_server_must_give_logprobs_at_the_temperature():
    for mode, temperature in [("processed_logprobs", 0.7), ("raw_logprobs", 1.0)]:
        settings.require_processed_logprobs({"model_config": {"logprobs_mode": mode}}, temperature)
    with pytest.raises(UserError, match="--logprobs-mode processed_logprobs"):
        settings.require_processed_logprobs({"model_config": {"logprobs_mode": "raw_logprobs"}}, 0.7)


def test_vllm_finds_a_tokenizer_beside_a_trained_whole_model(run, tmp_path):
    run.sft(lora={"rank": 0}, sft={"steps": 0})
    model = AutoModelForCausalLM.from_pretrained(run.folder / "sft/best")
    settings.lend_tokenizer(model, run.setup().spec(run.folder / "sft/best"), tmp_path)
    assert AutoTokenizer.from_pretrained(model.name_or_path).chat_template == run.setup().chat.tokenizer.chat_template
    assert AutoModelForCausalLM.from_pretrained(model.name_or_path).lm_head.weight.equal(model.lm_head.weight)
