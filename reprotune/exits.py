"""How commands end: a mistake gives one message and a non-zero exit, and only a bug gives a traceback."""

import atexit
import errno
import gc
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from reprotune import UserError


def without_secrets(text: str) -> str:
    """For messages of users' own code, where a client library may quote its key."""
    for name, value in os.environ.items():
        if len(value) >= 8 and re.search("KEY|TOKEN|SECRET|PASSWORD", name.upper()):
            text = text.replace(value, "***")
    return text


@contextmanager
def plain_errors() -> Iterator[None]:
    """Around a whole command."""
    # torch and transformers make a million lasting objects, and searching them costs seconds at import and at exit.
    gc.set_threshold(50_000, 20, 20)
    atexit.register(gc.freeze)
    try:
        yield
    except UserError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
    except FloatingPointError as error:
        sys.exit(f"Stopped, because {error}. Check the model's files, or set model.dtype to float32.")
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            sys.exit(
                f"The disk is full ({error.strerror}). Free some space and run again: checkpoints so far are kept."
            )
        if error.filename is None:
            raise
        sys.exit(f"{error.filename}: {error.strerror}.")
