"""Assemble trained weights, their tokenizer, the task's settings and a model card in one folder."""

import shutil
from dataclasses import replace
from pathlib import Path

from reprotune import UserError
from reprotune.chat.template import QUESTION
from reprotune.episodes.protocol import Task
from reprotune.episodes.rollouts import is_constrained
from reprotune.evaluation.findings import Findings
from reprotune.formats.examples import read_split, stream_split
from reprotune.formats.storage import read_versioned
from reprotune.model.setup import Setup, trained_with
from reprotune.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_whole
from reprotune.release.card import model_card
from reprotune.release.gguf import write_gguf
from reprotune.release.manifest import Release
from reprotune.release.ollama import modelfile
from reprotune.tasks import task_params

MERGED, GGUF = "merged", "gguf"


def assemble(setup: Setup, adapter: Path, folder: Path, prepared: Path, findings: Findings | None) -> None:
    """Without the report's `findings`, the model has not passed the gate."""
    setup = setup.following(adapter).sized(stream_split(prepared, "train"))
    params, whole = setup.params, is_whole(adapter)
    settings = task_params(params, prepared)
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Name a new folder, or remove that one.")
    folder.mkdir(parents=True, exist_ok=True)
    for name in _whole_files(adapter) if whole else (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        shutil.copyfile(adapter / name, folder / name)
    setup.source.copy_settings(folder, setup.chat.stop_tokens)
    task = settings.task(params)
    if not (is_bare := setup.chat.save(folder, task.prompt(QUESTION))):
        print("The chat template cannot carry this task's prompt. Outside reprotune, supply it with each request.")
    gate_failures = ["it was exported without an evaluation"]
    if findings:
        gate_failures = findings.gate_failures
        findings = replace(findings, notes=[*findings.notes, *_add_formats(setup, task, adapter, folder, prepared)])
        data_hash = read_versioned(prepared / "manifest.json")["hash"]
        card = model_card(params, setup.origin["base"], findings, data_hash, whole, is_bare)
        (folder / "README.md").write_text(card, "utf-8", newline="\n")
    model = {"dtype", "quantize", "template_args", "max_tokens", "thinking_tokens"}
    needed = {"model": model, "evaluate": {"max_new_tokens"}}
    stored = {"task": settings.model_dump(exclude={*settings.private})} | params.model_dump(include=needed)
    stored["evaluate"]["constrained"] = is_constrained(params)
    temperature = findings.temperature if findings else 1.0
    facts = setup.chat.json_tools_only, temperature, trained_with(adapter)
    Release(setup.origin["base"], stored, gate_failures, {}, *facts).seal(folder)


def _add_formats(setup: Setup, task: Task, adapter: Path, folder: Path, prepared: Path) -> list[str]:
    """Write the merged model and the GGUF file that params ask for, and return what the card says of them."""
    options, chat, notes = setup.params.release, setup.chat, []
    whole = folder if is_whole(adapter) else folder / MERGED
    if options.merge or (options.gguf and whole != folder):
        from reprotune.release.merging import merge

        rows = read_split(prepared, "validation")[:4]
        probes = [[*turn.prompt, *turn.reply] for row in rows for turn in chat.expressible_turns(row.messages)[-1:]]
        merge(setup, adapter, whole, [tokens[: chat.max_tokens] for tokens in probes or [chat.prompt(rows[0].prompt)]])
        chat.save(whole, task.prompt(QUESTION))
    if options.gguf:
        print(*(notes := [write_gguf(setup, task, whole, folder / GGUF, prepared)]))
        (folder / GGUF / "Modelfile").write_text(modelfile(chat, task.prompt(QUESTION)), "utf-8", newline="\n")
        if not options.merge and whole != folder:
            shutil.rmtree(whole)
    return notes


def _whole_files(model: Path) -> list[str]:
    """Weights are named even where there are none, so that copying them fails."""
    weights = [path.name for path in model.glob("model*.safetensors*")] or ["model.safetensors"]
    return ["config.json", *weights, *(path.name for path in model.glob("*.py"))]
