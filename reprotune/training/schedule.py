"""Which rows and which learning rate a step gets, as functions of its number alone."""

import math
from functools import lru_cache

import numpy as np

from reprotune.backends.protocol import Adam
from reprotune.formats.params import TrainingParams


def total_steps(options: TrainingParams, rows: int, batch_size: int) -> int:
    return math.ceil(float(options.epochs) * rows / batch_size) if options.steps is None else options.steps


def batch(seed: int, step: int, rows: int, batch_size: int) -> list[int]:
    """Step `step`'s share (from 0) of an endless run of shuffled epochs. Every batch is full."""
    places = range(step * batch_size, (step + 1) * batch_size)
    return [int(_shuffled(seed, place // rows, rows)[place % rows]) for place in places]


@lru_cache(maxsize=8)
def _shuffled(seed: int, epoch: int, rows: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(rows)


def adam(options: TrainingParams, step: int, steps: int) -> Adam:
    """The rate climbs to its peak over the warm-up and then decays. No step has a rate of zero."""
    if step < options.warmup_steps:
        share = (step + 1) / options.warmup_steps
    else:
        past = (step - options.warmup_steps) / (steps - options.warmup_steps)
        share = {"none": 1.0, "linear": 1 - past, "cosine": (1 + math.cos(math.pi * past)) / 2}[options.decay]
    return Adam(
        float(options.lr) * share,
        (options.betas[0], options.betas[1]),
        options.eps,
        options.weight_decay,
        options.clip_norm,
    )
