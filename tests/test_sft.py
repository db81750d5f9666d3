import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from reprotune import UserError
from reprotune.backends.protocol import Adam, Request, Sampling
from reprotune.engine.model import Engine
from reprotune.formats.examples import Example, read_split
from reprotune.formats.params import SftParams
from reprotune.training import schedule
from reprotune.training.sft import Sft, demonstrations
from tests import tiny
from tests.runs import adapter_bytes, trainer_for


def test_pitfall_1_an_overfitted_model_stops_by_itself(run):
    setup, trainer = run.setup(), trainer_for(run.model)
    messages = [{"role": "user", "content": "Say it."}, {"role": "assistant", "content": "the brand"}]
    rows = demonstrations(setup, [Example(messages)], "rows")
    method = Sft(trainer, SftParams(batch_size=1), 0, rows, rows)
    for step in range(40):
        method.update(step, Adam(1e-2))
    [sample] = trainer.sampler().sample(
        [Request(setup.chat.prompt(messages[:1]))], Sampling(20, setup.chat.stop_tokens)
    )
    assert setup.chat.tokenizer.pad_token == "<|end|>"
    assert setup.chat.tokenizer.decode(sample.tokens) == "the brand<|end|>"


def test_only_assistant_tokens_are_trained_and_their_weights_sum_to_one(run, monkeypatch):
    seen, real = [], Engine.forward_backward
    monkeypatch.setattr(
        Engine, "forward_backward", lambda self, data, loss: seen.append(data) or real(self, data, loss)
    )
    run.sft(sft={"steps": 1})
    chat, answers = run.setup().chat, {row.answer for row in read_split(run.prepared, "train")}
    assert {chat.text(datum.reply) for datum in seen[0]} <= answers
    assert sum(sum(datum.weights) for datum in seen[0]) == pytest.approx(1)
    assert all(datum.weights[-1] == datum.weights[0] for datum in seen[0])


def test_pitfall_3_long_rows_are_left_out_whole_and_too_many_is_an_error(run, capsys):
    rows = read_split(run.prepared, "train")
    whole = demonstrations(run.setup(), rows, "rows")
    longest = max(len(turn.prompt) + len(turn.reply) for [turn] in whole)
    kept = demonstrations(run.setup(model={"max_tokens": longest - 1}), rows, "rows")
    assert len(kept) == len(whole) - 1
    assert all(row in whole for row in kept)
    assert f"1 of {len(rows)} rows need more than" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"Raise model\.max_tokens"):
        run.sft(model={"max_tokens": longest - 60})


def test_each_epoch_visits_every_row_in_a_new_order():
    order = [row for step in range(5) for row in schedule.batch(0, step, 10, 4)]
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert order[:10] != order[10:]
    assert schedule.total_steps(SftParams(epochs=1.5), 10, 4) == 4


@pytest.mark.parametrize(
    ("decay", "after"), [("none", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])]
)
def test_the_rate_warms_up_and_decays(decay, after):
    options = SftParams(lr=1.0, warmup_steps=2, decay=decay)
    assert [schedule.adam(options, step, 6).lr for step in range(6)] == pytest.approx([0.5, 1, *after], abs=1e-4)


def test_overfitting_stops_early_and_the_state_is_the_best_step(run):
    (run.prepared / "train.jsonl").write_text((run.prepared / "train.jsonl").read_text().splitlines()[0])
    history = run.sft(sft={"steps": 200, "batch_size": 1, "lr": 2e-2, "validate_every": 4, "patience": 2})
    losses = {row["step"]: row["validation_loss"] for row in history.validations[1:]}
    assert history.step == history.best_step + 8 < 200
    assert run.save_state() == min(losses, key=losses.get)
    assert run.save_state(save_state={"choose": "last"}) == history.step


def test_pitfall_15_validating_more_often_changes_no_weight(run):
    run.sft(lora={"dropout": 0.2}, sft={"validate_every": 1})
    often = adapter_bytes(run.folder / "sft/last")
    run.sft(lora={"dropout": 0.2}, sft={"validate_every": 100})
    assert adapter_bytes(run.folder / "sft/last") == often


def test_a_state_that_does_not_reload_as_trained_is_refused(run):
    run.sft()
    file = run.folder / "sft/best/adapter_model.safetensors"
    save_file({name: weight * 0 for name, weight in load_file(file).items()}, file)
    with pytest.raises(UserError, match="does not reload as it was trained"):
        run.save_state()


def test_pitfall_5_later_stages_refuse_another_template_or_base(run, trained, tmp_path):
    with pytest.raises(UserError, match="another chat template"):
        run.grpo(trained.state, model={"chat_template": "plain"})
    with pytest.raises(UserError, match="another base model"):
        run.evaluate(trained.state, model={"path": str(tiny.save_model(tmp_path / "other", seed=1))})


def test_pitfall_17_the_state_holds_weights_and_no_optimiser(trained):
    assert {path.name for path in trained.state.iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
        "hard_rows.json",
        "manifest.json",
    }
    assert str(trained.folder) not in json.dumps(json.loads((trained.state / "manifest.json").read_text()))


def test_a_run_can_start_from_an_adapter_which_is_then_its_base(run, trained, tmp_path):
    start = shutil.copytree(run.model, tmp_path / "start")
    shutil.copytree(trained.state, start / "adapter")
    run.sft(model={"path": str(start)}, sft={"steps": 0})
    assert adapter_bytes(run.folder / "sft/best") == adapter_bytes(trained.state)
    scored = run.evaluate(trained.state)
    assert scored.pop("train")
    assert run.evaluate(None, model={"path": str(start)}) == scored != run.evaluate(None)
    run.sft(model={"path": str(start)})
    assert adapter_bytes(run.folder / "sft/best") != adapter_bytes(trained.state)
