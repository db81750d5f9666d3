"""Environments in the project's own files: in our protocol, or shaped as for TRL's `environment_factory`."""

import inspect
import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import deepcopy
from typing import Any

import numpy as np

from reprotune import UserError
from reprotune.data import messages
from reprotune.episodes.environments.stepping import Feedback, Malformed, World
from reprotune.exits import without_secrets
from reprotune.formats.examples import Message
from reprotune.formats.storage import Row, seed_of
from reprotune.user_code.calling import awaited, blaming, calling, keywords_for, load_named, unfilled


class OwnClass:
    """`name` is `FILE:CLASS`. Each episode gets an instance of its own."""

    def __init__(self, name: str) -> None:
        self.name, (self.path, self.make) = name, load_named(name, "task.environment")
        with self.running():
            self._probe = self.make()
        self.methods = [name for name, _ in inspect.getmembers(type(self._probe), inspect.isfunction)]
        if "reset" not in self.methods and not {"start", "respond"} <= {*self.methods}:
            raise UserError(f"task.environment: {name} needs `start` and `respond`, or `reset` and tools as in TRL")
        self.has_reward = "reset" not in self.methods or "get_reward" in self.methods

    def running(self) -> AbstractContextManager[None]:
        """Around each call into the class."""
        return calling(self.path, self.name, "environment")

    def tools(self) -> list[Row] | None:
        if "reset" not in self.methods:
            return None
        from transformers.utils import get_json_schema

        names = [name for name in self.methods if not name.startswith("_") and name not in ("reset", "get_reward")]
        if not names:
            raise UserError(f"task.environment: {self.name} has `reset` and no other public method to offer as a tool")
        with blaming(self.path):
            return [get_json_schema(getattr(self._probe, name)) for name in names]

    def world(self) -> World:
        return (_Toolbox if "reset" in self.methods else _Dialogue)(self)


class _Own(World):
    def __init__(self, source: OwnClass) -> None:
        self._source, self._seed, self._calls = source, 0, 0

    def _begin(self, method: str, seed: int, columns: Row) -> str | list[Message]:
        self._seed = seed
        self.instance = self._run(self._source.make)
        given, start = deepcopy(columns) | {"seed": seed}, getattr(self.instance, method)
        if missing := unfilled(start, given):
            raise UserError(
                f"{self._source.path}: `{method}` needs `{missing}`, and a row has no such column, only "
                f"{', '.join(map(repr, given))}. Train on rows that have it, or give it a default."
            )
        told = self._run(lambda: start(**{name: given[key] for name, key in keywords_for(start, given).items()}))
        return messages.messages_in(told, method) if isinstance(told, list) else "" if told is None else str(told)

    def _run(self, work: Callable[[], Any], mistakes: tuple[type[Exception], ...] = ()) -> Any:
        """The global generators are seeded before each call, so a group's episodes draw the same numbers."""
        self._calls += 1
        random.seed(seed := seed_of(self._seed, self._calls))
        np.random.seed(seed % 2**32)
        with self._source.running():
            try:
                return awaited(work())
            except mistakes as error:
                mistake = Malformed(without_secrets(str(error) or type(error).__name__))
        raise mistake

    def _number(self, given: Any, method: str) -> float:
        try:
            return float(given + 0)
        except (TypeError, ValueError):
            raise UserError(f"{self._source.name}.{method} must give a number as reward, not {given!r:.80}") from None


class _Dialogue(_Own):
    def reset(self, seed: int, columns: Row) -> str | list[Message]:
        return self._begin("start", seed, columns)

    def step(self, action: str) -> Feedback:
        answer = self._run(lambda: self.instance.respond(action), (ValueError,))
        if not (isinstance(answer, tuple) and len(answer) == 2 and isinstance(answer[0], str | None)):
            raise UserError(
                f"{self._source.name}.respond must return (text, reward), or (None, reward) to end the episode, "
                f"not {answer!r:.80}"
            )
        return Feedback(answer[0] or "", self._number(answer[1], "respond"), done=answer[0] is None)


class _Toolbox(_Own):
    def reset(self, seed: int, columns: Row) -> str | list[Message]:
        return self._begin("reset", seed, columns)

    def step(self, action: tuple[str, Row]) -> Feedback:
        """TRL shows the model every exception. One that bad arguments cannot explain, such as a time-out, stops us."""
        (name, arguments), mistakes = action, (ValueError, LookupError, ArithmeticError)
        return Feedback(str(self._run(lambda: getattr(self.instance, name)(**deepcopy(arguments)), mistakes)))

    def last_reward(self) -> float | None:
        reward = self._run(self.instance.get_reward) if self._source.has_reward else None
        return None if reward is None else self._number(reward, "get_reward")
