"""How many tokens a micro-batch has, and what to tell a user whose device has run out of memory."""

from collections.abc import Iterator
from contextlib import contextmanager

from reprotune import UserError

CPU_TOKENS, GPU_TOKENS = 768, 8192  # unless runtime.micro_batch_tokens says otherwise


@contextmanager
def explaining_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not any(words in str(error) for words in ("out of memory", "can't allocate memory")):
            raise
        raise UserError(f"Out of memory. {remedy} and run again: the run goes on from its last checkpoint.") from None
