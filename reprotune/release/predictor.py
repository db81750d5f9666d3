"""Use a release with the prompt and the parser that training used."""

import json
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from queue import SimpleQueue
from threading import Lock
from typing import TYPE_CHECKING, Any, TypeGuard

from reprotune import UserError
from reprotune.backends.protocol import Request, Sampling
from reprotune.chat.constraints import json_of
from reprotune.chat.template import QUESTION
from reprotune.data.conversations import with_tools
from reprotune.data.messages import messages_in, tools_in
from reprotune.episodes.choosing import probabilities
from reprotune.episodes.generation import Generator, Reply
from reprotune.episodes.rollouts import constraint_of
from reprotune.formats.examples import REASONING, Message, calls_of
from reprotune.formats.records import Dropped
from reprotune.formats.storage import Row, seed_of
from reprotune.release.chatting import Call, run_calls
from reprotune.release.opening import Opened
from reprotune.release.tables import beside
from reprotune.tasks import open_task

if TYPE_CHECKING:
    from pandas import DataFrame

Input = str | Mapping[str, Any]


@dataclass(frozen=True)
class Result:
    """`value` is the task's reading of `reply`. `truncated` says that the reply hit the token limit.

    `reasoning` is what a thinking model wrote before its answer, without the markers that `reply` still has.
    A classifier of one label gives the calibrated `probabilities` of all labels, and its own as `confidence`.
    """

    value: Any
    reply: str
    truncated: bool
    reasoning: str | None = None
    confidence: float | None = None
    probabilities: dict[str, float] | None = None


class Predictor:
    def __init__(self, release: str, base: str | None = None, trust_remote_code: bool = False) -> None:
        opened = Opened.of(release, base, trust_remote_code)
        manifest, params = opened.manifest, opened.params
        failures = "; ".join(failure.rstrip(".") for failure in manifest.gate_failures)
        self.gate_warning = f"The release {release} has not passed its gate: {failures}." if failures else None
        self._task, self._chat = open_task(params), opened.chat
        self._sampling = Sampling(params.evaluate.max_new_tokens, self._chat.stop_tokens)
        self._temperature, self._lock = manifest.temperature, Lock()
        self._constraint = constraint_of(self._task, self._chat, params)
        self._sampler = opened.sampler()

    @property
    def columns(self) -> Sequence[str]:
        """The columns that the task looks for in a record."""
        return self._task.columns

    def predict(self, given: "Input | DataFrame") -> Any:
        """The task's answer for one text or record. A DataFrame comes back as a copy, with columns for its answers."""
        if not _is_frame(given):
            return self.predict_many([given])[0].value
        rows = [self.row({}, result) for result in self.predict_each(given)]
        added = {name: [row[name] for row in rows] for name in self.row({}, UserError())}
        named = beside(dict.fromkeys(given.columns), added)
        return given.assign(**{name: values for name, values in named.items() if values is not None})

    def predict_many(self, inputs: "Sequence[Input] | DataFrame", places: Sequence[str] = ()) -> list[Result]:
        """Greedy results in one batch, in order. `places` name the inputs in error messages."""
        prompts = list(map(self._prompt, _listed(inputs, "predict_many")))
        names = places or [f"input {number}" for number in range(1, len(prompts) + 1)]
        for prompt, place in zip(prompts, names, strict=True):
            if isinstance(prompt, UserError):
                raise UserError(f"{place}: {prompt}")
        return self._answer([prompt for prompt in prompts if isinstance(prompt, Reply)])

    def predict_each(self, inputs: "Sequence[Input] | DataFrame") -> list[Result | UserError]:
        """Like `predict_many`, but a bad input gets its error in place of a result, and the rest are answered."""
        prompts = list(map(self._prompt, _listed(inputs, "predict_each")))
        results = iter(self._answer([prompt for prompt in prompts if isinstance(prompt, Reply)]))
        return [next(results) if isinstance(prompt, Reply) else prompt for prompt in prompts]

    def chat(self, messages: str | Sequence[Message], **options: Any) -> Result:
        """The reply to a text, or to messages in OpenAI's form. The options are those of `prepare`."""
        self.run([call := self.prepare(messages, **options)])
        return self.result(call.reply)

    def stream(self, messages: str | Sequence[Message], **options: Any) -> Iterator[str]:
        """As `chat`, but the answer's text piece by piece. Closing the iterator stops the model."""
        call, pieces = self.prepare(messages, **options), SimpleQueue[str | None]()
        call.on_text = pieces.put
        with ThreadPoolExecutor(1) as pool:
            (work := pool.submit(self.run, [call])).add_done_callback(lambda _: pieces.put(None))
            try:
                while (piece := pieces.get()) is not None:
                    yield piece
            finally:
                call.is_cancelled = True
            work.result()

    def prepare(
        self,
        messages: str | Sequence[Message],
        *,
        tools: Sequence[Row] = (),
        json_schema: Row | None = None,
        temperature: float = 0.0,
        top_p: float = 1.0,
        max_new_tokens: int | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] = (),
        alternatives: int = 0,
    ) -> Call:
        """A call for `run`. `json_schema` or `tools` take the place of the task's own constraint."""
        limit = self._sampling.max_new_tokens if max_new_tokens is None else max_new_tokens
        if not (temperature == 0 or 1e-3 <= temperature <= 100) or not 0 < top_p <= 1 or limit < 1:
            raise UserError("temperature must be 0 or from 0.001 to 100, top_p in (0, 1], and the token limit above 0.")
        if isinstance(reply := self._prompt(messages, lambda given: self._opened(given, tools), limit), UserError):
            raise UserError(f"The chat cannot be answered: {reply}")
        reply.request = replace(reply.request, seed=secrets.randbits(60) if seed is None else seed_of(seed))
        constraint = None if tools else self._constraint
        if json_schema is not None:
            constraint = self._chat.constraint(json_of(json_schema, "this schema"))
        sampling = Sampling(limit, self._chat.stop_tokens, temperature, top_p, alternatives)
        return Call(reply, sampling, constraint, [text for text in ([stop] if isinstance(stop, str) else stop) if text])

    def run(self, calls: Sequence[Call]) -> None:
        with self._lock:
            run_calls(calls, self._chat, self._sampler)

    def result(self, reply: Reply) -> Result:
        calls = [] if reply.truncated else calls_of(reply.message)
        value = self._task.parse_calls(calls) if calls else self._task.parse(reply.message["content"], reply.truncated)
        chances = probabilities(reply.logprobs, self._temperature) if reply.logprobs else None
        facts = reply.truncated, reply.message.get(REASONING), max(chances.values()) if chances else None, chances
        return Result(value, self._chat.text(reply.tokens), *facts)

    def row(self, given: Input, result: Result | UserError) -> Row:
        """For a table: the input's own columns, and the answer."""
        found, error = (Result(None, "", False), str(result)) if isinstance(result, UserError) else (result, None)
        is_sure = self._constraint and self._constraint.grammar.options
        added = {"prediction": found.value, **({"confidence": found.confidence} if is_sure else {})}
        own = {"text": given.rstrip("\r\n")} if isinstance(given, str) else given
        return beside(own, added | {"truncated": found.truncated, "error": error})

    def spelling(self, token: int) -> str:
        return str(self._chat.tokenizer.decode([token]))

    def _answer(self, replies: list[Reply]) -> list[Result]:
        with self._lock:
            if replies:
                Generator(self._chat, self._sampling, self._sampler.sample, self._constraint, self._sampler).generate(
                    replies
                )
        return list(map(self.result, replies))

    def _opened(self, given: str | Sequence[Message], tools: Sequence[Row]) -> list[Message]:
        """A chat with no system message gets the task's, and a lone text is formatted as in training."""
        if not given:
            raise Dropped("it is empty")
        messages = [{"role": "user", "content": given}] if isinstance(given, str) else messages_in([*given], "messages")
        if not messages or messages[-1]["role"] not in ("user", "tool"):
            raise UserError("its last message must be the user's or a tool's")
        if len(messages) == 1:
            messages = self._task.prompt(messages[0]["content"])
        elif messages[0]["role"] != "system":
            messages = [*self._task.prompt(QUESTION)[:-1], *messages]
        return with_tools(messages, tools_in(list(tools)))

    def _prompt(
        self, given: Any, render: Callable[[Any], list[Message]] | None = None, limit: int | None = None
    ) -> Reply | UserError:
        try:
            messages = (render or self._task.prompt)(given)
            json.dumps(messages, ensure_ascii=False, default=str).encode()  # the tokenizer would raise a TypeError
            prompt = self._chat.prompt(messages)
        except (Dropped, UserError) as error:
            return UserError(f"{str(error).removesuffix('.')}.")
        except UnicodeEncodeError:
            return UserError("it holds half of an escaped character, such as a cut-off emoji. Remove it.")
        if len(prompt) > (room := self._chat.max_tokens - (limit or self._sampling.max_new_tokens)):
            return UserError(f"its prompt has {len(prompt)} tokens, and this release takes {max(0, room)}. Shorten it.")
        return Reply(messages, Request(prompt))


def _is_frame(given: Any) -> TypeGuard["DataFrame"]:
    return hasattr(given, "iloc") and hasattr(given, "columns")


def _listed(inputs: Any, method: str) -> Sequence[Input]:
    if isinstance(inputs, str):
        raise UserError(f"{method} takes a list. For one text, call predict.")
    if _is_frame(inputs):  # through JSON, which turns pandas' gaps into None and its arrays into lists
        return list(json.loads(inputs.to_json(orient="records", date_format="iso", double_precision=15)))
    return list(inputs)
