"""Score every option of a constraint behind each prompt. The prefix tree computes a prompt once for all of them."""

import math
from collections import Counter
from collections.abc import Sequence
from heapq import nlargest
from itertools import islice

from reprotune.backends.protocol import Datum, Scorer

_FEW_TOKENS = 64  # up to here, scoring all options costs less than a first pass to rule some out
_UNLIKELY = math.log(1e-4)  # beside the likeliest first token
_BEAM = 12  # first tokens. An untrained model finds dozens about as likely.


def option_logprobs(
    scorer: Scorer, prompts: Sequence[Sequence[int]], options: Sequence[list[int]]
) -> list[list[float]]:
    """For each prompt, log-probs of the options that add up to a probability of 1.

    Of many options, only those that start with one of the likeliest few tokens are scored in full. The others share
    their first token's probability, and so does an option that is left without a rival.
    """
    found = [[0.0] * len(options) for _ in prompts]
    wanted = [list(range(len(options))) for _ in prompts]
    if sum(map(len, options)) > _FEW_TOKENS:
        starts = Counter(option[0] for option in options)
        scored = iter(scorer.logprobs([Datum(prompt, [token]) for prompt in prompts for token in starts]))
        for row in range(len(prompts)):
            first = {token: value for token, [value] in zip(starts, islice(scored, len(starts)), strict=True)}
            least = max(max(first.values()) + _UNLIKELY, nlargest(_BEAM, first.values())[-1])
            found[row] = [first[option[0]] - math.log(starts[option[0]]) for option in options]
            wanted[row] = [number for number, option in enumerate(options) if first[option[0]] >= least]
    pairs = [(row, number) for row, own in enumerate(wanted) if len(own) > 1 for number in own]
    whole = scorer.logprobs([Datum(prompts[row], options[number]) for row, number in pairs]) if pairs else []
    for (row, number), logprobs in zip(pairs, whole, strict=True):
        found[row][number] = sum(logprobs)
    if not all(math.isfinite(value) for row in found for value in row):
        raise FloatingPointError("the model's probabilities are not finite")
    return list(map(_below_the_scored, found, wanted))


def _below_the_scored(logprobs: list[float], scored: list[int]) -> list[float]:
    """A first token's probability is only an upper bound, so it must not outrank an option that was scored in full."""
    most, known = max(logprobs[number] for number in scored) + _UNLIKELY, set(scored)
    return normalised([value if number in known else min(value, most) for number, value in enumerate(logprobs)])


def normalised(logprobs: Sequence[float], temperature: float = 1.0) -> list[float]:
    top = max(logprobs)
    scaled = [(value - top) / temperature for value in logprobs]
    total = math.log(sum(map(math.exp, scaled)))
    return [value - total for value in scaled]


def probabilities(logprobs: dict[str, float], temperature: float) -> dict[str, float]:
    """The likeliest comes first."""
    found = zip(logprobs, map(math.exp, normalised(list(logprobs.values()), temperature)), strict=True)
    return dict(sorted(found, key=lambda pair: -pair[1]))
