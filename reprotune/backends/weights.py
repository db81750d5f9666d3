"""A model's adapter, and the files that its weights are kept in. All back ends write the same ones."""

import errno
import warnings
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from reprotune import UserError
from reprotune.formats.storage import write_json
from reprotune.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source, loading

State = dict[str, torch.Tensor]


def attach(model: Any, config: LoraConfig, source: Source, seed: int) -> Any:
    config.base_model_name_or_path, config.revision = source.location, source.commit
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(), loading("the LoRA settings"):
        warnings.filterwarnings("ignore", "fan_in_fan_out")
        torch.manual_seed(seed)
        return get_peft_model(model, config)


def save_whole(model: Any, folder: Path, state: State | None = None) -> None:
    """`state` holds the weights of a model that is sharded."""
    try:
        model.save_pretrained(folder, state_dict=state)
    except SafetensorError as error:  # it hides the system's error in a text
        raise OSError(errno.ENOSPC if "os error 28" in str(error) else errno.EIO, str(error), str(folder)) from None


def load_whole(model: Any, folder: Path) -> None:
    """Through the model's own class, which knows how its files name, tie and shard the weights."""
    model.load_state_dict(type(model).from_pretrained(folder, dtype=model.dtype).state_dict())


def adapter_weights(model: Any, state: State | None = None) -> State:
    return get_peft_model_state_dict(model, state, save_embedding_layers=False)


def save_adapter(model: Any, folder: Path, state: State | None = None) -> None:
    write_adapter(model.peft_config["default"], adapter_weights(model, state), folder)


def write_adapter(config: LoraConfig, weights: State, folder: Path) -> None:
    """PEFT's two files. Its own writer lists target modules in an order that changes from run to run."""
    settings = config.to_dict() | {"inference_mode": True}
    write_json(
        folder / ADAPTER_CONFIG, {key: sorted(v) if isinstance(v, set) else v for key, v in sorted(settings.items())}
    )
    tensors = {name: weight.contiguous() for name, weight in weights.items()}
    (folder / ADAPTER_WEIGHTS).write_bytes(save(tensors, {"format": "pt"}))


def load_adapter(model: Any, folder: Path) -> None:
    try:
        weights = load_file(folder / ADAPTER_WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise UserError(f"Cannot read {folder / ADAPTER_WEIGHTS}: {error}. Restore it, or train it again.") from None
    if odd := misfit(model, weights):
        raise UserError(f"The adapter in {folder} does not fit the base model, at {odd}. Check model.name.")
    set_peft_model_state_dict(model, weights)


def misfit(model: Any, weights: State) -> str | None:
    """A tensor without a place, or a place without a tensor: PEFT alone would only warn."""
    frozen = {name for name in weights if ".base_layer." in name} & set(model.state_dict())  # PEFT saves embeddings
    given = {(name, weight.shape) for name, weight in weights.items() if name not in frozen}
    odd = given ^ {(name, weight.shape) for name, weight in adapter_weights(model).items()}
    return min(odd)[0] if odd else None
