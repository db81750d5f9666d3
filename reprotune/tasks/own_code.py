"""Load the Python files of a project, and say where in them an error arose."""

import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType

from reprotune import UserError
from reprotune.exits import without_secrets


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


def load_module(path: Path) -> ModuleType:
    """Each file runs once, and may import the files beside it."""
    if not path.is_file():
        raise UserError(f"task.rewards: {path} does not exist. Put the file there.")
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
