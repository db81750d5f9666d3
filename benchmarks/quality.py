"""Time to quality: the validation score that SFT reaches in a given time, with a recipe's params and with TRL.

Each point is a whole run, with its own learning rate decay. Both sides get the recipe's model and the same prompts,
and one evaluation scores both adapters. Run it as `python -m benchmarks.quality NAME SIDE EPOCHS...`.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from ruamel.yaml import YAML

from benchmarks.workloads import DATA, DEVICE, dtype_name
from reprotune.data.prepare import prepare
from reprotune.evaluation.intervals import score_interval
from reprotune.evaluation.predicting import evaluate
from reprotune.formats.examples import read_split
from reprotune.formats.params import Params
from reprotune.model.setup import Setup
from reprotune.projects import template
from reprotune.projects.creation import recipe_params
from reprotune.running.job import open_job
from reprotune.tasks import open_task
from reprotune.training.sft import train_sft

RESULTS = Path(__file__).with_name("quality.json")
RECIPES = {"clinc-10-shot": "classify", "snips-restaurants": "extract", "memory-routing": "memory-routing"}
# docs/results.md has the search that chose these.
PEER = {
    "clinc-10-shot": {"rank": 16, "alpha": 32, "lr": 2.5e-3, "batch_size": 8, "micro_batch": 8},
    "snips-restaurants": {"rank": 32, "alpha": 64, "lr": 1.2e-3, "batch_size": 4, "micro_batch": 4},
    "memory-routing": {"rank": 32, "alpha": 64, "lr": 1.2e-3, "batch_size": 4, "micro_batch": 1},
}


def train_ours(setup: Setup, folder: Path, epochs: float, _: str) -> None:
    params = setup.params.model_copy(update={"sft": setup.params.sft.model_copy(update={"epochs": epochs})})
    with open_job(params, "sft", str(epochs), folder / "checkpoints", folder / "sft.log") as job:
        train_sft(Setup(params, setup.source, setup.chat), folder / "prepared", folder / "sft", job)


def train_trl(setup: Setup, folder: Path, epochs: float, name: str) -> None:
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM
    from trl import SFTConfig, SFTTrainer

    from reprotune.engine.heap import tune_heap

    tune_heap()
    peer, source = PEER[name], setup.source
    model = AutoModelForCausalLM.from_pretrained(source.location, dtype=dtype_name(), **source.options)
    turns = [turn for row in read_split(folder / "prepared", "train") for turn in setup.chat.turns(row.messages)]
    rows = [
        {"input_ids": [*turn.prompt, *turn.reply], "completion_mask": [0] * len(turn.prompt) + [1] * len(turn.reply)}
        for turn in turns
    ]
    config = SFTConfig(
        output_dir=str(folder / "trl"),
        num_train_epochs=epochs,
        learning_rate=peer["lr"],
        per_device_train_batch_size=peer["micro_batch"],
        gradient_accumulation_steps=peer["batch_size"] // peer["micro_batch"],
        train_sampling_strategy="group_by_length" if peer["micro_batch"] > 1 else "random",
        warmup_steps=5,
        adam_beta2=0.95,
        completion_only_loss=True,
        max_length=None,
        gradient_checkpointing=False,
        bf16=dtype_name() == "bfloat16",
        use_cpu=DEVICE == "cpu",
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    lora = LoraConfig(r=peer["rank"], lora_alpha=peer["alpha"], target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(model, config, train_dataset=Dataset.from_list(rows), peft_config=lora)
    trainer.train()
    trainer.model.save_pretrained(folder / "sft/last")
    setup.stamp(folder / "sft/last", "sft", trainer.state.global_step, None)


def measure(name: str, side: str, budgets: list[float], changes: list[str]) -> Iterator[dict[str, Any]]:
    """Neither side validates while it trains."""
    fixed = [f"data.path={(DATA / name).resolve()}", "evaluate.splits=[validation]", "sft.validation_rows=1"]
    text = recipe_params(RECIPES[name], DATA / name, None, None, [*fixed, "sft.validate_every=1000000", *changes])
    params = Params.model_validate(YAML(typ="safe").load(text))
    with tempfile.TemporaryDirectory() as scratch, chdir(template.ROOT):
        folder, setup = Path(scratch), Setup.open(params)
        (prepared := prepare(open_task(params), params.data, ["validation"])).write(folder / "prepared")
        for epochs in budgets:
            began = time.perf_counter()
            {"reprotune": train_ours, "TRL": train_trl}[side](setup, folder, epochs, name)
            seconds = time.perf_counter() - began
            (folder / "sft/last/hard_rows.json").unlink(missing_ok=True)
            with open_job(params, "evaluate", str(epochs), folder / "checkpoints", folder / "evaluate.log") as job:
                score = score_interval(evaluate(setup, folder / "prepared", folder / "sft/last", job)["validation"])
            device = torch.cuda.get_device_name() if DEVICE == "cuda" else f"cpu, {torch.get_num_threads()} threads"
            yield {
                "name": name,
                "side": side,
                "device": device,
                "dtype": dtype_name(),
                "changes": changes,
                "epochs": epochs,
                "train_rows": prepared.size("train"),
                "seconds": round(seconds, 1),
                **{key: round(value, 3) for key, value in vars(score).items()},
            }


def record(row: dict[str, Any]) -> None:
    """A new point replaces the same one of an earlier run."""
    same = ("name", "side", "device", "dtype", "changes", "epochs")
    with FileLock(Path(tempfile.gettempdir()) / "reprotune-quality.lock"):
        rows = json.loads(RESULTS.read_text()) if RESULTS.exists() else []
        rows = [*(old for old in rows if any(old[key] != row[key] for key in same)), row]
        rows.sort(key=lambda kept: [kept[key] for key in same])
        RESULTS.write_text("[\n" + ",\n".join(f"  {json.dumps(kept)}" for kept in rows) + "\n]\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("side", choices=["reprotune", "TRL"])
    parser.add_argument("epochs", type=float, nargs="+")
    parser.add_argument("-S", dest="changes", action="append", default=[], metavar="NAME=VALUE")
    given = parser.parse_args()
    for row in measure(given.name, given.side, given.epochs, given.changes):
        record(row)
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
