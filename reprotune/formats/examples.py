"""Prepared examples: what `preprocess` writes and every later stage reads."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from reprotune.formats.storage import read_versioned

Message = dict[str, Any]
Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")


@dataclass(frozen=True)
class Example:
    """A conversation whose assistant turns, if it has any, are SFT's demonstration.

    `facts` is what the task needs for scoring and never reaches the model. `id` is a hash of the prompt.
    """

    messages: list[Message]
    facts: dict[str, Any] = field(default_factory=dict)
    id: str = ""

    @property
    def prompt(self) -> list[Message]:
        """The messages without the final answer."""
        return self.messages[:-1] if self.messages[-1]["role"] == "assistant" else self.messages

    @property
    def answer(self) -> str:
        return last_said(self.messages[-1:], "assistant")


def last_said(messages: list[Message], role: str) -> str:
    return next((str(message["content"]) for message in reversed(messages) if message["role"] == role), "")


def read_split(prepared: Path, split: Split) -> list[Example]:
    """A split's examples, ordered by id, so that any leading slice is an unbiased sample."""
    read_versioned(prepared / "manifest.json")
    with (prepared / f"{split}.jsonl").open(encoding="utf-8") as lines:
        return [Example(**json.loads(line)) for line in lines]
