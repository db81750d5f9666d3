"""From a group's rewards to what each of its tokens is worth."""

from collections.abc import Sequence
from statistics import fmean, stdev

_FLAT = 1e-9  # rewards closer than this differ by rounding alone


def is_flat(rewards: Sequence[float]) -> bool:
    return len(rewards) < 2 or max(rewards) - min(rewards) <= _FLAT


def group_advantages(rewards: Sequence[float], scale: bool, positive_only: bool = False) -> list[float]:
    """Rewards minus their mean and, with `scale`, over their sample standard deviation."""
    if is_flat(rewards):
        return [0.0] * len(rewards)
    mean, spread = fmean(rewards), stdev(rewards) + 1e-4 if scale else 1.0
    return [(max(reward, mean) - mean if positive_only else reward - mean) / spread for reward in rewards]


def with_kl_penalty(
    advantage: float, sampled: Sequence[float], reference: Sequence[float], weight: float
) -> list[float]:
    """Per-token advantages whose policy gradient is that of the loss plus `weight` times the KL to the reference.

    In this form the penalty needs no loss of its own, so every back end can apply it.
    """
    return [advantage - weight * (own - theirs) for own, theirs in zip(sampled, reference, strict=True)]
