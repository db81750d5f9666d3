"""The back-end seam: token ids in; samples, log-probs and updates out.

It has the shape of a hosted training service.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol


@dataclass(frozen=True)
class Datum:
    """A reply to score or train on. `weights` and `sampled_logprobs` have one entry per reply token."""

    prompt: Sequence[int]
    reply: Sequence[int]
    weights: Sequence[float] = ()
    sampled_logprobs: Sequence[float] = ()


@dataclass(frozen=True)
class Loss:
    """A sum over reply tokens, so the caller divides the weights to get a mean.

    For the RL kinds, weights are advantages. They compare with the sampler's probabilities, and so run without dropout.
    """

    kind: Literal["cross_entropy", "importance_sampling", "clipped"] = "cross_entropy"
    temperature: float = 1.0
    clip: tuple[float, float] = (0.8, 1.2)
    seed: int = 0


@dataclass(frozen=True)
class Adam:
    lr: float
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    weight_decay: float = 0.0
    clip_norm: float | None = None


@dataclass(frozen=True)
class Request:
    """One sample. Its own `seed` decides its luck, whatever else is in the batch."""

    prompt: Sequence[int]
    seed: int = 0


@dataclass(frozen=True)
class Sampling:
    """A `temperature` of 0 is greedy."""

    max_new_tokens: int
    stop_tokens: frozenset[int]
    temperature: float = 0.0
    top_p: float = 1.0


@dataclass(frozen=True)
class Sample:
    """`tokens` includes the stop token. `logprobs` are at the temperature and before top-p, as the trainer's are."""

    tokens: list[int]
    logprobs: list[float]


Sampler = Callable[[Sequence[Request]], list[Sample]]


class Backend(Protocol):
    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        """One sample per request, in order. Equal prompts share their work."""

    def conversing(self, sampling: Sampling) -> AbstractContextManager[Sampler]:
        """`sample` for turn after turn: what a prompt shares with one of the call before is not computed again."""

    def logprobs(self, data: Sequence[Datum], temperature: float = 1.0, reference: bool = False) -> list[list[float]]:
        """Score replies, leaving gradients, weights and random streams alone."""

    def forward_backward(self, data: Sequence[Datum], loss: Loss) -> list[list[float]]:
        """Add the loss's gradient to what `step` will apply, and return the replies' log-probs."""

    def step(self, adam: Adam) -> float:
        """Apply and clear the gradient, and return its norm before clipping. A non-finite one is not applied."""

    def freeze_reference(self) -> None:
        """Make today's weights the ones that `logprobs(reference=True)` uses."""

    def export(self, folder: Path) -> None:
        """Write the weights as a PEFT adapter or, where all of them train, as a transformers model."""

    def save(self, folder: Path) -> None:
        """Write what `export` does, and the optimiser's state."""

    def load(self, folder: Path) -> None:
        """Go on from what `save` wrote."""
