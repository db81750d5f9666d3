"""The report stage and the gate, on predictions written by hand."""

import json
import shutil
import subprocess
import time
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import BertConfig, BertModel

from reprotune import UserError
from reprotune.evaluation.findings import Findings
from reprotune.evaluation.regressions import gate
from reprotune.formats.examples import Example
from reprotune.formats.predictions import Evaluation, Prediction, write_evaluations
from reprotune.formats.storage import read_versioned, write_csv, write_versioned
from reprotune.model import embedder
from reprotune.release.card import model_card
from stages import project, report
from tests import tiny
from tests.rows import parse_params

ROWS = 40
LABELS = ["billing"] * 20 + ["delivery"] * 20


def right(count):
    return [1.0] * count + [0.0] * (ROWS - count)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_versioned(project.PREPARED / "manifest.json", {})
    write_versioned(project.GRPO / "training.json", {"trend": None, "causes": []})
    for split in ("train", "validation", "test"):
        rows = [
            Example([{"role": "user", "content": f"about {label}"}], {"labels": [label]}, f"{split}{row}")
            for row, label in enumerate(LABELS)
        ]
        tiny.write_jsonl(project.PREPARED / f"{split}.jsonl", map(vars, rows))


def reported(gate=None, reply=None, groups=None, **scores):
    """Runs the report stage. A stage with no scores was skipped."""
    for name, values in scores.items():
        replies = [[{"role": "assistant", "content": reply or label}] for label in LABELS]
        splits = {}
        for split in ("validation", "test"):
            rows = [
                Prediction(f"{split}{row}", replies[row], LABELS[row], score, score, False, {}, 1, 1)
                for row, score in enumerate(values)
            ]
            rows = [replace(found, group=groups and str(row % groups)) for row, found in enumerate(rows)]
            splits[split] = Evaluation(rows, {}, [])
        write_evaluations(project.predictions(name), splits)
    for stage in ("sft", "dpo", "grpo"):
        steps, validations = project.curves(stage)
        write_csv(steps, [{"step": 1}] * (stage in scores), ["step"])
        write_csv(validations, [], ["step"])
    task = {"name": "classify", "labels": ["billing", "delivery"], "multi_label": False}
    report.run(parse_params({"task": task, "gate": gate or {}}))
    return Findings.restored(read_versioned(project.FINDINGS))


def test_the_headline_is_the_release_against_the_base_model_and_the_strongest_baseline():
    findings = reported(base=right(0), sft=right(36), grpo=right(36))
    first, second, passed, sft, grpo, *_ = findings.sentences()
    assert first.startswith("Verdict: learning. The released model, SFT, has accuracy 0.900 on 40 test rows.")
    assert second.startswith("Against the strongest baseline, TF-IDF baseline (1.000): -0.100")
    assert (passed, sft[:16], grpo[:17]) == ("Gate passed.", "SFT added +0.900", "GRPO added +0.000")
    metrics = read_versioned(project.METRICS / "report.json")["test"]
    assert (metrics["gain"], metrics["sft_gain"], metrics["grpo_gain"]) == (0.9, 0.9, 0)


@pytest.mark.parametrize("trained", [["sft"], ["grpo"], []])
def test_a_skipped_stage_is_no_model(trained):
    findings = reported(base=right(25), **dict.fromkeys(trained, right(39)))
    card = model_card(parse_params({}), {"name": "a/b", "revision": "c"}, findings, "hash", False)
    texts = [card.partition("## Params")[0], *(Path(f"metrics/report.{kind}").read_text() for kind in ("json", "html"))]
    for text in texts:
        assert [stage for stage in ("sft", "grpo") if stage in text.lower()] == trained
    assert (findings.chosen, bool(findings.gate_failures)) == ([*trained, "base"][0], not trained)


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        ({"base": right(0), "sft": right(0)}, "only equals that of the base model"),
        ({"base": right(0), "sft": right(20)}, "only equals that of the constant guess"),
        ({"base": right(30), "sft": right(25)}, "below that of the base model"),
        ({"base": right(40), "sft": right(40)}, "set gate.strict to false"),
        ({"base": right(0), "sft": right(21), "reply": "delivery"}, "same reply to every"),
        ({"base": right(0), "sft": [1.0] * 30 + [None] * 10}, "10 of 40 validation rows ungraded"),
        ({"base": right(38), "sft": [1.0] * 37 + [None] * 3}, "only equals that of the base model"),
    ],
)
def test_the_default_gate_fails(run, reason):
    assert reason in " ".join(reported(**run).gate_failures)


def test_a_tie_with_a_perfect_base_model_can_be_allowed():
    findings = reported({"strict": False}, base=right(40), sft=right(40))
    assert (findings.gate_failures, findings.verdict) == ([], "inconclusive")


def test_a_model_gains_nothing_from_ungraded_hard_rows():
    findings = reported(base=right(0), sft=right(30), grpo=right(28)[:30] + [None] * 10)
    assert (findings.chosen, findings.gate_failures) == ("sft", [])
    assert {score.rows for score in findings.scores["test"].values()} == {30}


def test_rows_of_one_group_are_one_piece_of_evidence():
    assert reported(base=right(0), sft=right(40), groups=3).verdict == "inconclusive"


def test_without_a_network_the_report_goes_on_and_says_so():
    start = time.monotonic()
    assert embedder.fetch() is None
    assert time.monotonic() - start < 5
    findings = reported(base=right(0), sft=right(40))
    assert findings.baselines == ["constant", "tfidf"]
    assert "embedder baseline is left out" in findings.sentences()[-1]


def test_the_embedder_is_downloaded_once_and_is_a_baseline(hub, tmp_path, monkeypatch):
    tokenizer = tiny.tokenizer()
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    BertModel(BertConfig(vocab_size=len(tokenizer), **shape)).save_pretrained(tmp_path / "bert")
    tokenizer.save_pretrained(tmp_path / "bert")
    hub.add(embedder.NAME, tmp_path / "bert")
    monkeypatch.setattr(embedder, "COMMIT", hub.head(embedder.NAME))
    assert reported(base=right(0), sft=right(30)).scores["test"]["embedder"].mean == 1
    hub.requests.clear()
    texts = ["a much longer text than the other one", "short"]
    together, alone = (embedder.embed(embedder.fetch(), batch)[-1] for batch in (texts, texts[1:]))
    assert together == pytest.approx(alone, abs=1e-5)
    assert hub.requests == []


def commit(*paths):
    identity = ["-c", "user.name=tests", "-c", "user.email=tests@example.invalid"]
    for command in (["init", "-q"], ["add", *paths], [*identity, "commit", "-qm", "Run"]):
        subprocess.run(["git", *command], check=True)


def test_the_gate_command_decides_from_git_alone_where_it_can():
    reported(base=right(0), sft=right(38))
    commit("metrics/report.json")

    def checked(score, against="HEAD"):
        reported(base=right(0), sft=right(score))
        shutil.rmtree("data/predictions")
        return list(gate(against))

    assert checked(21, None) == ["Gate passed."]
    assert "not clearly worse" in checked(39)[1]
    for score, message in [(10, "Gate failed: .* constant guess"), (21, "is clearly worse"), (36, "dvc fetch")]:
        with pytest.raises(UserError, match=message):
            checked(score)


def test_the_gate_command_pairs_the_predictions_where_the_metrics_are_close():
    reported(base=right(0), sft=right(36))
    commit("metrics/report.json", "data/predictions")
    reported(base=right(0), sft=right(34))
    assert "not clearly worse than the one at HEAD: -0.050" in list(gate("HEAD"))[1]
    reported(base=right(0), sft=right(28))
    assert json.loads(Path("metrics/report.json").read_text())["gate"] == "passed"
    with pytest.raises(UserError, match=r"is clearly worse .* -0\.200"):
        list(gate("HEAD"))
