"""The one place where messages become token ids, for SFT, rollouts, evaluation and prediction alike."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, TypeVar

from jinja2 import TemplateError

from reprotune import UserError
from reprotune.formats.examples import Message, is_demonstration
from reprotune.formats.params import ModelParams
from reprotune.formats.storage import digest
from reprotune.model import tools
from reprotune.model.source import Source, loading

T = TypeVar("T")
# For base models, whose chat tokens are missing or untrained. `model.chat_template: plain` selects it.
PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"
)
# Some templates print today's date, which would give the same run other prompts tomorrow.
_TODAY, _TEMPLATE_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""), date(2025, 1, 1)


@dataclass(frozen=True)
class Turn:
    """What the model saw and what it is to say, terminator included."""

    prompt: Sequence[int]
    reply: Sequence[int]


class Chat:
    def __init__(self, tokenizer: Any, template_args: dict[str, Any], max_tokens: int) -> None:
        self.tokenizer, self.template_args, self.max_tokens = tokenizer, template_args, max_tokens
        tokenizer.chat_template = _TODAY.sub(
            lambda call: repr(_TEMPLATE_DATE.strftime(call[2])), tokenizer.get_chat_template()
        )
        self._encode_known = lru_cache(1024)(self._encode_piece)

    @classmethod
    def open(cls, source: Source, model: ModelParams, tokenizer_folder: Path | None = None) -> "Chat":
        from transformers import AutoConfig, AutoTokenizer

        with loading(f"the tokenizer of {source.location}"):
            tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder or source.location, **source.options)
            config = AutoConfig.from_pretrained(source.location, **source.options).get_text_config()
        if model.chat_template:
            if model.chat_template != "plain" and "messages" not in model.chat_template:
                raise UserError("model.chat_template must be `plain` or the text of a Jinja template over `messages`.")
            tokenizer.chat_template = PLAIN_TEMPLATE if model.chat_template == "plain" else model.chat_template
        if not tokenizer.chat_template:
            raise UserError(
                f"{source.location} has no chat template. Set model.chat_template to `plain`, or to your own."
            )
        for name in model.template_args:
            if name not in tokenizer.get_chat_template():
                raise UserError(f"model.template_args: the chat template does not use `{name}`. Remove it or mend it.")
        context = getattr(config, "max_position_embeddings", None) or model.max_tokens
        return cls(tokenizer, model.template_args, min(model.max_tokens, context))

    def fingerprint(self) -> str:
        """Changes whenever the same messages would give other ids."""
        return digest([self.tokenizer.get_chat_template(), self.template_args, self.tokenizer.get_vocab()])

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        return self._encode(self._render(messages, generation_prompt=True))

    def turns(self, messages: Sequence[Message]) -> list[Turn]:
        """Each assistant turn behind the prompt that sampling would use, even where a template rewrites history."""
        ends = [index for index, message in enumerate(messages) if index and is_demonstration(message)]
        return [self._turn(messages[:end], messages[end]) for end in ends]

    def text(self, reply: Sequence[int]) -> str:
        """A sampled reply without its terminator. Other special tokens stay: a reward should see what was said."""
        shown = reply[:-1] if reply and reply[-1] in self.stop_tokens else reply
        return str(self.tokenizer.decode(shown, clean_up_tokenization_spaces=False))

    def message(self, history: Sequence[Message], prompt: Sequence[int], reply: Sequence[int]) -> Message:
        """A sampled reply, with its tool calls where tools were on offer. A broken call stays text, and is marked."""
        message = {"role": "assistant", "content": self.text(reply)}
        if not (offered := history[0].get("tools")):
            return message
        try:
            return message | self._tool_syntax.read(message["content"], prompt, offered)
        except ValueError:
            return message | {"malformed": True}

    @cached_property
    def _tool_syntax(self) -> tools.Syntax:
        return tools.syntax_of(self._apply, self.tokenizer, self.tokenizer.convert_ids_to_tokens(self.terminator))

    @cached_property
    def terminator(self) -> int:
        """The special token with which the template ends an assistant turn, which is not always the end-of-text one."""
        mark = "<the reply>"
        closed = self._render([{"role": "user", "content": "?"}, {"role": "assistant", "content": mark}], False)
        special = {index for index, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        after = self._encode_piece(closed.rpartition(mark)[2])
        found = next((token for token in after if token in special), self.tokenizer.eos_token_id)
        if found is None:
            raise UserError("The tokenizer has no end token, so no reply could stop. Give it an eos_token.")
        return int(found)

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        return frozenset({self.terminator, self.tokenizer.eos_token_id} - {None})

    def _turn(self, history: Sequence[Message], answer: Message) -> Turn:
        opening = self._render(history, generation_prompt=True)
        closed = self._render([*history, answer], generation_prompt=False)
        end = self.tokenizer.convert_ids_to_tokens(self.terminator)
        body, ended, _ = closed.removeprefix(opening).rpartition(end)
        reply = body if ended and closed.startswith(opening) else tools.written(answer)
        prompt, whole = self._encode(opening), self._encode(opening + reply)
        # Encoded alone, a reply may gain a leading space. Encoded in place, it may merge with the prompt's last token.
        tokens = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self._encode(reply)
        return Turn(prompt, [*tokens, self.terminator])

    def _render(self, messages: Sequence[Message], generation_prompt: bool) -> str:
        if messages[0].get("tools") or any(message.get("tool_calls") for message in messages):
            messages = self._tool_syntax.for_template(messages)
        return self._apply(messages, generation_prompt)

    def _apply(self, messages: Sequence[Message], generation_prompt: bool) -> str:
        first = {key: value for key, value in messages[0].items() if key != "tools"}
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    [first, *messages[1:]],
                    tools=messages[0].get("tools"),
                    tokenize=False,
                    add_generation_prompt=generation_prompt,
                    strftime_now=_TEMPLATE_DATE.strftime,  # for a format that is no literal
                    **self.template_args,
                )
            )
        except TemplateError as error:
            raise UserError(f"The chat template failed: {error}. Set model.chat_template to one that fits.") from None

    def _encode(self, text: str) -> list[int]:
        """Message by message where that gives the same ids, since each turn repeats all the ones before it."""
        pieces = self._seam.split(text) if self._seam else [text]
        return [token for piece in pieces for token in self._encode_known(piece)]

    @cached_property
    def _seam(self) -> re.Pattern[str] | None:
        """The place before a terminator. Tokenizers cut there first, unless that token looks at the text around it."""
        end = self.tokenizer.added_tokens_decoder.get(self.terminator)
        if not end or end.lstrip or end.normalized or end.single_word:
            return None
        return re.compile(f"(?={re.escape(end.content)})")

    def _encode_piece(self, text: str) -> list[int]:
        # The template has written any start token already.
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def fitting(self, rows: Sequence[T], length: Callable[[T], int], allowed: float, what: str) -> list[T]:
        """Leave out the rows that are too long: cutting them would cut the answer. Losing too many is an error."""
        lengths = [length(row) for row in rows]
        kept = [row for row, tokens in zip(rows, lengths, strict=True) if tokens <= self.max_tokens]
        if lost := len(rows) - len(kept):
            fact = f"{lost} of {len(rows)} {what} need more than {self.max_tokens} tokens (at most {max(lengths)})"
            if lost > allowed * len(rows):
                raise UserError(
                    f"{fact}. Raise model.max_tokens as far as the model allows, shorten them, "
                    "or accept the loss with model.max_too_long."
                )
            print(f"{fact} and are left out.")
        return kept
