"""`python -m benchmarks.estimates`: `reprotune check`'s memory estimate beside the peaks in `results.json`."""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path

from benchmarks.__main__ import RESULTS
from benchmarks.ours import setup_for
from benchmarks.random_model import save
from benchmarks.workloads import DEFAULT_MODEL, DEVICE, TASKS, WORKLOADS, examples
from reprotune.backends.loading import adapted_skeleton
from reprotune.backends.local.estimate import peak_bytes
from reprotune.formats.params import GrpoParams, SftParams
from reprotune.training.grpo import grpo_training
from reprotune.training.sft import demonstrations, sft_training


def estimate(row: dict) -> int:
    """In megabytes, for the rows of the warm-up and the timed steps."""
    work, setup = WORKLOADS[row["name"]], setup_for(row["dtype"])
    rows = examples(work, row["rows"] * sum(work.cpu_steps))
    grpo = GrpoParams(prompts_per_step=row["rows"], max_new_tokens=work.new_tokens)
    params = setup.params.model_copy(update={"sft": SftParams(batch_size=row["rows"]), "grpo": grpo})
    if work.kind == "sft":
        training = sft_training(replace(setup, params=params), demonstrations(setup, rows, "rows"))
    else:
        training = grpo_training(replace(setup, params=params), TASKS[work.data], rows)
    return peak_bytes(adapted_skeleton(setup.spec(), params.lora), setup.spec(), params.runtime, training) // 2**20


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for row in json.loads(RESULTS.read_text()):
            if WORKLOADS[row["name"]].kind not in ("sft", "grpo") or row["device"].startswith("cpu") != (
                DEVICE == "cpu"
            ):
                continue
            name, folder = row["model"], Path(scratch, row["model"])
            if name.startswith("random-") and not folder.exists():
                save(name.removeprefix("random-"), str(folder))
            os.environ["BENCH_MODEL"] = str(folder if folder.exists() else Path(DEFAULT_MODEL).with_name(name))
            found = estimate(row)
            print(name, row["dtype"], row["name"], f"{found} MB, and {row['ours_mb']} measured", sep=", ")


if __name__ == "__main__":
    main()
