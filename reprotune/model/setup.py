"""A run's model, and the manifest that ties a trained adapter to it."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from reprotune import UserError
from reprotune.formats.params import Params
from reprotune.formats.storage import Row, read_versioned, write_versioned
from reprotune.model.chat import Chat
from reprotune.model.source import Source, resolve

MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Setup:
    params: Params
    source: Source
    chat: Chat

    @classmethod
    def open(cls, params: Params) -> "Setup":
        source = resolve(params.model)
        return cls(params, source, Chat.open(source, params.model))

    @cached_property
    def origin(self) -> Row:
        """What an adapter's weights mean nothing without."""
        return {"base": self.source.identity(), "template": self.chat.fingerprint(), "backend": self.params.backend}

    def stamp(self, adapter: Path, stage: str, step: int) -> None:
        """`remote` is where a hosted back end keeps the same weights."""
        write_versioned(adapter / MANIFEST, {**self.origin, "remote": None, "stage": stage, "step": step})

    def verify(self, adapter: Path) -> Row:
        """The adapter's manifest, if it was trained on this base model and template."""
        manifest = read_versioned(adapter / MANIFEST)
        for key, what in (("base", "base model"), ("template", "chat template or tokenizer")):
            if manifest[key] != self.origin[key]:
                raise UserError(
                    f"{adapter} was trained with another {what}: {manifest[key]}, "
                    f"and params now give {self.origin[key]}. "
                    "Set model.* back (pin model.revision if the Hub's has moved), "
                    "or train again with `dvc repro -f sft`."
                )
        return manifest
