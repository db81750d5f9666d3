import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from reprotune import UserError
from reprotune.evaluation.comparison import compare
from reprotune.evaluation.findings import Findings, breakdown, weigh
from reprotune.evaluation.intervals import mean_interval, paired_interval, verdict
from reprotune.evaluation.page import render_page
from reprotune.formats.examples import read_split
from reprotune.formats.params import GateParams
from reprotune.formats.predictions import Evaluation, Prediction
from reprotune.tasks.memory_routing import MemoryRouting

HOSTILE = '</div></td><script>document.title="ran"</script><img src=x onerror="document.title=\'ran\'"> **b** {{ 7*7 }}'
TRAINING = {"steps": 8, "trend": 0.1, "causes": []}


def evaluation(run, split, score, reply="none"):
    rows = [
        Prediction(
            row.id, [*row.prompt, {"role": "assistant", "content": reply}], row.answer, score, score, False, {}, 9, 2
        )
        for row in read_split(run.prepared, split)
    ]
    return Evaluation(rows, {"exact": score}, [{"group": reply, "rows": 3, "score": score}])


def models(run, reply="none", **scores):
    return {
        name: {
            split: evaluation(run, split, score, reply)
            for split, score in zip(("validation", "test"), pair, strict=True)
        }
        for name, pair in scores.items()
    }


def test_pitfall_26_a_model_does_not_beat_itself_and_other_rows_are_refused():
    scores = {str(row): row % 3 / 2 for row in range(50)}
    same = paired_interval(scores, scores)
    assert same.low <= 0 <= same.high
    assert verdict(same) != "learning"
    with pytest.raises(UserError, match="different rows"):
        paired_interval(scores, scores | {"another": 1.0})


def test_pairing_finds_a_small_steady_gain_between_noisy_rows():
    before = {str(row): float(value) for row, value in enumerate(np.random.default_rng(0).random(60))}
    after = {row: value + 0.01 for row, value in before.items()}
    assert verdict(paired_interval(before, after)) == "learning"
    assert verdict(paired_interval(after, before)) == "not learning"


def test_the_interval_has_the_textbook_width():
    interval = mean_interval([0.0, 1.0] * 200)
    assert (interval.low, interval.high) == pytest.approx((0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025), abs=0.005)


def test_the_choice_and_the_gate_use_validation_and_the_verdict_uses_test(run):
    scored = models(run, base=(0.5, 0.0), sft=(0.4, 0.6), grpo=(0.3, 0.9))
    findings = weigh(MemoryRouting(), scored, run.prepared, TRAINING, GateParams(min_score=0.45, strict=False))
    assert (findings.chosen, findings.verdict, len(findings.gate_failures)) == ("sft", "learning", 2)
    assert findings.scores["test"]["tfidf"].mean > findings.scores["test"]["constant"].mean > 0
    assert Findings.restored(findings.stored()) == findings
    assert (
        weigh(
            MemoryRouting(), scored, run.prepared, TRAINING, GateParams(no_worse_than_base=False, strict=False)
        ).gate_failures
        == []
    )


def test_an_evaluation_that_cut_replies_short_is_named(run):
    scored = models(run, base=(0, 0), sft=(1, 1), grpo=(1, 1))
    rows = scored["sft"]["test"].predictions
    rows[:] = [replace(row, truncated=True) for row in rows]
    [cause] = weigh(MemoryRouting(), scored, run.prepared, TRAINING, GateParams()).causes
    assert "Raise evaluate.max_new_tokens" in cause


def test_a_comparison_lists_what_changed_on_the_rows_with_the_same_prompt_and_answer(run):
    before = evaluation(run, "test", 0.5)
    first, *rest = before.predictions
    found = compare(before, replace(before, predictions=[*rest, replace(first, score=0.0)]))
    assert [(row["id"], row["change"]) for row in found.changed] == [(first.id, -0.5)]
    new = [replace(first, expected="other", score=0.0), *rest[1:], replace(rest[0], id="new", score=0.0)]
    shared = compare(before, replace(before, predictions=new))
    assert (shared.gain.rows, shared.gain.mean, shared.left_out) == (len(rest) - 1, 0, 3)
    with pytest.raises(UserError, match="no held-out row with the same prompt and answer"):
        compare(before, replace(before, predictions=new[:1]))


@pytest.fixture
def page(run):
    scored = models(run, HOSTILE, base=(0.1, 0.1), sft=(0.4, 0.4), grpo=(0.9, 0.9))
    rows = scored["grpo"]["test"].predictions
    rows[3] = replace(rows[3], score=0.0, expected="THE WORST")
    findings = weigh(MemoryRouting(), scored, run.prepared, TRAINING, GateParams())
    curves = {"sft": [{"step": step, "loss": 1 / step, "trained_tokens": 2} for step in range(1, 2001)], "grpo": []}
    return render_page(findings, scored, curves)


def test_the_page_is_self_contained_and_starts_with_the_worst_example(page):
    assert not re.search(r"<(script|img|link)|https?:", page)
    assert "THE WORST" in page.partition('id="examples"')[2].split("<tr>")[2]
    assert "<td>4,000</td>" in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_model_output_stays_text_in_a_browser(page, tmp_path):
    # Without the content policy, so that escaping alone has to hold.
    (tmp_path / "page.html").write_text(re.sub("<meta http-equiv.*", "", page))
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [
        *quiet.split(),
        "disable-sync",
        "host-resolver-rules=MAP * ~NOTFOUND",
        f"user-data-dir={tmp_path / 'profile'}",
        "dump-dom",
    ]
    flags += ["no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = ["chromium", *(f"--{flag}" for flag in flags), (tmp_path / "page.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>reprotune report: learning</title>" in shown
    assert HOSTILE.replace("<", "&lt;").replace(">", "&gt;") in shown
    assert "<img" not in shown
    assert "<polyline" in shown


def test_rows_without_a_verdict_are_left_out_and_the_reward_gets_its_own_interval(run):
    scored = models(run, base=(0.0, 0.0), sft=(0.5, 0.5), grpo=(0.75, 0.75))
    first, *rest = scored["grpo"]["test"].predictions
    rows = [replace(first, score=None, reward=None), *(replace(row, reward=2.5) for row in rest)]
    scored["grpo"]["test"] = replace(scored["grpo"]["test"], predictions=rows)
    findings = Findings.restored(weigh(MemoryRouting(), scored, run.prepared, TRAINING, GateParams()).stored())
    gain = findings.gains["test"]["grpo-sft"]
    assert (gain.mean, gain.rows, findings.reward_gain.mean) == (0.25, len(rest), 2.5)
    assert breakdown(scored, findings) == [{"group": "none", "rows": 3, "score": 0.75, "grpo": 0.75}]
    assert "no verdict on 1 of" in " ".join(findings.sentences())
    assert "no verdict</span>" in render_page(findings, scored, {"sft": [], "grpo": []})
    assert compare(scored["sft"]["test"], scored["grpo"]["test"]).gain == gain


def test_the_page_draws_reliability_and_the_phase(run):
    scored = models(run, base=(0.0, 0.0), sft=(0.5, 0.5), grpo=(0.75, 0.75))
    bins = [{"confidence": 0.9, "accuracy": 0.5, "rows": 77}]
    scored["grpo"]["test"] = replace(scored["grpo"]["test"], reliability=bins)
    findings = weigh(MemoryRouting(), scored, run.prepared, TRAINING, GateParams())
    page = render_page(findings, scored, {"sft": [], "grpo": [{"step": 1, "phase": 1}, {"step": 2, "phase": 2}]})
    assert re.search(r'id="reliability".*cx="270.0" cy="65.0".*>77</text>.*Curriculum phase', page, re.DOTALL)
