"""TRL's side of the benchmark."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from benchmarks.peer_rollouts import play
from benchmarks.workloads import ALPHA, DEVICE, LR, MODEL, RANK, Workload, examples
from reprotune.tasks.memory_routing import MemoryRouting


def run(work: Workload, steps: int, tick: Callable[[], None], settings: dict[str, Any]) -> None:
    """Train for `steps`, calling `tick` before the first step and after each."""

    class Clock(TrainerCallback):
        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            tick()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            tick()

    if settings["tune_heap"]:
        from reprotune.backends.local.heap import tune_heap

        tune_heap()
    precision = settings["precision"]
    dtype = torch.float32 if precision == "fp32 weights, autocast" else torch.bfloat16
    base = AutoModelForCausalLM.from_pretrained(MODEL, dtype=dtype, attn_implementation=settings["attention"])
    lora = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(base, lora, autocast_adapter_dtype=precision != "bf16 weights and adapter")
    sequences = work.rows * max(1, work.group_size)
    micro_batch = min(settings["micro_batch"], sequences)
    shared = {
        "output_dir": tempfile.mkdtemp(),
        "max_steps": steps,
        "learning_rate": LR,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": sequences // micro_batch,
        "gradient_checkpointing": settings["checkpointing"],
        "bf16": precision.endswith("autocast"),
        "use_cpu": DEVICE == "cpu",
        "train_sampling_strategy": "sequential",
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    rows = examples(work, work.rows * steps)
    parts = {"processing_class": AutoTokenizer.from_pretrained(MODEL), "callbacks": [Clock()]}
    if work.routing:
        data = Dataset.from_list([{"prompt": str(number)} for number in range(len(rows))])
        config = GRPOConfig(num_generations=work.group_size, shuffle_dataset=False, **shared)
        parts |= {"rollout_func": partial(play, work, rows, settings), "reward_funcs": lambda score, **_: score}
        GRPOTrainer(model, args=config, train_dataset=data, **parts).train()
    elif work.group_size:
        data = Dataset.from_list([{"prompt": row.prompt, "gold": row.facts["labels"]} for row in rows])
        config = GRPOConfig(
            num_generations=work.group_size,
            max_completion_length=work.new_tokens,
            generation_kwargs={"min_new_tokens": work.new_tokens},
            shuffle_dataset=False,
            **shared,
        )
        GRPOTrainer(model, reward_funcs=_reward, args=config, train_dataset=data, **parts).train()
    else:
        data = Dataset.from_list([{"prompt": row.prompt, "completion": row.messages[-1:]} for row in rows])
        config = SFTConfig(max_length=None, **shared)
        SFTTrainer(model, args=config, train_dataset=data, **parts).train()


def _reward(completions: list[Any], gold: list[list[str]], **_: Any) -> list[float | None]:
    pairs = zip(completions, gold, strict=True)
    return [MemoryRouting().grade_reply(reply[0]["content"], frozenset(labels)).reward for reply, labels in pairs]
