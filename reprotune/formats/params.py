"""The types and limits of `params.yaml`. That file explains each param."""

import difflib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)
from pydantic import ValidationError as PydanticError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from reprotune import UserError

Share = Annotated[float, Field(ge=0, lt=1)]
Name = Annotated[str, BeforeValidator(lambda given: str(given) if isinstance(given, int) else given)]  # as in [0, 1]
Auto = Literal["auto"]  # `training/automatic.py` replaces it with a number
TopP = Annotated[float, Field(gt=0, le=1)]
RepoId = Annotated[str, Field(pattern=r"^\w[\w.-]*/\w[\w.-]*$")]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


S = TypeVar("S", bound=Section)


class TaskSection(Section):
    """Each task validates its own params, when it is opened."""

    model_config = ConfigDict(extra="allow")
    name: str | None = None


class DataParams(Section):
    path: str = "data/sample.jsonl"
    validation_share: Annotated[float, Field(gt=0, lt=0.5)] = 0.1
    test_share: Annotated[float, Field(ge=0, lt=0.5)] = 0.1
    max_rows: PositiveInt | None = None
    difficulty_column: str = "difficulty"
    group_column: str | None = None
    encoding: str = "utf-8"


class ModelParams(Section):
    name: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    revision: str = "main"
    path: str = "models/start"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantize: Literal["4bit"] | None = None
    chat_template: str | None = None
    template_args: dict[str, Any] = {}
    max_tokens: PositiveInt = 2048
    thinking_tokens: NonNegativeInt | None = None
    max_too_long: Share = 0.05
    trust_remote_code: bool = False


class LoraParams(Section):
    rank: NonNegativeInt = 16
    alpha: PositiveFloat = 32
    dropout: Share = 0.0
    targets: Literal["all-linear"] | Annotated[list[str], Field(min_length=1)] = "all-linear"


class TrainingParams(Section):
    """What SFT and GRPO have in common."""

    steps: NonNegativeInt | None = None
    epochs: PositiveFloat | Auto = 1.0
    lr: PositiveFloat | Auto = 1e-4
    warmup_steps: NonNegativeInt = 0
    decay: Literal["none", "linear", "cosine"] = "none"
    betas: Annotated[list[Share], Field(min_length=2, max_length=2)] = [0.9, 0.95]
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat | None = 1.0
    validate_every: PositiveInt | Auto = 20
    validation_rows: PositiveInt = 200
    patience: PositiveInt | None = None
    trl: dict[str, Any] = {}


class SftParams(TrainingParams):
    batch_size: PositiveInt | Auto = 16

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, given: Any) -> Any:
        """Release 0.7.0 stored `optimizer`, and both of its values now mean AdamW."""
        if isinstance(given, dict) and given.get("optimizer") in ("auto", "adamw"):
            return {name: value for name, value in given.items() if name != "optimizer"}
        return given


class SaveStateParams(Section):
    choose: Literal["best", "last"] = "best"


class DpoParams(TrainingParams):
    steps: NonNegativeInt | None = 0
    batch_size: PositiveInt = 16
    beta: PositiveFloat = 0.1


class EndpointParams(Section):
    url: Annotated[str, Field(pattern=r"^https?://[^\s@?#]+$")] | None = None
    model: str | None = None
    options: dict[str, Any] = {}


class TeacherParams(EndpointParams):
    min_reward: float | None = None


class DistillParams(Section):
    share: Annotated[float, Field(ge=0, le=1)] = 0.0
    name: str | None = None
    revision: str = "main"
    path: str = "models/start"
    backend: Literal["local", "tinker"] | None = None


class JudgeParams(EndpointParams):
    rubric: str = "A good reply is correct, does what was asked, and is no longer than it needs to be."
    mode: Literal["score", "rank"] = "score"


class Phase(Section):
    """It ends after `steps`, or sooner once it has had `min_steps` and every bound on a rolling metric holds.

    After `min_steps`, a metric under its `back_below` returns to the phase before.
    """

    mix: dict[Name, NonNegativeFloat] = {}
    steps: PositiveInt | None = None
    min_steps: PositiveInt = 1
    until_above: dict[str, float] = {}
    until_below: dict[str, float] = {}
    back_below: dict[str, float] = {}
    worst_domains: PositiveInt | None = None
    show_difficulty: bool = False

    @model_validator(mode="after")
    def _can_be_drawn(self) -> Self:
        if self.mix and not any(self.mix.values()):
            raise ValueError("Give at least one difficulty a weight above 0")
        return self


class GrpoParams(TrainingParams):
    prompts_per_step: PositiveInt = 8
    group_size: Annotated[int, Field(ge=2)] = 8
    max_new_tokens: NonNegativeInt = 32
    temperature: PositiveFloat = 1.0
    top_p: TopP = 1.0
    scale_advantages: bool = True
    positive_only: bool = False
    turn_credit: Annotated[float, Field(ge=0, le=1)] = 0.0
    discount: Annotated[float, Field(ge=0, le=1)] = 0.9
    loss: str = "clipped"
    clip_low: Share = 0.2
    clip_high: NonNegativeFloat = 0.2
    updates_per_batch: PositiveInt = 1
    refill_rounds: NonNegativeInt = 0
    kl_weight: NonNegativeFloat = 0.0
    rehearsal: NonNegativeFloat = 0.0
    kl_warning: PositiveFloat = 0.2
    curriculum: list[Phase] = []
    curriculum_window: PositiveInt = 512


class EvaluateParams(Section):
    splits: list[Literal["validation", "test"]] = ["validation", "test"]
    max_rows: PositiveInt | None = None
    max_new_tokens: NonNegativeInt = 32
    temperature: NonNegativeFloat = 0.0
    top_p: TopP = 1.0
    constrained: bool = False  # as in 0.5.0, whose params and releases lack it
    pass_at: list[PositiveInt] = []
    pass_temperature: PositiveFloat = 0.8
    pass_rows: PositiveInt | None = None


class GateParams(Section):
    min_score: float | None = None
    no_worse_than_base: bool = True
    no_worse_than_constant: bool = True
    strict: bool = True
    max_ungraded: Share = 0.1


class ReleaseParams(Section):
    merge: bool = False
    merge_dtype: Literal["float32", "bfloat16"] = "float32"
    gguf: Literal["f16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"] | None = None


class PushParams(Section):
    repos: list[RepoId] = []
    private: bool = True


class RuntimeParams(Section):
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    processes: Literal["auto"] | PositiveInt = "auto"
    micro_batch_tokens: PositiveInt | None = None
    gradient_checkpointing: bool = False
    episodes_at_once: PositiveInt = 32
    environment_seconds: PositiveFloat = 60
    reward_seconds: PositiveFloat = 600
    concurrent_calls: PositiveInt = 8
    call_seconds: PositiveFloat = 120
    call_budget: PositiveInt = 10_000
    checkpoint_seconds: NonNegativeFloat = 30
    checkpoint_steps: PositiveInt = 100
    trackers: list[Literal["wandb", "tensorboard"]] = []
    accelerate_config: str | None = None
    token_budget: PositiveInt | None = None
    tinker_seconds: PositiveFloat = 1800


class Params(Section):
    seed: NonNegativeInt = 0
    backend: Literal["local", "tinker", "trl"] = "local"
    task: TaskSection = TaskSection()
    data: DataParams = DataParams()
    teacher: TeacherParams = TeacherParams()
    model: ModelParams = ModelParams()
    lora: LoraParams = LoraParams()
    sft: SftParams = SftParams()
    save_state: SaveStateParams = SaveStateParams()
    dpo: DpoParams = DpoParams()
    grpo: GrpoParams = GrpoParams()
    distill: DistillParams = DistillParams()
    judge: JudgeParams = JudgeParams()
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


def flattened(sections: Mapping[str, Any]) -> dict[str, Any]:
    return {
        f"{name}.{key}" if key else name: value
        for name, section in sections.items()
        for key, value in (section.items() if isinstance(section, dict) else [("", section)])
    }


def load_params(path: Path) -> Params:
    return validated(Params, read_yaml(path), str(path))


def validated(kind: type[S], content: Any, file: str, prefix: str = "") -> S:
    """`prefix` is the dotted name of the section, with its dot."""
    try:
        return kind.model_validate(content)
    except PydanticError as error:
        problems = dict.fromkeys(_explain(problem, prefix, list(_names(kind, prefix))) for problem in error.errors())
        raise UserError("\n".join(f"{file}: {problem}" for problem in problems)) from None


def _explain(problem: ErrorDetails, prefix: str, names: list[str]) -> str:
    path = [*prefix.split(".")[:-1], *map(str, problem["loc"])]
    if problem["type"] == "extra_forbidden":
        name = ".".join(path)
        return f"{name} is not a param. Did you mean {difflib.get_close_matches(name, names, 1, 0)[0]}?"
    # Beside params, pydantic's path holds the types that it tried, such as `list[str]`.
    name = ".".join(part for part in path if part.isdigit() or any(part in known.split(".") for known in names))
    if problem["type"] == "string_pattern_mismatch" and name.startswith("push.repos"):
        return f"push.repos holds {problem['input']!r}. Write each repository as owner/name."
    shown = "not valid" if "://" in str(problem["input"]) else repr(problem["input"])  # a URL may hold a password
    return f"{name or 'the file'} is {shown}. {problem['msg'].removeprefix('Value error, ')}."


def _names(kind: Any, prefix: str) -> Iterator[str]:
    """Every param's dotted name."""
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        for name, field in kind.model_fields.items():
            yield prefix + name
            yield from _names(field.annotation, f"{prefix}{name}.")
    for inner in get_args(kind):
        yield from _names(inner, prefix)
