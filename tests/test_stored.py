"""Files as each released format wrote them. They are never regenerated: a new format adds a folder and a migration."""

import shutil
from pathlib import Path

import pytest

from reprotune.backends.tinker.service import remote_of
from reprotune.evaluation.findings import Findings
from reprotune.formats.examples import read_split
from reprotune.formats.params import Params, RuntimeParams, load_params
from reprotune.formats.predictions import read_evaluations
from reprotune.formats.storage import FORMAT, read_metrics, read_versioned
from reprotune.model.setup import Setup
from reprotune.release.manifest import Release
from reprotune.running.checkpoints import Checkpoints
from reprotune.running.tokens import Tokens
from reprotune.tasks import task_params
from reprotune.training.loop import History
from tests.runs import adapter_bytes, trainer_for


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request):
    return Path(__file__).with_name("stored") / str(request.param)


def test_params_results_and_releases_open(stored):
    assert load_params(stored / "params.yaml").sft.lr == 1.5e-3
    examples, scored = read_split(stored / "prepared", "test"), read_evaluations(stored / "predictions.json")["test"]
    assert [(row.id, row.answer) for row in examples] == [(row.id, row.expected) for row in scored.predictions]
    findings = Findings.restored(read_versioned(stored / "findings.json"))
    assert findings.metrics() == read_versioned(stored / "report.json") | {"format": FORMAT}
    assert [row["step"] for row in read_metrics(stored / "grpo.csv")] == [1, 2, 3, 4]
    assert "adapter_model.safetensors" in Release.read(stored / "release").files


@pytest.mark.parametrize("optimizer", ["auto", "adamw"])
def test_the_params_of_release_0_7_open_with_their_optimizer(optimizer):
    stored = Params.model_validate({"sft": {"batch_size": 4, "optimizer": optimizer}})
    assert stored == Params.model_validate({"sft": {"batch_size": 4}})


def test_a_checkpoint_opens_with_its_weights_and_optimiser(stored, llama, tmp_path):
    content = Checkpoints(shutil.copytree(stored / "checkpoints", tmp_path / "copy"), RuntimeParams()).latest()
    assert History(**read_versioned(content / "history.json")).step == 4
    trainer = trainer_for(llama, content / "best")
    trainer.load(content / "last")
    trainer.export(tmp_path / "again")
    assert adapter_bytes(tmp_path / "again") == adapter_bytes(content / "last")
    assert trainer.engine.optimizer.state_dict()["state"][0]["exp_avg"].any()


def test_each_tasks_params_open_with_what_was_inferred(stored):
    params = {
        name: load_params(stored / name / "params.yaml") for name in ("classify", "custom", "calibration", "reasoning")
    }
    assert [task_params(found).name for found in params.values()] == list(params)
    assert params["calibration"].grpo.curriculum[-1].worst_domains == 2
    released = task_params(Params.model_validate(Release.read(stored / "classify").params))
    assert released == task_params(params["classify"], stored / "classify")
    assert (released.text_column, released.labels[1]) == ("message", "Billing")
    assert Findings.restored(read_versioned(stored / "reasoning/findings.json")).reward_gain.rows == 200


def test_what_episodes_store_opens(stored):
    names = ["sales", "budget-router", "environment"]
    params = [load_params(stored / name / "params.yaml") for name in names]
    assert [task_params(found).name for found in params] == names
    assert params[0].grpo.curriculum[-1].back_below == {"reward": 0.5}
    [episode] = read_evaluations(stored / "budget-router/predictions.json")["test"].predictions
    assert (episode.asked, len(episode.reply.splitlines())) == ("110c 20 left", 39)
    findings = Findings.restored(read_versioned(stored / "budget-router/findings.json"))
    assert findings.baseline_metrics["heuristic"]["exhausted"] == 0


def test_what_a_run_on_tinker_stores_opens(stored):
    assert load_params(stored / "tinker/params.yaml").backend == "tinker"
    assert remote_of(stored / "tinker").startswith("tinker://")
    assert Tokens(stored / "tinker/tokens.json", 100).exhausted


def test_a_manifest_that_names_no_quantisation_is_of_full_weights(stored):
    folder = stored / "checkpoints/000001/content/best"
    manifest, setup = read_versioned(folder / "manifest.json"), Setup(Params(), None, None)
    vars(setup)["origin"] = manifest | {"quantize": None}
    assert "quantize" not in manifest
    assert setup.verify(folder) == manifest
