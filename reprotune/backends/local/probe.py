"""Decide whether a packed tree gives this model's own results, by its config and then by trying it."""

from typing import Any

import numpy as np
import torch

from reprotune.backends.local import attention
from reprotune.backends.local.scoring import score_packed, score_plain
from reprotune.backends.protocol import Datum


def pack_if_exact(model: Any) -> str | None:
    """Switch the model to tree attention, or leave it alone and return the reason."""
    if reason := _ruled_out(model):
        return reason
    # The second reply lies behind the first in the pack, so a layer that mixes neighbours or ignores positions shows.
    data = [Datum([3, 5, 7], list(range(8, 20))), Datum([3, 5, 7], list(range(31, 19, -1)))]
    own = model.config._attn_implementation
    with torch.no_grad():
        expected = score_plain(model, data[1:], 1.0, None)[0]
        model.set_attn_implementation(attention.NAME)
        try:
            gap = np.abs(np.subtract(score_packed(model, data, 1.0, None, 64)[1], expected)).mean()
            reason = None if gap < (1e-4 if model.dtype == torch.float32 else 0.25) else "a trial gave other log-probs"
        except attention.Unsupported as error:
            reason = str(error)
    if reason:
        model.set_attn_implementation(own)
    return reason


def _ruled_out(model: Any) -> str | None:
    """What a short trial would miss."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if other := sorted(kinds - {"full_attention"}):
        return f"it has {other[0]} layers"
    if not kinds and getattr(config, "sliding_window", None):
        return "it has a sliding window"
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("dynamic", "longrope"):
        return "its position encoding depends on the longest sequence in the batch"
    if getattr(model, "_is_stateful", False):
        return "it has recurrent or state-space layers"
    if not model.is_backend_compatible():
        return "its attention cannot be replaced"
    return None
