"""Muon for the thin matrices of a LoRA adapter: momentum whose singular values are all brought close to one.

`torch.optim.Muon` takes one matrix at a time in bfloat16, which is slow for an adapter's hundreds of small matrices.
This one stacks those of a shape, and iterates in float32 on their Gram matrices, whose size is the rank.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

_COEFFICIENTS, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5  # of Newton-Schulz, as in torch
_AT_ONCE = 2**22  # weights in a stack


class Muon(torch.optim.Optimizer):
    """It reads AdamW's settings, and `betas[0]` is its momentum. An update's root mean square is about `lr`."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__(weights, {"lr": 0.0, "betas": (0.9, 0.95), "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        [group] = self.param_groups
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for shape, weights in by_shape.items():
            size = max(1, _AT_ONCE // shape.numel())
            for start in range(0, len(weights), size):
                self._update(weights[start : start + size], group["lr"], group["betas"][0], group["weight_decay"])

    def _update(self, weights: list[Tensor], lr: float, momentum: float, decay: float) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        gradients = [weight.grad for weight in weights if weight.grad is not None]
        averages = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(averages, gradients, 1 - momentum)
        torch._foreach_lerp_(gradients, averages, momentum)  # Nesterov's step ahead
        stack = torch.stack(gradients).reshape(len(weights), len(weights[0]), -1)
        updates = orthogonalised(stack).reshape(len(weights), *weights[0].shape)
        if decay:
            torch._foreach_mul_(weights, 1 - lr * decay)
        torch._foreach_add_(weights, list(updates), alpha=-lr * max(stack.shape[1:]) ** 0.5)


def orthogonalised(stack: Tensor) -> Tensor:
    """Each iteration multiplies a matrix by a polynomial of its Gram matrix, so only the product of those is formed."""
    is_tall = stack.shape[1] > stack.shape[2]
    stack = stack / torch.linalg.vector_norm(stack, dim=(1, 2), keepdim=True).clamp(min=1e-12)
    gram = stack.mT @ stack if is_tall else stack @ stack.mT
    (a, b, c), product = _COEFFICIENTS, torch.eye(gram.shape[1], dtype=gram.dtype, device=gram.device).expand_as(gram)
    for _ in range(_ITERATIONS):
        factor = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        gram, product = factor @ gram @ factor, factor @ product
    return stack @ product.mT if is_tall else product @ stack
