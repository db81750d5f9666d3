"""The back-end protocol on Tinker's SDK."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

import tinker
from tinker import ModelInput, SamplingClient

from reprotune import UserError
from reprotune.backends.chains import Chain, by_turn, chained
from reprotune.backends.protocol import Adam, Backend, Batch, Datum, Logprobs, Loss, Request, Sample, Sampling, Spend
from reprotune.backends.tinker.adapters import download_adapter
from reprotune.backends.tinker.service import Service
from reprotune.formats.params import Params
from reprotune.formats.storage import read_versioned
from reprotune.formats.support import ATTENTION, MLP
from reprotune.model.setup import MANIFEST
from reprotune.model.source import ADAPTER_CONFIG, Source

SCRATCH_SECONDS = 14 * 24 * 3600  # the life of a checkpoint that `keep` is not called on
_EXPORT_SECONDS = 3600  # the least that Tinker allows
_LOSSES: dict[str, Any] = {
    "cross_entropy": "cross_entropy",
    "importance_sampling": "importance_sampling",
    "clipped": "ppo",
}
_SEEDS = 2**31


class TinkerBackend(Backend):
    def __init__(self, params: Params, source: Source, adapter: Path | None, train: bool, spend: Spend) -> None:
        self._source, self._spend, self._service = source, spend, Service(params.runtime.tinker_seconds)
        self._targets = ATTENTION | MLP if params.lora.targets == "all-linear" else set(params.lora.targets)
        self._sampler: SamplingClient | None = None  # of today's weights
        session, wait = self._service.session, self._service.wait
        if adapter:
            if not self.holds(adapter):
                stage = read_versioned(adapter / MANIFEST)["stage"]
                raise UserError(
                    f"{adapter} points to {_remote(adapter)}, which has expired, was deleted or is another account's. "
                    f"Train it again with `dvc repro -f -s {stage}`, and then run `dvc repro`."
                )
            self._targets = set(json.loads((adapter / ADAPTER_CONFIG).read_bytes())["target_modules"])
            self._trainer = wait(lambda: session.create_training_client_from_state(_remote(adapter)).result())
        elif train:
            # PEFT's all-linear leaves the output layer out, and so do we.
            parts: Any = {"train_attn": self._targets >= ATTENTION, "train_mlp": self._targets >= MLP}
            parts |= {"train_unembed": False, "rank": params.lora.rank, "seed": params.seed % _SEEDS}
            self._trainer = wait(lambda: session.create_lora_training_client(source.location, **parts).result())
        else:
            self._sampler = wait(lambda: session.create_sampling_client(base_model=source.location).result())

    def sample(self, requests: Sequence[Request], sampling: Sampling) -> list[Sample]:
        """Equal prompts are one call, whose prefill Tinker shares, under the first one's seed."""
        if self._sampler is None:
            self._sampler = self._service.result(self._trainer.save_weights_and_get_sampling_client())
        groups = defaultdict(list)
        for index, request in enumerate(requests):
            groups[tuple(request.prompt)].append(index)
        self._spend("prefill", sum(len(request.prompt) for request in requests))
        how: Any = {"max_tokens": sampling.max_new_tokens, "stop": sorted(sampling.stop_tokens)}
        how |= {"temperature": sampling.temperature, "top_p": sampling.top_p}
        futures = [
            self._sampler.sample(
                ModelInput.from_ints(list(prompt)),
                len(members),
                tinker.SamplingParams(seed=requests[members[0]].seed % _SEEDS, **how),
            )
            for prompt, members in groups.items()
        ]
        found = {
            index: Sample(drawn.tokens, drawn.logprobs or [])
            for members, future in zip(groups.values(), futures, strict=True)
            for index, drawn in zip(members, self._service.result(future).sequences, strict=True)
        }
        self._spend("sampled", sum(len(sample.tokens) for sample in found.values()))
        return [found[index] for index in range(len(requests))]

    def logprobs(self, data: Sequence[Datum], temperature: float = 1.0, reference: bool = False) -> Logprobs:
        assert temperature == 1
        chains = chained(data)
        if not reference:
            return self._collect(chains, self._submit(self._trainer.forward, chains, Loss()))
        self._spend("prefill", sum(len(chain.tokens) for chain in chains))
        futures = [self._reference.compute_logprobs(ModelInput.from_ints(chain.tokens)) for chain in chains]
        scored: list[Any] = [self._service.result(future) for future in futures]
        return by_turn(chains, (row[1 - len(chain.tokens) :] for chain, row in zip(chains, scored, strict=True)))

    def update(self, batches: Sequence[Batch], adam: Adam) -> tuple[list[Logprobs], float | None]:
        """The step is submitted before any result is read, so that Tinker runs them all in one cycle."""
        chains = [chained(data) for data, _ in batches]
        work = zip(chains, batches, strict=True)
        futures = [self._submit(self._trainer.forward_backward, rows, loss) for rows, (_, loss) in work]
        step = self._trainer.optim_step(
            tinker.AdamParams(
                learning_rate=adam.lr,
                beta1=adam.betas[0],
                beta2=adam.betas[1],
                eps=adam.eps,
                weight_decay=adam.weight_decay,
                grad_clip_norm=adam.clip_norm or 0.0,
            )
        )
        self._sampler = None
        logprobs = list(map(self._collect, chains, futures))
        return logprobs, (self._service.result(step).metrics or {}).get("unclipped_grad_l2:mean")

    def freeze_reference(self) -> None:
        saved = self._service.result(self._trainer.save_weights_for_sampler(_name(), SCRATCH_SECONDS))
        self._reference = self._sampler = self._service.result(self._trainer.create_sampling_client(saved.path))

    def export(self, folder: Path) -> str:
        remote = self.save(folder)
        exported = self._service.result(self._trainer.save_weights_external(_name(), _EXPORT_SECONDS)).path
        urls = self._service.ask(lambda rest: rest.get_external_weights_urls(exported)).urls
        download_adapter(urls, self._source, self._targets, folder, self._service.seconds)
        return remote

    def save(self, folder: Path) -> str:
        return self._service.result(self._trainer.save_state(_name(), SCRATCH_SECONDS)).path

    def load(self, folder: Path) -> None:
        resumed = self._service.session.create_training_client_from_state_with_optimizer(_remote(folder))
        self._trainer, self._sampler = self._service.result(resumed), None

    def holds(self, folder: Path) -> bool:
        return self._service.has(_remote(folder))

    def keep(self, folder: Path) -> None:
        self._service.ask(lambda rest: rest.set_checkpoint_ttl_from_tinker_path(_remote(folder), None))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._service.close("success" if kind is None else "interrupted")

    def _submit(self, call: Any, chains: list[Chain], loss: Loss) -> Any:
        if not chains:
            return None
        self._spend("trained", sum(len(chain.weights) for chain in chains))
        clip = dict(zip(("clip_low_threshold", "clip_high_threshold"), loss.clip, strict=True))
        data = [_datum(chain, loss) for chain in chains]
        return call(data, _LOSSES[loss.kind], clip if loss.kind == "clipped" else None)

    def _collect(self, chains: list[Chain], future: Any) -> Logprobs:
        outputs = self._service.result(future).loss_fn_outputs if chains else []
        return by_turn(chains, (output["logprobs"].data for output in outputs))


def _datum(chain: Chain, loss: Loss) -> tinker.Datum:
    inputs: Any = {"target_tokens": chain.tokens[1:]}
    if loss.kind == "cross_entropy":
        inputs |= {"weights": chain.weights}
    else:
        inputs |= {"advantages": chain.weights, "logprobs": chain.sampled}
    return tinker.Datum(ModelInput.from_ints(chain.tokens[:-1]), inputs)


def _name() -> str:
    """The SDK answers a name that is taken by trying again, which looks like a hang."""
    return f"reprotune-{uuid4().hex}"


def _remote(adapter: Path) -> str:
    manifest = read_versioned(adapter / MANIFEST)
    if not manifest["remote"]:
        raise UserError(
            f"{adapter} was trained with backend {manifest['backend']}, and Tinker can only go on from its own states. "
            "Run `dvc repro -f -s sft` and then `dvc repro`, or set backend back."
        )
    return str(manifest["remote"])
