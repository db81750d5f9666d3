"""Post-train language models as a DVC pipeline."""

from os import PathLike
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from reprotune.shipping.predictor import Predictor


class UserError(ValueError):
    """Something the user can mend. The message names the place, the cause and the remedy."""

    exit_code = 1


def load(release: str | PathLike[str], *, base: str | None = None, trust_remote_code: bool = False) -> "Predictor":
    """Open a release from a folder or a Hub id.

    `base` is the base model's folder, if it was a local one and has moved.
    """
    from reprotune.shipping.predictor import Predictor

    return Predictor(str(release), base, trust_remote_code)
