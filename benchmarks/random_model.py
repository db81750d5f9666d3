"""`python -m benchmarks.random_model SHAPE TOKENIZER FOLDER`: random weights in a real shape, for BENCH_MODEL."""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.workloads import DEVICE

_FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "0.5B": ("qwen2", (24, 896, 4864, 14, 2), {"vocab_size": 151936, "tie_word_embeddings": True}),  # Qwen2.5-0.5B
    "8B": ("llama", (32, 4096, 14336, 32, 8), {"vocab_size": 128256}),  # Llama-3.1-8B
}

if __name__ == "__main__":
    shape, source, folder = sys.argv[1:]
    kind, sizes, extra = SHAPES[shape]
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = AutoConfig.for_model(kind, **dict(zip(_FIELDS, sizes, strict=True)), **extra, **ids)
    with torch.device(DEVICE):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
