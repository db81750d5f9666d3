"""What `auto` comes to."""

import pytest

from reprotune import UserError
from reprotune.chat.tokens import Turn
from reprotune.formats.params import GrpoParams, SftParams
from reprotune.model.setup import Setup
from reprotune.training import automatic
from reprotune.training.conflicts import consistent
from tests import tiny
from tests.runs import params_for

AUTO = {"lr": "auto", "epochs": "auto", "batch_size": "auto", "validate_every": "auto"}


def rate(folder, width, kind=SftParams, weights=None, **lora):
    model = tiny.save_model(folder / str(width), hidden_size=width, num_hidden_layers=1)
    return automatic.learning_rate(kind, Setup.open(params_for(model, lora={"alpha": 32} | lora)), weights)


def test_the_learning_rate_follows_the_width_and_what_trains(tmp_path):
    assert [rate(tmp_path, width) for width in (576, 960, 2048, 4096)] == [1.5e-3, 1e-3, 5.8e-4, 3.4e-4]
    assert (rate(tmp_path, 576, rank=0), rate(tmp_path, 576, alpha=128)) == (1.5e-4, 7.5e-4)


def test_a_later_stage_takes_its_rate_from_the_weights_that_it_starts_from(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"lora_alpha": 128}')
    assert rate(tmp_path, 576, GrpoParams, tmp_path, rank=0) == 5e-5
    assert rate(tmp_path, 576, GrpoParams, tmp_path / "576") == 1e-5


def rows(count, shared, own):
    return [[Turn([0] * shared + [number] * (own - 1), [1])] for number in range(1, count + 1)]


@pytest.mark.parametrize(
    ("train", "epochs", "batch_size"),
    [((1500, 14, 21), 2, 16), ((1500, 700, 21), 2, 32), ((1600, 250, 350), 2, 4), ((20, 700, 21), 4, 4)],
)
def test_epochs_and_batch_size_follow_the_rows(train, epochs, batch_size):
    options = automatic.for_rows(SftParams(**AUTO), rows(*train), 200)
    assert (options.epochs, options.batch_size) == (epochs, batch_size)
    assert options.validate_every * options.batch_size >= 2000


def test_a_run_says_what_it_chose_and_takes_it(run, capsys):
    history = run.sft(sft=AUTO | {"steps": 8, "warmup_steps": 1})
    assert "sft.lr is auto, which is 0.003 for this model." in capsys.readouterr().out
    assert history.steps[0]["lr"] == 0.003
    assert history.validations[-1]["validation_loss"] < history.validations[0]["validation_loss"]
    run.sft(sft={"lr": 0.1, "steps": 1})
    assert "sft.lr is 0.1, and auto would be 0.003" in capsys.readouterr().out


def test_only_sft_chooses_its_epochs(llama):
    with pytest.raises(UserError, match=r"grpo\.epochs is auto"):
        consistent(params_for(llama, grpo={"epochs": "auto"}))
