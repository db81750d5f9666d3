"""The back-end protocol as requests to the workers."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from reprotune.backends.chains import by_turn, chained
from reprotune.backends.protocol import Adam, Backend, Batch, Datum, Logprobs, Request, Sample, Sampling, Stage
from reprotune.backends.trl.launch import Workers
from reprotune.formats.params import Params
from reprotune.formats.storage import seed_of
from reprotune.model.source import Source


class TrlBackend(Backend):
    """The temperature, the clip range and all of Adam but its rate are the trainer's own, from the same params."""

    def __init__(self, params: Params, source: Source, adapter: Path | None, stage: Stage) -> None:
        self._runtime, self._start = params.runtime, (params, source, adapter, stage)
        self._checkpoint: Path | None = None

    @cached_property
    def _workers(self) -> Workers:
        """Started late, because a trainer resumes only as it begins."""
        workers = Workers(self._runtime)
        print(workers.call(*self._start, self._checkpoint), flush=True)
        return workers

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        prompts = [list(request.prompt) for request in requests]
        drawn = self._workers.call("sample", prompts, sampling, seed_of(*(request.seed for request in requests)))
        if sampling.temperature == 0 or all(sample.logprobs for sample in drawn):
            return drawn
        # Only vLLM tells its log-probs, and nothing reads those of greedy replies.
        scored = self.logprobs([Datum(prompt, sample.tokens) for prompt, sample in zip(prompts, drawn, strict=True)])
        return [Sample(sample.tokens, logprobs) for sample, logprobs in zip(drawn, scored, strict=True)]

    def logprobs(self, data: Sequence[Datum], temperature: float = 1.0, reference: bool = False) -> Logprobs:
        chains = chained(data)
        return by_turn(chains, self._workers.call("logprobs", chains, reference))

    def update(self, batches: Sequence[Batch], adam: Adam) -> tuple[list[Logprobs], float]:
        [(data, loss)] = batches
        chains = chained(data)
        logprobs, norm = self._workers.call("update", chains, adam.lr, loss.seed)
        return [by_turn(chains, logprobs)], norm

    def freeze_reference(self) -> None:
        """`GRPOTrainer` copies the weights that it is built with."""

    def export(self, folder: Path) -> None:
        self._workers.call("export", folder.absolute())

    def save(self, folder: Path) -> None:
        self._workers.call("save", folder.absolute())

    def load(self, folder: Path) -> None:
        assert "_workers" not in vars(self)
        self._checkpoint = folder.absolute()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if "_workers" in vars(self):
            self._workers.close(0 if kind is KeyboardInterrupt else 30)
