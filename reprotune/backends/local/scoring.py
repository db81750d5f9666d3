"""Log-probs of replies and the losses on them, over a packed tree or one sequence at a time."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from reprotune.backends.local.tree import Indices, Tree
from reprotune.backends.local.walk import walk
from reprotune.backends.protocol import Datum, Loss


def score_packed(
    model: Any, data: Sequence[Datum], temperature: float, loss: Loss | None, budget: int
) -> list[list[float]]:
    """Each reply's log-probs. With a `loss`, its gradient is accumulated too."""
    tree = Tree.of([_inputs(datum) for datum in data])
    sources = np.concatenate([path[len(datum.prompt) - 1 :] for path, datum in zip(tree.paths, data, strict=True)])
    wanted, rows = np.unique(sources, return_inverse=True)
    order = np.argsort(rows, kind="stable")
    targets, sorted_rows = _Targets(data, temperature, loss, model.device), rows[order]

    def on_logits(which: slice, logits: Tensor) -> Tensor | None:
        entries = order[slice(*np.searchsorted(sorted_rows, [which.start, which.stop]))]
        return targets.score(logits, rows[entries] - which.start, entries) if len(entries) else None

    walk(model, tree, wanted, budget, on_logits)
    return targets.logprobs()


def score_plain(model: Any, data: Sequence[Datum], temperature: float, loss: Loss | None) -> list[list[float]]:
    """The same, through the model's own attention, for architectures that a packed tree cannot serve."""
    targets = _Targets(data, temperature, loss, model.device)
    for datum, offset in zip(data, targets.offsets, strict=False):
        output = model(torch.tensor([_inputs(datum)], device=model.device), use_cache=False)
        rows = np.arange(len(datum.reply))
        if (value := targets.score(output.logits[0, -len(rows) :], rows, offset + rows)) is not None:
            value.backward()
    return targets.logprobs()


def _inputs(datum: Datum) -> list[int]:
    return [*datum.prompt, *datum.reply[:-1]]


class _Targets:
    """All reply tokens of a batch, end to end."""

    def __init__(self, data: Sequence[Datum], temperature: float, loss: Loss | None, device: torch.device) -> None:
        self.temperature, self.loss = temperature, loss
        self.offsets = np.cumsum([0, *(len(datum.reply) for datum in data)])
        self.tokens, self.weights, self.sampled = (
            torch.tensor(list(chain.from_iterable(getattr(datum, name) for datum in data)), dtype=dtype, device=device)
            for name, dtype in (("reply", torch.int64), ("weights", torch.float32), ("sampled_logprobs", torch.float32))
        )
        self.found = torch.zeros(len(self.tokens), device=device)

    def score(self, logits: Tensor, rows: Indices, entries: Indices) -> Tensor | None:
        """Record the log-probs of the tokens at `entries`, which `rows` of `logits` predict, and return their loss."""
        chosen = torch.from_numpy(entries).to(logits.device)
        logprobs = _token_logprobs(logits, rows, self.tokens[chosen], self.temperature)
        self.found[chosen] = logprobs.detach()
        if self.loss is None:
            return None
        weights = self.weights[chosen]
        if self.loss.kind == "cross_entropy":
            return -(weights * logprobs).sum()
        ratio = (logprobs - self.sampled[chosen]).exp()
        if self.loss.kind == "importance_sampling":
            return -(weights * ratio).sum()
        return -torch.minimum(weights * ratio, weights * ratio.clamp(*self.loss.clip)).sum()

    def logprobs(self) -> list[list[float]]:
        return [reply.tolist() for reply in np.split(self.found.cpu().numpy(), self.offsets[1:-1])]


def _token_logprobs(logits: Tensor, rows: Indices, tokens: Tensor, temperature: float) -> Tensor:
    """Float32 copies of the vocabulary exist for a few rows at a time, in the backward pass too. `rows` is sorted."""

    def pick(chunk: Tensor, chunk_rows: Tensor, chunk_tokens: Tensor) -> Tensor:
        scaled = chunk.float() if temperature == 1 else chunk.float() / temperature
        return scaled.log_softmax(-1)[chunk_rows, chunk_tokens]

    size = max(1, (2**25 if logits.is_cuda else 2**20) // logits.shape[1])
    counts = np.bincount(rows // size).tolist()
    within = torch.from_numpy(rows % size).to(logits.device)
    chunks = zip(logits.split(size), within.split(counts), tokens.split(counts), strict=True)
    return torch.cat([checkpoint(pick, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks])
