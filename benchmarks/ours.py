"""Our side of the benchmark: the very steps that the `sft` and `grpo` stages take."""

import io
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.workloads import ALPHA, LR, MODEL, RANK, Workload, examples
from reprotune.backends import open_backend
from reprotune.backends.protocol import Adam
from reprotune.formats.params import GrpoParams, LoraParams, ModelParams, Params, SftParams
from reprotune.model.setup import Setup
from reprotune.rollouts import Player
from reprotune.running.progress import Monitor
from reprotune.tasks import open_task
from reprotune.training.grpo import Grpo
from reprotune.training.sft import Sft, demonstrations


def run(work: Workload, steps: int, tick: Callable[[], None], settings: dict[str, Any]) -> None:
    model = ModelParams(path=MODEL) if Path(MODEL).is_dir() else ModelParams(name=MODEL)
    params = Params(model=model, lora=LoraParams(rank=RANK, alpha=ALPHA))
    setup = Setup.open(params)
    backend = open_backend(params, setup.source, None, train=True)
    rows = examples(work.rows * steps)
    if work.group_size:
        backend.freeze_reference()
        setup.chat.stop_tokens = frozenset()
        options = GrpoParams(prompts_per_step=work.rows, group_size=work.group_size, max_new_tokens=work.new_tokens)
        player, monitor = Player(backend, setup.chat, open_task(params.task)), Monitor("", io.StringIO(), None, [])
        method = Grpo(player, options, 0, rows, [], monitor, skip_flat=False)
    else:
        rows = demonstrations(setup, rows, "rows")
        method = Sft(backend, SftParams(batch_size=work.rows), 0, rows, [])
    tick()
    for step in range(steps):
        # Each step gets the rows that the peer's step of the same number gets.
        replace(method, train=rows[step * work.rows : (step + 1) * work.rows]).update(0, Adam(LR, clip_norm=1.0))
        tick()
