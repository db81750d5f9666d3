"""A run's model, and the manifest that ties a trained adapter to it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

from reprotune import UserError
from reprotune.chat.template import PLAIN_TEMPLATE
from reprotune.chat.tokens import Chat
from reprotune.formats.examples import Example
from reprotune.formats.params import ModelParams, Params
from reprotune.formats.storage import Row, read_versioned, write_versioned
from reprotune.formats.versions import Versions, installed
from reprotune.model.source import MANIFEST, ModelSpec, Source, loading, resolve

_ORIGIN = {"base": "base model", "quantize": "model.quantize", "template": "chat template or tokenizer"}


@dataclass(frozen=True)
class Setup:
    params: Params
    source: Source
    chat: Chat

    @classmethod
    def open(cls, params: Params) -> "Setup":
        source = resolve(params.model)
        return cls(params, source, open_chat(source, params.model))

    def spec(self, adapter: Path | None = None) -> ModelSpec:
        """The model with these trained weights. Without any, it is the model that training starts from."""
        return ModelSpec.of(self.params.model, self.source, adapter or self.source.adapter, self.params.backend)

    def following(self, adapter: Path) -> "Setup":
        """The setup for trained weights, once they are verified. They keep the tool format that they have learned."""
        json_tools_only = self.verify(adapter).get("json_tools_only", True)  # release 0.5.0 knew no other
        if json_tools_only == self.chat.json_tools_only:
            return self
        return replace(self, chat=open_chat(self.source, self.params.model, json_tools_only=json_tools_only))

    @cached_property
    def origin(self) -> Row:
        """The base model, quantisation, template and back end that an adapter is trained with."""
        weights = {"base": self.source.identity(), "quantize": self.params.model.quantize}
        return {**weights, "template": self.chat.fingerprint(), "backend": self.params.backend}

    def sized(self, train: Iterable[Example]) -> "Setup":
        """Pick each `max_new_tokens` of 0 from the answers' length. Too low a limit would teach GRPO to be brief."""
        sections: Row = {"grpo": self.params.grpo, "evaluate": self.params.evaluate}
        if not (unset := [name for name, section in sections.items() if not section.max_new_tokens]):
            return self
        answered = islice((row.messages for row in train if row.answer and row.demonstrates), 1000)
        by_length = sorted(answered, key=lambda messages: len(str(messages[-1]).encode()))
        # Only a few answers are tokenised: those at the 98th percentile by bytes, and just below it.
        longest = reversed(by_length[: len(by_length) * 98 // 100 + 1])
        lengths = (len(turn.reply) for messages in longest for turn in self.chat.expressible_turns(messages)[-1:])
        limit = min(max(96, max(islice(lengths, 4), default=0) * 5 // 4), self.chat.max_tokens // 2)
        changed = {name: sections[name].model_copy(update={"max_new_tokens": limit}) for name in unset}
        return replace(self, params=self.params.model_copy(update=changed))

    def stamp(self, adapter: Path, stage: str, step: int, remote: str | None) -> None:
        """`remote` is where a hosted back end keeps the same weights."""
        facts = {"json_tools_only": self.chat.json_tools_only, "remote": remote, "stage": stage, "step": step}
        write_versioned(adapter / MANIFEST, self.origin | facts | {"versions": installed()})

    def verify(self, adapter: Path) -> Row:
        """The adapter's manifest, if it was trained on this base model and template."""
        manifest = read_versioned(adapter / MANIFEST)
        for key, what in _ORIGIN.items():
            if manifest.get(key) != self.origin[key]:
                raise UserError(
                    f"{adapter} was trained with another {what}: {manifest.get(key)}, "
                    f"and params now give {self.origin[key]}. "
                    "Set model.* back (pin model.revision if the Hub's has moved), "
                    "or train again with `dvc repro -f sft`."
                )
        return manifest


def trained_with(weights: Path | None) -> Versions:
    """The versions of the libraries that made these weights. Release 0.6.0 and earlier did not record them."""
    return dict(read_versioned(weights / MANIFEST).get("versions", {})) if weights else {}


def open_chat(source: Source, model: ModelParams, folder: Path | None = None, json_tools_only: bool = False) -> Chat:
    """`folder` holds a tokenizer to use in place of the base model's."""
    with loading(f"the tokenizer of {source.location}"):
        tokenizer, config = source.tokenizer(folder), source.config().get_text_config()
        declared = source.generation_settings().get("eos_token_id", getattr(config, "eos_token_id", None))
    if model.chat_template:
        if model.chat_template != "plain" and "messages" not in model.chat_template:
            raise UserError("model.chat_template must be `plain` or the text of a Jinja template over `messages`.")
        tokenizer.chat_template = PLAIN_TEMPLATE if model.chat_template == "plain" else model.chat_template
        tokenizer.response_template = None  # it describes the template that was replaced
    if not tokenizer.chat_template:
        raise UserError(f"{source.location} has no chat template. Set model.chat_template to `plain`, or to your own.")
    for name in model.template_args:
        if name not in tokenizer.get_chat_template():
            raise UserError(f"model.template_args: the chat template does not use `{name}`. Remove it or fix it.")
    context = getattr(config, "max_position_embeddings", None) or model.max_tokens
    stop_ids = tokenizer.added_tokens_decoder.keys() & (declared if isinstance(declared, list) else [declared])
    max_tokens = min(model.max_tokens, context)
    return Chat(tokenizer, model.template_args, max_tokens, stop_ids, json_tools_only, model.thinking_tokens)
