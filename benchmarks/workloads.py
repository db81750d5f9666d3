"""What both sides of a benchmark are given: the same model, rows, LoRA and lengths."""

import json
import os
import random
from dataclasses import dataclass
from pathlib import Path

import torch

from reprotune.formats.examples import Example
from reprotune.formats.task_params import RouterParams
from reprotune.tasks.memory_routing import CATEGORIES, MemoryRouting
from reprotune.tasks.router.task import BudgetRouter

MODEL = os.environ.get("BENCH_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
CORPUS = Path(os.environ.get("BENCH_DATA", "../shared/data")) / "memory-routing" / "train.jsonl"
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
RANK, ALPHA, LR = 16, 32, 1e-4
ROUTER = BudgetRouter(RouterParams())


@dataclass(frozen=True)
class Workload:
    """One step takes `rows` rows. GRPO samples exactly `new_tokens` tokens, so that both sides do equal work."""

    rows: int
    group_size: int = 0
    new_tokens: int = 0
    routing: bool = False  # episodes of the budget router, and not rows of memory routing


WORKLOADS = {
    "grpo-long-prompt": Workload(rows=4, group_size=8, new_tokens=32),
    "grpo-multi-turn": Workload(rows=2, group_size=8, new_tokens=2, routing=True),
    "sft-shared-prefix": Workload(rows=16),
}


def action_for(token: int) -> str:
    """An untrained model names no action, so its first token picks one. None of these can exhaust the budget."""
    return ("A", "B", "shed")[token % 3]


def examples(work: Workload, count: int) -> list[Example]:
    """Rows of the public memory-routing corpus or, without it, made-up rows of the same lengths."""
    if work.routing:
        return [ROUTER.example({"scenario": "hard_multi", "seed": seed}) for seed in range(count)]
    draw = random.Random(0)
    if CORPUS.exists():
        records = [json.loads(line) for line in draw.sample(CORPUS.read_text("utf-8").splitlines(), count)]
    else:
        records = [_made_up(draw) for _ in range(count)]
    return [MemoryRouting().example(record) for record in records]


def _made_up(draw: random.Random) -> dict[str, object]:
    words = ["the", "a", "plan", "brand", "team", "launch", "email", "budget", "review", "we", "need", "next", "week"]
    length = max(80, round(draw.gauss(335, 110)))
    return {"conversation": " ".join(draw.choices(words, k=length)), "labels": draw.sample(list(CATEGORIES), 2)}
