"""Time one side of one workload in a process of its own, so that its peak memory is its own."""

import json
import os
import resource
import subprocess
import sys
import time
from dataclasses import replace
from importlib import import_module
from itertools import pairwise
from statistics import fmean
from typing import Any

_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "TRANSFORMERS_VERBOSITY": "error"}


def measure(side: str, name: str, warm_up: int, steps: int, settings: Any = None, rows: int = 0) -> dict[str, Any]:
    """Mean seconds per step after `warm_up` steps, and peak megabytes. `rows` overrides the workload's step size."""
    job = json.dumps([side, name, warm_up, steps, settings or {}, rows])
    command = [sys.executable, "-m", __name__, job]
    done = subprocess.run(command, env=os.environ | _QUIET, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"{side} failed on {name}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def _work(side: str, name: str, warm_up: int, steps: int, settings: dict[str, Any], rows: int) -> dict[str, Any]:
    import torch

    from benchmarks.workloads import DEVICE, WORKLOADS

    times = []

    def tick() -> None:
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter())

    work = replace(WORKLOADS[name], rows=rows or WORKLOADS[name].rows)
    import_module(f"benchmarks.{side}").run(work, warm_up + steps, tick, settings)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "device": torch.cuda.get_device_name() if DEVICE == "cuda" else f"cpu, {torch.get_num_threads()} threads",
        "seconds": round(fmean(after - before for before, after in pairwise(times[warm_up:])), 3),
        "mb": round((torch.cuda.max_memory_allocated() if DEVICE == "cuda" else resident) / 2**20),
    }


if __name__ == "__main__":
    print(json.dumps(_work(*json.loads(sys.argv[1]))))
