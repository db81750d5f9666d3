"""Assemble an adapter, its tokenizer, the task's settings and a model card in one folder."""

import shutil
from pathlib import Path

from reprotune import UserError
from reprotune.formats.examples import read_split
from reprotune.formats.storage import read_versioned
from reprotune.model.setup import Setup
from reprotune.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from reprotune.report.findings import Findings
from reprotune.shipping.card import model_card
from reprotune.shipping.manifest import Release

MERGED = "merged"


def assemble(setup: Setup, adapter: Path, folder: Path, evidence: tuple[Findings, Path] | None) -> None:
    """`evidence` is the report's findings with the prepared data. Without it the model has not passed the gate."""
    params = setup.params
    if folder.exists() and any(folder.iterdir()):
        raise UserError(f"{folder} is not empty. Name a new folder, or remove that one.")
    setup.verify(adapter)
    folder.mkdir(parents=True, exist_ok=True)
    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        shutil.copyfile(adapter / name, folder / name)
    setup.chat.tokenizer.save_pretrained(folder)
    gate_failures = ["it was exported without an evaluation"]
    if evidence:
        findings, prepared = evidence
        gate_failures = findings.gate_failures
        card = model_card(params, setup.origin["base"], findings, read_versioned(prepared / "manifest.json")["hash"])
        (folder / "README.md").write_text(card, "utf-8", newline="\n")
        if params.release.merge:
            from reprotune.shipping.merging import merge

            rows = read_split(prepared, "validation")[:4]
            probes = [setup.chat.prompt(row.messages)[: setup.chat.max_tokens] for row in rows]
            merge(setup, adapter, folder / MERGED, probes)
    needed = {"task": True, "model": {"dtype", "template_args", "max_tokens"}, "evaluate": {"max_new_tokens"}}
    Release.seal(folder, setup.origin["base"], params.model_dump(include=needed), gate_failures)  # type: ignore[arg-type]
