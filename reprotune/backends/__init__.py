"""Where the arithmetic happens."""

from pathlib import Path

from reprotune.backends.protocol import Backend
from reprotune.formats.params import Params
from reprotune.model.source import Source


def open_backend(params: Params, source: Source, adapter: Path | None, train: bool = False) -> Backend:
    """The base model with `adapter`'s weights. Without one it is the bare model or, to train, a new start."""
    from reprotune.backends.local.backend import LocalBackend
    from reprotune.backends.local.loading import load_model

    return LocalBackend(load_model(params, source, adapter, train), params.runtime.micro_batch_tokens)
