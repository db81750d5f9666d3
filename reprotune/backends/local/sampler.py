"""Sample from a tree of prompts: one prefill for all of them, then one cache row (a lane) for each prompt.

A lane holds its prompt's keys once, followed by those of up to `WIDTH` samples in the order they were drawn, and a mask
keeps the samples apart. Decoding is bound by memory traffic, so reading the prompt once per lane is what counts.

Shapes: R live samples, L lanes, W samples a lane, C cache columns; K, G and D as in `attention`.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig

from reprotune.backends.local.attention import round_up
from reprotune.backends.local.drawing import Draws
from reprotune.backends.local.tree import Tree
from reprotune.backends.local.walk import walk
from reprotune.backends.protocol import Request, Sample, Sampling

WIDTH = 8
_CACHED_PER_TRAINED_TOKEN = 16  # a cached token takes far less memory than one that waits for a backward pass
_GPU_STEPS_PER_LOOK = 8
Lanes = list[list[int]]


def sample(model: Any, requests: Sequence[Request], sampling: Sampling, budget: int, packed: bool) -> list[Sample]:
    found: dict[int, Sample] = {}
    for lanes in _waves(requests, sampling, budget * _CACHED_PER_TRAINED_TOKEN if packed else 0):
        order = [index for lane in lanes for index in lane]
        draws = Draws([requests[index] for index in order], sampling, model.device)
        prompts = [requests[lane[0]].prompt for lane in lanes]
        if packed:
            _Decoder(model, prompts, [len(lane) for lane in lanes], draws, budget).run()
        else:
            _generate(model, prompts[0], draws)
        found.update(zip(order, draws.samples(), strict=True))
    return [found[index] for index in range(len(requests))]


def _waves(requests: Sequence[Request], sampling: Sampling, cache_tokens: int) -> Iterator[Lanes]:
    """Lanes of similar length, as many at a time as the cache holds, and at least one."""
    by_prompt = defaultdict(list)
    for index, request in enumerate(requests):
        by_prompt[tuple(request.prompt)].append(index)
    width = min(WIDTH, max(map(len, by_prompt.values()), default=1))
    wave: Lanes = []
    for prompt in sorted(by_prompt, key=len):
        for start in range(0, len(by_prompt[prompt]), width):
            if wave and (len(wave) + 1) * (len(prompt) + width * sampling.max_new_tokens) > cache_tokens:
                yield wave
                wave = []
            wave.append(by_prompt[prompt][start : start + width])
    if wave:
        yield wave


def _generate(model: Any, prompt: Sequence[int], draws: Draws) -> None:
    """The plain path: `generate` runs whatever cache the architecture has, and is made to take our draws."""
    rows = torch.arange(len(draws.tokens), device=model.device)

    def force(_: Tensor, logits: Tensor) -> Tensor:
        return torch.full_like(logits, -torch.inf).scatter(1, draws.next(logits, rows)[:, None], 0.0)

    inputs = torch.tensor([prompt] * len(rows), device=model.device)
    model.generate(
        input_ids=inputs,
        attention_mask=torch.ones_like(inputs),
        generation_config=GenerationConfig(max_new_tokens=draws.sampling.max_new_tokens, do_sample=False),
        logits_processor=[force],
        stopping_criteria=[lambda *_, **__: draws.stopped],
    )


class _Decoder:
    """On a GPU all shapes stay fixed, so that a step is one graph replay.

    Elsewhere finished samples leave the batch.
    """

    def __init__(self, model: Any, prompts: list[Sequence[int]], sizes: list[int], draws: Draws, budget: int) -> None:
        self.model, self.draws, self.like = model, draws, model.get_input_embeddings().weight
        self.width, self.steps = max(sizes), draws.sampling.max_new_tokens - 1
        lengths = np.array([len(prompt) for prompt in prompts])
        self.used = lengths.copy()  # columns, by lane
        self.lane_of = np.repeat(np.arange(len(sizes)), sizes)
        self.slot_of = np.concatenate([np.arange(size) for size in sizes])
        self.rows, self.positions = self._tensor(np.arange(sum(sizes))), self._tensor(lengths[self.lane_of])
        self.cache: dict[int, Tensor] = {}  # by layer: [2, L, K, C, D]
        columns = round_up(int(lengths.max()) + self.width * (self.steps if self.like.is_cuda else 1), 64)
        unseen = self._tensor(np.arange(columns) >= lengths[:, None, None])
        self.mask = self.like.new_zeros(len(sizes), self.width, columns).masked_fill(unseen, -torch.inf)
        self.zero = self.like.new_zeros(())
        self.tokens = draws.next(self._prefill(prompts, columns, budget)[self._tensor(self.lane_of)], self.rows)
        self._seat()

    def _prefill(self, prompts: list[Sequence[int]], columns: int, budget: int) -> Tensor:
        """Fill the cache, and return each lane's first logits."""
        tree = Tree.of(prompts)
        sources = np.concatenate(tree.paths)
        order = np.argsort(sources, kind="stable")
        sources = sources[order]
        lanes = np.repeat(np.arange(len(prompts)), self.used)[order]
        lane, column, source = map(self._tensor, (lanes, tree.positions[sources], sources))
        wanted, row_of = np.unique([path[-1] for path in tree.paths], return_inverse=True)
        logits: list[Tensor] = []

        def store(layer: int, span: slice, memory: Tensor) -> None:
            if layer not in self.cache:
                self.cache[layer] = memory.new_zeros(2, len(prompts), memory.shape[1], columns, memory.shape[3])
            part = slice(*np.searchsorted(sources, [span.start, span.stop]))
            self._write(layer, lane[part], column[part], memory.index_select(2, source[part] - span.start))

        walk(self.model, tree, wanted, budget, lambda _, found: logits.append(found), store)
        return torch.cat(logits)[self._tensor(row_of)]

    def run(self) -> None:
        step: Callable[[], None] = self._step
        for done in range(self.steps):
            if not self.like.is_cuda:
                if not self._retire():
                    return
                self._make_room()
            elif done % _GPU_STEPS_PER_LOOK == 0 and self.draws.stopped.all():
                return
            if self.like.is_cuda and done == 0 and self.steps > _GPU_STEPS_PER_LOOK:
                step = _run_and_capture(self._step)
            else:
                step()

    def _step(self) -> None:
        self.mask[self.lane, self.slot, self.column] = self.zero
        output = self.model(self.tokens[None], position_ids=self.positions[None], use_cache=False, attend=self._attend)
        self.tokens.copy_(self.draws.next(output.logits[0], self.rows))
        self.positions += 1
        self.column += self.stride

    def _attend(self, layer: int, queries: Tensor, memory: Tensor, scale: float) -> Tensor:
        self._write(layer, self.lane, self.column, memory)
        keys, values = self.cache[layer]
        lanes, kv_heads, columns, size = keys.shape
        full = len(queries) == lanes * self.width
        if not full:
            queries = queries.new_zeros(lanes * self.width, *queries.shape[1:]).index_copy_(0, self.seat, queries)
        folded = queries.reshape(lanes, self.width, kv_heads, -1, size).transpose(1, 2)  # [L, K, W, G, D]
        scores = (
            keys.new_empty(*folded.shape[:4], columns).copy_(self.mask[:, None, :, None]).flatten(2, 3).flatten(0, 1)
        )
        scores.baddbmm_(folded.flatten(2, 3).flatten(0, 1), keys.flatten(0, 1).mT, alpha=scale)
        output = (scores.softmax(-1) @ values.flatten(0, 1)).view(folded.shape).transpose(1, 2).reshape(queries.shape)
        return output if full else output.index_select(0, self.seat)

    def _write(self, layer: int, lane: Tensor, column: Tensor, memory: Tensor) -> None:
        self.cache[layer][:, lane, :, column] = memory.permute(2, 0, 1, 3)

    def _seat(self) -> None:
        """Give each live sample its place among the queries, and the column of its next key."""
        live = np.bincount(self.lane_of, minlength=len(self.used))
        rank = np.arange(len(self.lane_of)) - (live.cumsum() - live)[self.lane_of]
        self.lane, self.slot, self.stride = map(self._tensor, (self.lane_of, self.slot_of, live[self.lane_of]))
        self.column = self._tensor(self.used[self.lane_of] + rank)
        self.seat = self.lane * self.width + self.slot

    def _retire(self) -> bool:
        """Drop the samples that have stopped, and their lanes once that saves enough. Returns whether any are left."""
        going = ~self.draws.stopped[self.rows]
        if going.all() or not going.any():
            return bool(going.any())
        self.rows, self.tokens, self.positions = self.rows[going], self.tokens[going], self.positions[going]
        self.lane_of, self.slot_of = (column[going.cpu().numpy()] for column in (self.lane_of, self.slot_of))
        lanes, renumbered = np.unique(self.lane_of, return_inverse=True)
        if len(lanes) <= 0.75 * len(self.used):
            keep = self._tensor(lanes)
            self.lane_of, self.used, self.mask = renumbered, self.used[lanes], self.mask[keep]
            for layer, memory in self.cache.items():
                self.cache[layer] = memory.index_select(1, keep)
        self._seat()
        return True

    def _make_room(self) -> None:
        """The cache grows in steps, because a CPU's matrix product would copy a slice of a larger one every time."""
        self.used = self.used + np.bincount(self.lane_of, minlength=len(self.used))
        if self.used.max() > self.mask.shape[2]:
            self.mask = torch.nn.functional.pad(self.mask, (0, 64), value=-torch.inf)
            for layer, memory in self.cache.items():
                self.cache[layer] = torch.nn.functional.pad(memory, (0, 0, 0, 64))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.like.device)


def _run_and_capture(step: Callable[[], None]) -> Callable[[], None]:
    """Take one step, and return a CUDA graph's replay of it. A model that waits for the host cannot be captured."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    if any("called a synchronizing" in str(warning.message) for warning in caught):
        return step
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay
