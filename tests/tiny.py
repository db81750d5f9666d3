"""Real, tiny, random models with a tokenizer of their own, so that tests download nothing."""

import json
from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from reprotune.tasks.memory_routing import CATEGORIES, SYSTEM

ROOT = Path(__file__).parent.parent
SAMPLE = ROOT / "data" / "sample.jsonl"
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_SHAPE |= {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 2048}
SHAPES = {
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
}


def records(count):
    return [json.loads(line) for line in SAMPLE.read_text("utf-8").splitlines()[:count]]


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@cache
def _vocabulary():
    """It adds a start token by itself and pads with the end token: the two habits that trip trainers up."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [SYSTEM] * 50 + [turn["content"] for row in records(200) for turn in row["conversation"]]
    special, alphabet = ["<|bos|>", "<|start|>", "<|end|>", "<|eos|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=768 - 12, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(texts, trainer)
    core.add_tokens([label for label in CATEGORIES if label != "none"])  # so that a few steps teach the format
    core.post_processor = processors.TemplateProcessing(single="<|bos|> $A", special_tokens=[("<|bos|>", 0)])
    return core.to_str()


def tokenizer(template=CHATML, eos="<|end|>"):
    core = Tokenizer.from_str(_vocabulary())
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<|bos|>", eos_token=eos, pad_token=eos, chat_template=template
    )


def save_model(folder, kind="llama", template=CHATML, seed=0, **changes):
    ids = {"vocab_size": 768, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 2, "tie_word_embeddings": False}
    config = AutoConfig.for_model(kind, initializer_range=0.1, **ids | SHAPES.get(kind, _SHAPE) | changes)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        model.get_output_embeddings().weight *= 2  # so that an adapter can make a token near certain
        for name, weight in model.named_parameters():
            if weight.ndim == 1 and ("norm" in name or "bias" in name):
                weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder
