"""The types and limits of `params.yaml`. That file explains each param."""

import difflib
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from pydantic import ValidationError as PydanticError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from reprotune import UserError

Share = Annotated[float, Field(ge=0, lt=1)]
TopP = Annotated[float, Field(gt=0, le=1)]
RepoId = Annotated[str, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class TaskParams(Section):
    name: Literal["memory-routing"] = "memory-routing"
    reward: Literal["f1", "composite"] = "f1"


class DataParams(Section):
    path: str = "data/sample.jsonl"
    validation_share: Annotated[float, Field(gt=0, lt=0.5)] = 0.1
    test_share: Annotated[float, Field(ge=0, lt=0.5)] = 0.1
    max_rows: PositiveInt | None = None


class ModelParams(Section):
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: str = "main"
    path: str = "models/start"
    dtype: Literal["auto", "bfloat16", "float32"] = "auto"
    chat_template: str | None = None
    template_args: dict[str, Any] = {}
    max_tokens: PositiveInt = 2048
    max_too_long: Share = 0.05
    trust_remote_code: bool = False


class LoraParams(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32
    dropout: Share = 0.0
    targets: Literal["all-linear"] | Annotated[list[str], Field(min_length=1)] = "all-linear"


class TrainingParams(Section):
    """What SFT and GRPO have in common."""

    steps: NonNegativeInt | None = None
    epochs: PositiveFloat = 1
    lr: PositiveFloat = 1e-4
    warmup_steps: NonNegativeInt = 0
    decay: Literal["none", "linear", "cosine"] = "none"
    betas: Annotated[list[Share], Field(min_length=2, max_length=2)] = [0.9, 0.95]
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = 1.0
    validate_every: PositiveInt = 20
    validation_rows: PositiveInt = 200
    patience: PositiveInt | None = None


class SftParams(TrainingParams):
    batch_size: PositiveInt = 16


class SaveStateParams(Section):
    choose: Literal["best", "last"] = "best"


class GrpoParams(TrainingParams):
    prompts_per_step: PositiveInt = 8
    group_size: Annotated[int, Field(ge=2)] = 8
    max_new_tokens: PositiveInt = 32
    temperature: PositiveFloat = 1.0
    top_p: TopP = 1.0
    scale_advantages: bool = True
    loss: Literal["importance_sampling", "clipped"] = "clipped"
    clip_low: Share = 0.2
    clip_high: NonNegativeFloat = 0.2
    updates_per_batch: PositiveInt = 1
    refill_rounds: NonNegativeInt = 0
    kl_weight: NonNegativeFloat = 0.0
    kl_warning: PositiveFloat = 0.2


class EvaluateParams(Section):
    splits: list[Literal["validation", "test"]] = ["validation", "test"]
    max_rows: PositiveInt | None = None
    max_new_tokens: PositiveInt = 32
    temperature: NonNegativeFloat = 0.0
    top_p: TopP = 1.0


class GateParams(Section):
    min_score: float | None = None
    no_worse_than_base: bool = True


class ReleaseParams(Section):
    merge: bool = False
    merge_dtype: Literal["float32", "bfloat16"] = "float32"


class PushParams(Section):
    repos: list[RepoId] = []
    private: bool = True


class RuntimeParams(Section):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    micro_batch_tokens: PositiveInt | None = None
    checkpoint_seconds: NonNegativeFloat = 30
    checkpoint_steps: PositiveInt = 100
    trackers: list[Literal["wandb", "tensorboard"]] = []


class Params(Section):
    seed: NonNegativeInt = 0
    backend: Literal["local"] = "local"
    task: TaskParams = TaskParams()
    data: DataParams = DataParams()
    model: ModelParams = ModelParams()
    lora: LoraParams = LoraParams()
    sft: SftParams = SftParams()
    save_state: SaveStateParams = SaveStateParams()
    grpo: GrpoParams = GrpoParams()
    evaluate: EvaluateParams = EvaluateParams()
    gate: GateParams = GateParams()
    release: ReleaseParams = ReleaseParams()
    push: PushParams = PushParams()
    runtime: RuntimeParams = RuntimeParams()


def read_yaml(path: Path) -> Any:
    """YAML 1.2, as DVC reads it: `1e-05` is a float and `no` is a string."""
    try:
        return YAML(typ="safe", pure=True).load(path)
    except FileNotFoundError:
        raise UserError(f"{path} does not exist. Run this command in the project's folder.") from None
    except YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {error}") from None


def load_params(path: Path) -> Params:
    try:
        params = Params.model_validate(read_yaml(path))
    except PydanticError as error:
        raise UserError(f"{path}: " + f"\n{path}: ".join(map(_explain, error.errors()))) from None
    if "validation" not in params.evaluate.splits:
        raise UserError(f"{path}: evaluate.splits must include validation, on which the released model is chosen.")
    return params


def _explain(problem: ErrorDetails) -> str:
    name = ".".join(map(str, problem["loc"][:2])) or "the file"
    if problem["type"] == "extra_forbidden":
        known = Params().model_dump()
        names = [*known, *(f"{top}.{key}" for top, keys in known.items() if isinstance(keys, dict) for key in keys)]
        return f"{name} is not a param. Did you mean {difflib.get_close_matches(name, names, 1, 0)[0]}?"
    if problem["type"] == "string_pattern_mismatch" and name == "push.repos":
        return f"{name} holds {problem['input']!r}. Write each repository as owner/name."
    return f"{name} is {problem['input']!r}. {problem['msg']}."
