"""Likely label errors: the training rows on which the model, although trained on them, is sure of another answer."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from reprotune.episodes.choosing import probabilities
from reprotune.formats.predictions import Evaluation, Prediction

_SURE = 0.5  # its own answer is likelier than all others together


@dataclass(frozen=True)
class Suspect:
    row: Prediction
    confidence: float


def suspects(hard_rows: Evaluation | None, temperature: float) -> list[Suspect]:
    """The surest come first. `temperature` calibrates the probabilities of labels."""
    wrong = [row for row in hard_rows.predictions if row.score is not None and row.score < 1] if hard_rows else []
    found = [Suspect(row, _confidence(row, temperature)) for row in wrong if not row.truncated]
    return sorted((one for one in found if one.confidence > _SURE), key=lambda one: -one.confidence)


def summary(found: list[Suspect]) -> Iterator[str]:
    if found:
        rows = "1 training row" if len(found) == 1 else f"{len(found)} training rows"
        yield f"The model is sure of another answer on {rows}. The report's page lists them as likely label errors."


def _confidence(row: Prediction, temperature: float) -> float:
    if row.logprobs:
        return max(probabilities(row.logprobs, temperature).values())
    return 0.0 if row.reply_logprob is None else math.exp(row.reply_logprob)
