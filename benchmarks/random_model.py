"""`python -m benchmarks.random_model SHAPE FOLDER`: random weights in a real shape, made without any download."""

import sys

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.workloads import ACTIONS, DEVICE, ROUTER, WORKLOADS, examples

_FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "0.5B": ("qwen2", (24, 896, 4864, 14, 2), {"vocab_size": 151936, "tie_word_embeddings": True}),  # Qwen2.5-0.5B
    "8B": ("llama", (32, 4096, 14336, 32, 8), {"vocab_size": 128256}),  # Llama-3.1-8B
}
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def own_tokenizer() -> PreTrainedTokenizerFast:
    """Learnt from the workloads' texts, so that a token is about a word or a digit, as in a real one."""
    talks = [row.messages for name in ("sft-shared-prefix", "sft-plain") for row in examples(WORKLOADS[name], 1000)]
    talks += [ROUTER.episode(row, 0).start() for row in examples(WORKLOADS["grpo-multi-turn"], 20)]
    core = Tokenizer(models.BPE())
    pieces = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(pieces), decoders.ByteLevel()
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<|start|>", "<|end|>"]
    trainer = trainers.BpeTrainer(
        vocab_size=16384, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    texts = [message["content"] for talk in talks for message in talk]
    core.train_from_iterator([*texts, *[*ACTIONS, "system", "user", "assistant"] * 100], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|end|>", chat_template=_TEMPLATE
    )


def save(shape: str, folder: str) -> None:
    kind, sizes, extra = SHAPES[shape]
    tokenizer = own_tokenizer()
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    config = AutoConfig.for_model(kind, **dict(zip(_FIELDS, sizes, strict=True)), **extra, **ids)
    with torch.device(DEVICE):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    save(*sys.argv[1:])
