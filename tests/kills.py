"""`python -m tests.kills KILLS [PER_RUN [AT_ONCE]]`: kill `dvc repro` at random moments, and compare what comes of it.

Every file under data, models and metrics must end with the bytes of an unbroken run.
"""

import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.projects import Project, stages_run

# Training and checkpointing fill most of the run, so that most kills land there.
LONG = {
    "lora": {"dropout": 0.1},
    "sft": {"steps": 200, "validate_every": 20, "patience": None},
    "grpo": {"steps": 60, "validate_every": 8, "kl_weight": 0.05, "refill_rounds": 1},
    "runtime": {"checkpoint_steps": 2},
}
SIGNALS = [signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT]


def kill(process, number):
    """The whole process group, as a terminal or a scheduler would. Returns what it printed."""
    os.killpg(process.pid, number)
    return process.communicate(timeout=120)[0]


def broken_run(project, kills, seconds, draw):
    """Kill the run up to `kills` times and then let it end. Returns the signal and the stage of each kill."""
    landed = []
    for _ in range(kills):
        process, number = project.start("dvc repro"), draw.choice(SIGNALS)
        try:
            output = process.communicate(timeout=draw.uniform(0, seconds / kills))[0]
        except subprocess.TimeoutExpired:
            landed.append((number.name, ["dvc", *stages_run(kill(process, number))][-1]))
        else:
            assert process.returncode == 0, output
    output = project.run("dvc repro")
    return landed, re.findall(r"\S+: resuming at \d+", output)


def differences(project, expected):
    found = project.results()
    return sorted(name for name in found.keys() | expected.keys() if found.get(name) != expected.get(name))


def main(kills=50, per_run=1, at_once=2):
    with tempfile.TemporaryDirectory() as scratch:
        start = Project.create(Path(scratch) / "start", **LONG)
        unbroken, began = start.copy(Path(scratch) / "unbroken"), time.monotonic()
        unbroken.run("dvc repro")
        seconds, expected = time.monotonic() - began, unbroken.results()
        print(f"An unbroken run takes {seconds:.0f} s.", flush=True)

        def trial(seed):
            project = start.copy(Path(scratch) / str(seed))
            landed, resumed = broken_run(project, per_run, seconds, random.Random(seed))
            wrong = differences(project, expected)
            print(f"{seed}: {landed} {resumed} {wrong or 'same bytes'}", flush=True)
            return len(landed), bool(wrong)

        landed = failed = runs = 0
        with ThreadPoolExecutor(at_once) as pool:
            while landed < kills:  # a run may end before its kill comes
                seeds = range(runs, runs := runs + -(-(kills - landed) // per_run))
                for count, wrong in pool.map(trial, seeds):
                    landed, failed = landed + count, failed + wrong
    print(f"{landed} kills in {runs} runs, of which {failed} ended with other bytes.")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
