"""A stock transformers model with a stock PEFT adapter, on the best device and dtype at hand."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, PeftConfig

from reprotune import UserError
from reprotune.backends.weights import attach, load_adapter
from reprotune.formats.extras import require_extra
from reprotune.formats.params import Params
from reprotune.model.source import Source, is_whole, loading

# At import it warns that it lacks a kernel for a layout that is never used here.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def load_model(params: Params, source: Source, adapter: Path | None, train: bool, placed: bool = True) -> Any:
    """`adapter` may also be a whole trained model. All weights train in float32, and are used in it afterwards.

    One that is not `placed` on its device is left for a trainer to move or shard.
    """
    device = _device(params.runtime.device)
    place = device if placed else None
    if adapter and is_whole(adapter):
        return _whole(replace(source, location=str(adapter), commit=None), torch.float32, place).requires_grad_(train)
    if train and not adapter and params.lora.rank == 0:
        if getattr(model := _whole(source, torch.float32, place), "is_quantized", False):
            raise UserError(f"lora.rank 0 trains all weights, and those of {source.location} are quantised. Raise it.")
        return model.requires_grad_(True)
    dtype = _fastest_dtype(device) if params.model.dtype == "auto" else getattr(torch, params.model.dtype)
    model = _whole(source, dtype, place, bool(params.model.quantize))
    if adapter:
        with loading(f"the adapter in {adapter}"):
            config = PeftConfig.from_pretrained(str(adapter))
        if not isinstance(config, LoraConfig):
            raise UserError(
                f"The adapter in {adapter} is not a LoRA adapter. Merge it into its model, and start there."
            )
        # The saved weights replace whatever these would be, and some initialisers would change the base model.
        config.inference_mode, config.init_lora_weights = False, True
        model = attach(model, config, source, params.seed)
        load_adapter(model, adapter)
    elif train:
        lora = params.lora
        config = LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            lora_dropout=lora.dropout,
            target_modules=lora.targets,
            task_type="CAUSAL_LM",
        )
        names = {f".{name}" for name, _ in model.named_modules()}
        for target in [] if lora.targets == "all-linear" else lora.targets:
            if not any(name.endswith(f".{target}") for name in names):
                layers = sorted({name.rpartition(".")[2] for name, part in model.named_modules() if _is_matrix(part)})
                raise UserError(f"lora.targets: {source.location} has no `{target}`. It has {', '.join(layers)}.")
        model = attach(model, config, source, params.seed)
    return model.eval() if train else model.eval().requires_grad_(False)


def _whole(source: Source, dtype: torch.dtype, device: torch.device | None, quantize: bool = False) -> Any:
    transformers.logging.disable_progress_bar()
    with loading(source.location):
        options = source.options | _quantization(source, dtype, quantize)
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source.location, dtype=dtype, device_map=device, output_loading_info=True, **options
        )
    for layer in model.modules():
        if type(layer).__name__ == "Linear4bit":
            # A checkpoint's own choice may be float16. The layout for a CPU's inference has no backward pass.
            layer.compute_dtype, layer.support_avx512bf16_for_cpu = dtype, False
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"{source.location} has no weights for {missing[0]}. Name a whole causal language model.")
    model.generation_config = transformers.GenerationConfig()
    return model.eval()


def _quantization(source: Source, dtype: torch.dtype, asked: bool) -> dict[str, Any]:
    """A checkpoint that is already quantised is taken as it is."""
    config = transformers.AutoConfig.from_pretrained(source.location, **source.options)
    stored = getattr(config, "quantization_config", None)
    if stored and stored.get("load_in_4bit"):
        require_extra("4bit", f"The 4-bit model {source.location}")
    elif stored and asked:
        raise UserError(f"{source.location} is already quantised in another way. Set model.quantize to null.")
    elif asked:
        how = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
        return {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, **how)}
    return {}


def _is_matrix(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear | transformers.Conv1D)


def _device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    device = torch.device(next(kind for kind in present if present[kind]) if name == "auto" else name)
    if not present[device.type] or (device.index or 0) >= max(1, torch.cuda.device_count()):
        raise UserError(f"runtime.device is {name}, which this machine does not have. Set it to auto.")
    if device.index is not None:
        torch.cuda.set_device(device)
    return device


def _fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it. Emulated, it is slower than float32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    elif device.type == "mps":
        native = torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        native = any(torch.cpu.get_capabilities().get(feature) for feature in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if native else torch.float32
