"""What `auto` comes to, and the optimiser that it picks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reprotune import UserError
from reprotune.chat.tokens import Turn
from reprotune.engine.muon import Muon, orthogonalised
from reprotune.formats.params import GrpoParams, SftParams
from reprotune.model.setup import Setup
from reprotune.training import automatic
from reprotune.training.conflicts import consistent
from tests import tiny
from tests.runs import adapter_bytes, params_for, trainer_for

AUTO = {"lr": "auto", "epochs": "auto", "batch_size": "auto", "validate_every": "auto", "optimizer": "auto"}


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
    assert options.optimizer == ("adamw" if batch_size == 4 else "auto")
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


def test_auto_takes_muon_for_an_adapter_alone(llama):
    def is_muon(**changes):
        return isinstance(trainer_for(llama, **changes).engine.optimizer, Muon)

    assert is_muon(sft={"optimizer": "auto"})
    assert not is_muon(sft={"optimizer": "auto"}, lora={"rank": 0})
    assert not is_muon(sft={"optimizer": "adamw"})


def test_a_run_with_muon_resumes_to_the_same_bytes(run):
    options = {"optimizer": "auto", "batch_size": 8, "decay": "none", "validate_every": 100}
    run.sft(sft=options | {"steps": 6})
    whole = adapter_bytes(run.folder / "sft/last")
    run.sft("key", sft=options | {"steps": 3})
    run.sft("key", sft=options | {"steps": 6})
    assert "resuming at 3" in (run.folder / "logs/sft.log").read_text()
    assert adapter_bytes(run.folder / "sft/last") == whole


@pytest.mark.parametrize("shape", [(8, 40), (40, 8)])
def test_muon_takes_the_steps_of_torchs_own(shape, device):
    torch.manual_seed(0)
    ours, theirs = ([torch.zeros(shape, device=device, requires_grad=True) for _ in range(3)] for _ in range(2))
    optimizer = Muon(ours)
    optimizer.param_groups[0].update(lr=0.01, weight_decay=0.1)
    reference = torch.optim.Muon(theirs, 0.05, weight_decay=0.02, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(4):
        for one, other in zip(ours, theirs, strict=True):
            one.grad, other.grad = (gradient := torch.randn(shape, device=device)), gradient.clone()
        optimizer.step()
        reference.step()
    found, expected = torch.stack(ours), torch.stack(theirs)
    assert (found - expected).norm() < 0.05 * expected.norm()  # torch's works in bfloat16


@given(st.integers(1, 64), st.integers(0, 8), st.integers(-30, 10), st.integers(0, 100))
def test_an_update_is_bounded_whatever_the_gradients_rank_and_size(rank, true_rank, exponent, seed):
    torch.manual_seed(seed)
    gradient = torch.randn(1, rank, true_rank) @ torch.randn(1, true_rank, 96) * 10.0**exponent
    assert torch.linalg.matrix_norm(orthogonalised(gradient), 2) < 1.3
