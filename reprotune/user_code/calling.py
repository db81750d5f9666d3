"""Load and call the Python files of a project, and say where in them an error arose."""

import asyncio
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from reprotune import UserError
from reprotune.exits import Halted, without_secrets
from reprotune.formats.params import RuntimeParams
from reprotune.formats.records import column_key
from reprotune.user_code.time_limits import time_limit
from reprotune.user_code.watched_imports import ImportWatch

OWN_CODE = re.compile(r"task/(?!.*\.\./)[^:]+\.py:\w+")  # DVC watches that folder and no other


class _Interrupt(BaseException):
    """Raised inside the user's code, where no `except Exception` may take it for a failure of its own."""


@dataclass
class _Supervisor:
    """There is one for the process, as there is one alarm signal and one import system."""

    seconds: dict[str, float] = field(default_factory=dict)
    pending: _Interrupt | None = None  # kept, since a bare `except` or a thread can swallow it

    def __post_init__(self) -> None:
        self.imports = ImportWatch(self.interrupt)

    def interrupt(self, cause: str) -> None:
        error = _Interrupt(cause)
        self.pending = self.pending or error
        raise error


_supervisor = cache(_Supervisor)


def set_time_limits(runtime: RuntimeParams) -> None:
    _supervisor().seconds = {"reward": runtime.reward_seconds, "environment": runtime.environment_seconds}


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn an exception, an exit or an unwatched import into a message with the user's last line that ran."""
    supervisor = _supervisor()
    supervisor.imports.add(path)
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit, asyncio.CancelledError, BaseExceptionGroup, _Interrupt) as error:
        cause = f"it called sys.exit({error.code!r})" if isinstance(error, SystemExit) else None
        cause = cause or f"{type(error).__name__}: {error}"
        raise UserError(without_secrets(f"{_place(path, error)}: {cause}")) from None
    finally:
        if interrupt := supervisor.pending:
            supervisor.pending = None
            raise Halted(f"{_place(path, interrupt)}: {interrupt}") from None


@contextmanager
def calling(path: Path, name: str, kind: Literal["reward", "environment"]) -> Iterator[None]:
    """`blaming`, within the time limit for that kind of code."""
    seconds = _supervisor().seconds[kind]
    cause = f"{name} did not return within {seconds:g} s. Fix it, or raise runtime.{kind}_seconds."
    with blaming(path), time_limit(seconds, lambda: _supervisor().interrupt(cause)):
        yield


def _place(path: Path, error: BaseException) -> str:
    folder = path.parent.resolve()
    frames = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    places = [
        f"{path.parent / file.resolve().relative_to(folder)}, line {line}"
        for file, line in frames
        if file.is_file() and folder in file.resolve().parents
    ]
    return [str(path), *places][-1]


def keywords_for(function: Callable[..., Any], offered: Collection[str]) -> dict[str, str]:
    """Each keyword to call `function` with, and which of `offered` fills it. `gold_answer` takes `Gold Answer`."""
    parameters, by_key = inspect.signature(function).parameters.values(), {column_key(name): name for name in offered}
    named = {p.name: by_key[column_key(p.name)] for p in parameters if column_key(p.name) in by_key}
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    return {name: name for name in offered if takes_any} | named


def unfilled(function: Callable[..., Any], offered: Collection[str]) -> str | None:
    """The first parameter of `function` that has no default, and that nothing `offered` fills."""
    filled, parameters = keywords_for(function, offered), inspect.signature(function).parameters.values()
    needed = (p.name for p in parameters if p.default is p.empty and p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL))
    return next((name for name in needed if name not in filled), None)


def started(result: Any) -> Any:
    """A result that has to be awaited becomes a task, which runs while any other is awaited."""
    return asyncio.ensure_future(result, loop=_event_loop()) if inspect.isawaitable(result) else result


def awaited(result: Any) -> Any:
    try:
        return _event_loop().run_until_complete(result := started(result)) if inspect.isawaitable(result) else result
    except (_Interrupt, SystemExit):
        abandon([result])
        raise


def abandon(results: Iterable[Any]) -> None:
    """Cancel what was `started`. The run is stopping with a message, so asyncio's tracebacks are silenced."""
    _event_loop().set_exception_handler(lambda *_: None)
    for task in filter(asyncio.isfuture, results):
        task.cancel()


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the whole run, since a judge's HTTP client stays bound to the first loop that it meets."""
    return asyncio.new_event_loop()


def load_named(name: str, param: str) -> tuple[Path, Any]:
    """The file and the function or class that `FILE:NAME` stands for."""
    file, _, attribute = name.rpartition(":")
    if not (path := Path(file)).is_file():
        raise UserError(f"{param}: {path} does not exist. Put the file there.")
    if not callable(found := getattr(_load_module(path), attribute, None)):
        raise UserError(f"{param}: {file} has no function or class `{attribute}`.")
    return path, found


def _load_module(path: Path) -> ModuleType:
    """Each file runs once, and may import the files beside it."""
    name = "reprotune_own_" + "_".join(path.resolve().with_suffix("").parts[1:]).replace(".", "_")
    if name not in sys.modules:
        if (folder := str(path.parent.resolve())) not in sys.path:
            sys.path.append(folder)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec
        assert spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look their module up
        try:
            with blaming(path):
                spec.loader.exec_module(sys.modules[name])
        except UserError:
            del sys.modules[name]
            raise
    return sys.modules[name]
