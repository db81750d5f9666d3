"""Load the Python files of a project, and say where in them an error arose."""

import asyncio
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from reprotune import UserError
from reprotune.exits import without_secrets
from reprotune.formats.records import column_key


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turn an exception into a message with the last line that ran in the user's folder."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        folder = path.parent.resolve()
        frames = [(Path(frame.filename).resolve(), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        places = [
            f"{path.parent / file.relative_to(folder)}, line {line}" for file, line in frames if folder in file.parents
        ]
        raise UserError(without_secrets(f"{[path, *places][-1]}: {type(error).__name__}: {error}")) from None


def keywords_for(function: Callable[..., Any], offered: Collection[str]) -> dict[str, str]:
    """Each keyword to call `function` with, and which of `offered` fills it. `gold_answer` takes `Gold Answer`."""
    parameters, by_key = inspect.signature(function).parameters.values(), {column_key(name): name for name in offered}
    named = {p.name: by_key[column_key(p.name)] for p in parameters if column_key(p.name) in by_key}
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters)
    return {name: name for name in offered if takes_any} | named


def awaited(result: Any) -> Any:
    return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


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
