"""How tools and their calls are written: as the model's own template does, or else as `<tool_call>` JSON."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

from reprotune import UserError
from reprotune.formats.examples import Message, calls_of, tool_call
from reprotune.formats.storage import Row

Render = Callable[[Sequence[Message], bool], str]
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_HOW = f'To use a tool, write {_OPEN}{{"name": "TOOL", "arguments": {{...}}}}{_CLOSE}. The tools are:'


def _no_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_JSON = json.JSONDecoder(parse_constant=_no_constant)


@dataclass(frozen=True)
class Syntax:
    """A call is JSON between `opening` and `closing`, with its arguments under `key`.

    An `own` syntax is the template's. It may have a `parser`: the tokenizer, where that knows how to read replies.
    """

    opening: str = _OPEN
    closing: str = _CLOSE
    key: str = "arguments"
    own: bool = False
    parser: Any = None

    def read(self, reply: str, prompt: Sequence[int], offered: list[Row]) -> Message:
        """The reply's `content` and `tool_calls`, if it has any. Raises ValueError for a broken one."""
        try:
            if self.parser:
                found = self.parser.parse_response(reply, prefix=list(prompt), tools=offered)
                calls = [call["function"] for call in found.get("tool_calls") or ()]
                kept = {"content": ""} | {name: text for name, text in found.items() if isinstance(text, str)}
            else:
                content, calls = self._split(reply)
                kept = {"content": content}
            named = [(call["name"], call.get(self.key, {})) for call in calls]
        except (TypeError, KeyError, AttributeError, RecursionError) as error:
            raise ValueError("this is no tool call") from error
        if not all(isinstance(name, str) and isinstance(arguments, dict) for name, arguments in named):
            raise ValueError("a call needs a name and an object of arguments")
        return kept | {"tool_calls": [tool_call(*call) for call in named]} if named else {}

    def _split(self, reply: str) -> tuple[str, list[Any]]:
        """With no `opening`, a reply that starts as JSON is a call."""
        thought, end, rest = reply.rpartition("</think>")  # a call that was only thought of is not made
        content, calls = thought + end, []
        while (self.opening in rest) if self.opening else rest.lstrip().startswith("{"):
            before, _, rest = rest.partition(self.opening) if self.opening else ("", "", rest)
            value, stop = _JSON.raw_decode(rest := rest.lstrip())
            if not (rest := rest[stop:].lstrip()).startswith(self.closing):
                raise ValueError("the call is not closed")
            content, rest = content + before, rest.removeprefix(self.closing)
            calls += value if isinstance(value, list) else [value]
        return (content + rest).strip(), calls

    def for_template(self, messages: Sequence[Message]) -> list[Message]:
        return _numbered(messages) if self.own else _as_text(messages)


def written(message: Message) -> str:
    calls = (json.dumps({"name": name, "arguments": given}, ensure_ascii=False) for name, given in calls_of(message))
    return "\n".join(filter(None, [message["content"], *(f"{_OPEN}{call}{_CLOSE}" for call in calls)]))


def _as_text(messages: Sequence[Message]) -> list[Message]:
    """For a template that knows no tools. Results are the user's to tell, and a run of them is one message."""
    plain: list[Message] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        if before.get("role") == message["role"] == "tool":
            plain[-1]["content"] += f"\n{message['content']}"
        else:
            plain.append({"role": message["role"].replace("tool", "user"), "content": written(message)})
    if offered := messages[0].get("tools"):
        listing = "\n".join([_HOW, *(json.dumps(tool["function"], ensure_ascii=False) for tool in offered)])
        is_system = plain[0]["role"] == "system"
        plain[0]["content"] = "\n\n".join([listing, plain[0]["content"]][:: -1 if is_system else 1])
    return plain


def _numbered(messages: Sequence[Message]) -> list[Message]:
    """Some templates want each call and its result to share an id, of nine letters and digits."""
    ids, numbered = (f"call{number:05d}" for number in count()), []
    waiting: list[Message] = []
    for message in messages:
        extra: Message = {}
        if message.get("tool_calls"):
            extra["tool_calls"] = [call | {"id": next(ids)} for call in message["tool_calls"]]
            waiting = list(extra["tool_calls"])
        elif message["role"] == "tool" and waiting:
            call = waiting.pop(0)
            extra = {"tool_call_id": call["id"], "name": call["function"]["name"]}
        numbered.append(message | extra)
    return numbered


def syntax_of(render: Render, tokenizer: Any, terminator: str) -> Syntax:
    """The template's own, if it shows tools and results, and a call that it writes can be read back."""
    name, arguments, result = "find_room", {"city": "Oslo", "nights": 3}, "room 407"
    kinds = {"city": {"type": "string", "description": "Where."}, "nights": {"type": "integer", "description": "Many."}}
    described = {"name": name, "description": "Find one.", "parameters": {"type": "object", "properties": kinds}}
    offered = [{"type": "function", "function": described}]
    call = {"role": "assistant", "content": "", "tool_calls": [tool_call(name, arguments)]}
    talk = _numbered([{"role": "user", "content": "?", "tools": offered}, call, {"role": "tool", "content": result}])
    try:
        asked, called, answered = render(talk[:1], True), render(talk[:2], False), render(talk, True)
        reply, ended, _ = called.removeprefix(asked).rpartition(terminator)
        if not (name in asked and called.startswith(asked) and ended and result in answered):
            return Syntax()
        has_parser = getattr(tokenizer, "response_template", None)
        own = Syntax(own=True, parser=tokenizer) if has_parser else _json_syntax(reply, arguments)
        read = own.read(reply, tokenizer.encode(asked, add_special_tokens=False), offered)
        return own if calls_of(read) == [(name, arguments)] else Syntax()
    except (UserError, ValueError, TypeError):  # templates fail in their own ways on messages that they do not know
        return Syntax()


def _json_syntax(reply: str, arguments: Row) -> Syntax:
    reply = reply.rpartition("</think>")[2]
    call, stop = _JSON.raw_decode(reply, start := reply.index("{"))
    [key] = [key for key, value in call.items() if value == arguments]
    opening, closing = reply[:start].strip(), reply[stop:].strip()
    if opening.endswith("[") and closing.startswith("]"):  # a list of calls
        opening, closing = opening[:-1].strip(), closing[1:].strip()
    return Syntax(opening, closing, key, own=True)
