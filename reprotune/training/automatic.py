"""What `auto` comes to in the training params. It depends on the model and the rows, and never on the machine."""

import json
import math
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import TypeVar

from reprotune.chat.tokens import Turn
from reprotune.formats.params import DpoParams, GrpoParams, LoraParams, SftParams
from reprotune.formats.storage import Row
from reprotune.model.setup import Setup
from reprotune.model.source import ADAPTER_CONFIG, is_whole

Options = TypeVar("Options", SftParams, DpoParams, GrpoParams)
# The rates for LoRA with this alpha on a model of this width. docs/training.md gives the rule.
_RATES, _WIDTH, _ALPHA = {SftParams: 1.5e-3, DpoParams: 1e-4, GrpoParams: 1e-4}, 576, 32
_FAR = 2.5  # times the rule's rate


def learning_rate(kind: type[Options], setup: Setup, weights: Path | None) -> float:
    """`weights` are those that the stage starts from. Without any, `lora.*` decides what trains."""
    width = setup.source.config().get_text_config().hidden_size
    alpha = _alpha(setup.params.lora, weights)
    rate = _RATES[kind] * (_WIDTH / width) ** 0.75 * (math.sqrt(_ALPHA / alpha) if alpha else 0.1)
    return float(f"{min(rate, 2 * _RATES[kind]):.2g}")


def _alpha(lora: LoraParams, weights: Path | None) -> float | None:
    """None where all weights train."""
    if weights and is_whole(weights):
        return None
    if weights and (weights / ADAPTER_CONFIG).is_file():
        return float(json.loads((weights / ADAPTER_CONFIG).read_text("utf-8")).get("lora_alpha", _ALPHA))
    return lora.alpha if lora.rank else None


def with_rate(options: Options, setup: Setup, weights: Path | None) -> Options:
    """Prints what it chose, or that the given rate is far above what suits this model."""
    name, rate = type(options).__name__.removesuffix("Params").lower(), learning_rate(type(options), setup, weights)
    if options.lr == "auto":
        print(f"{name}.lr is auto, which is {rate:g} for this model.")
        return options.model_copy(update={"lr": rate})
    if options.lr > _FAR * rate:
        print(
            f"{name}.lr is {options.lr:g}, and auto would be {rate:g} for this model. If training diverges, use auto."
        )
    return options


def for_rows(options: SftParams, train: Sequence[Sequence[Turn]], validation_rows: int) -> SftParams:
    """Prints what it chose. Nothing here depends on the run's length, so that a longer run can resume a shorter one."""
    chosen: Row = {}
    if options.epochs == "auto":
        chosen["epochs"] = round(min(max(math.sqrt(6000 / len(train)), 1), 4) * 2) / 2
    if options.batch_size == "auto":
        chosen["batch_size"] = _batch_size(train)
    if options.validate_every == "auto":  # scoring a row costs half of training on it, so this adds a twentieth
        chosen["validate_every"] = math.ceil(10 * validation_rows / chosen.get("batch_size", options.batch_size))
    if shown := [f"{name} {value:g}" for name, value in chosen.items() if name != "epochs" or options.steps is None]:
        print(f"For {len(train)} rows, SFT takes {', '.join(shown)}.")
    return options.model_copy(update=chosen)


def _batch_size(train: Sequence[Sequence[Turn]]) -> int:
    """The smallest that keeps the processor busy and the shared prefix a small part of a step."""
    sample = [row[-1] for row in train[:200]]
    columns = zip(*(turn.prompt for turn in sample), strict=False)
    shared = len(list(takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
    own = fmean(len(turn.prompt) + len(turn.reply) for turn in sample) - shared
    wanted = max(max(256, 4 * shared) / own, len(train) / 500)
    most = math.floor(math.log2(len(train) / 24))  # so that an epoch has enough steps
    return 2 ** max(min(math.ceil(math.log2(wanted)), most, 6), 2)
