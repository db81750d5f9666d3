"""Refuse, before any work, params that contradict each other or that the back end cannot honour."""

from collections.abc import Iterator

from reprotune import UserError
from reprotune.backends.support import unsupported
from reprotune.formats.params import Params
from reprotune.training.losses import POLICY_LOSSES


def consistent(params: Params) -> Params:
    if problems := [*_conflicts(params), *unsupported(params)]:
        raise UserError("\n".join(f"params.yaml: {problem}" for problem in problems))
    return params


def _conflicts(params: Params) -> Iterator[str]:
    if params.grpo.loss not in POLICY_LOSSES:
        yield f"grpo.loss is {params.grpo.loss!r}. Choose from {', '.join(POLICY_LOSSES)}."
    for stage, options in {"dpo": params.dpo, "grpo": params.grpo}.items():
        for name in ("epochs", "validate_every"):
            if getattr(options, name) == "auto":
                yield f"{stage}.{name} is auto, which only sft.{name} takes. Give a number."
    if params.teacher.url and not params.teacher.model:
        yield "teacher.url is set, and teacher.model is not. Name the model that the endpoint serves."
    if params.distill.share and params.grpo.steps == 0:
        yield "Distillation runs in the grpo stage. Set grpo.steps above 0, or distill.share to 0."
    if "validation" not in params.evaluate.splits:
        yield "evaluate.splits must include validation, on which the released model is chosen."
    if params.lora.rank == 0 and (dtype := params.model.dtype) in ("bfloat16", "float16"):
        yield f"lora.rank 0 trains all weights, whose small updates {dtype} would round away. Set model.dtype to auto."
    if params.lora.rank == 0 and params.model.quantize:
        yield "lora.rank 0 trains all weights, which 4 bits cannot do. Raise it, or set model.quantize to null."
    if params.lora.rank == 0 and params.release.merge:
        yield "lora.rank 0 releases a whole model, so there is nothing to merge. Set release.merge to false."
    for number, phase in enumerate(phases := params.grpo.curriculum, 1):
        ends = phase.steps or phase.until_above or phase.until_below
        where = f"grpo.curriculum, phase {number},"
        if number < len(phases) and not ends:
            yield f"{where} never ends. Give it steps, until_above or until_below."
        if number == len(phases) and ends:
            yield f"{where} is the last, and lasts until grpo.steps. Remove its steps and bounds."
        if number == 1 and phase.back_below:
            yield f"{where} has no earlier phase to go back to. Remove its back_below."
        if number == 1 and phase.worst_domains:
            yield f"{where} has no earlier phase in which to find the worst domains. Put one before it."
