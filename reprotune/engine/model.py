"""A stock model with the engine's fast paths: it scores replies, accumulates gradients and takes optimiser steps."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from reprotune.engine.attention import has_flash
from reprotune.engine.footprint import fitting_budget, kept_per_token
from reprotune.engine.graphs import KeptGraph
from reprotune.engine.heap import tune_heap
from reprotune.engine.layers import accelerate, checkpointable_layers, network_of, recompute_layers
from reprotune.engine.probe import on_tree
from reprotune.engine.records import Adam, Datum, Logprobs, Loss, LossInputs, LossResult
from reprotune.engine.scoring import score_packed, score_plain
from reprotune.engine.tree_model import TreeModel, Unsupported

_TOP_EXPONENT = 16.0  # of the loss scale in float16
_STEPS_TO_DOUBLE = 200


class Engine:
    """`budget` is the number of tokens in a micro-batch. A model has a `tree`, or else an `obstacle` that says why."""

    def __init__(self, model: Any, budget: int | None = None, checkpointing: bool = False) -> None:
        tune_heap()
        self.model, self.network, self.checkpointing = model, network_of(model), False
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.budget = budget or _fitting_budget(self.network, checkpointing)
        self.graph = KeptGraph() if self.network.device.type == "cuda" else None
        self._dropouts = [module for name, module in model.named_modules() if ".lora_dropout." in name]
        accelerate(model)
        if checkpointing:
            self.checkpoint_layers()
        self.tree: TreeModel | None = None
        self.obstacle: str | None = None
        try:
            self.tree = on_tree(self.network)
        except Unsupported as reason:
            self.obstacle = str(reason)

    @cached_property
    def optimizer(self) -> torch.optim.AdamW:
        return torch.optim.AdamW(self.weights, fused=True)

    @property
    def can_checkpoint(self) -> bool:
        return bool(checkpointable_layers(self.model))

    def checkpoint_layers(self) -> None:
        recompute_layers(self.model)
        self.checkpointing = True

    @property
    def loss_scale(self) -> float:
        """In float16, gradients are multiplied by this until the step, so that small ones do not underflow."""
        return 2.0 ** math.floor(self._exponent)

    def lower_loss_scale(self) -> bool:
        """After a gradient that is not finite. Returns whether computing it again may help."""
        if self._exponent < 1:
            return False
        self._exponent -= 1
        return True

    @property
    def _exponent(self) -> float:
        """It lies among the optimiser's settings, and so is saved with them."""
        is_narrow = self.network.dtype == torch.float16
        return self.optimizer.param_groups[0].get("loss_scale_exponent", _TOP_EXPONENT) if is_narrow else 0

    @_exponent.setter
    def _exponent(self, value: float) -> None:
        self.optimizer.param_groups[0]["loss_scale_exponent"] = min(value, _TOP_EXPONENT)

    def logprobs(self, data: Sequence[Datum], temperature: float, weights: list[Tensor] | None = None) -> Logprobs:
        """`weights` take the place of the trainable ones for this call."""
        with nullcontext() if weights is None else self._swapped_in(weights), torch.no_grad():
            return self._score(data, temperature, None)

    def forward_backward(self, data: Sequence[Datum], loss: Loss) -> Logprobs:
        def scaled(tokens: LossInputs) -> LossResult:
            value, metrics = loss.function(tokens)
            return value * self.loss_scale, metrics

        with nullcontext() if loss.dropout_seed is None else self._dropout(loss.dropout_seed):
            return self._score(data, loss.temperature, replace(loss, function=scaled))

    def step(self, adam: Adam) -> float:
        """Apply and clear the gradient, and return its norm before clipping. A non-finite one is not applied."""
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        for gradient in gradients if (scale := self.loss_scale) > 1 else ():
            gradient.div_(scale)
        if math.isfinite(norm := torch.nn.utils.get_total_norm(gradients)):
            if self.network.dtype == torch.float16:
                self._exponent += 1 / _STEPS_TO_DOUBLE
            if adam.clip_norm:
                torch.nn.utils.clip_grads_with_norm_(self.weights, adam.clip_norm, norm)
            self.optimizer.param_groups[0].update(
                lr=adam.lr, betas=adam.betas, eps=adam.eps, weight_decay=adam.weight_decay
            )
            self.optimizer.step()
        self.optimizer.zero_grad()
        return float(norm)

    def _score(self, data: Sequence[Datum], temperature: float, loss: Loss | None) -> Logprobs:
        if not data:
            return []
        if self.tree:
            return score_packed(self.tree, data, temperature, loss, self.budget)
        return score_plain(self.network, data, temperature, loss)

    @contextmanager
    def _swapped_in(self, others: list[Tensor]) -> Iterator[None]:
        current = [weight.data for weight in self.weights]
        try:
            for weight, other in zip(self.weights, others, strict=True):
                weight.data = other
            yield
        finally:
            for weight, own in zip(self.weights, current, strict=True):
                weight.data = own

    @contextmanager
    def _dropout(self, seed: int) -> Iterator[None]:
        """Only LoRA's dropout ever runs. The frozen model stays in evaluation mode."""
        device = self.network.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.manual_seed(seed)
            try:
                for module in self._dropouts:
                    module.train()
                yield
            finally:
                for module in self._dropouts:
                    module.eval()


def _fitting_budget(model: Any, checkpointing: bool) -> int:
    kept = kept_per_token(model, checkpointing, has_flash(model.device, model.dtype))
    logits = 3 * model.config.get_text_config().vocab_size
    return fitting_budget(model.device, (kept + logits) * model.dtype.itemsize, model.get_memory_footprint())
