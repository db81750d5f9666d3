"""Constrained decoding, and the extract task."""

from copy import copy
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reprotune
from reprotune import UserError
from reprotune.backends.protocol import Request, Sampling
from reprotune.chat.constraints import Constraint, choice_of, json_of
from reprotune.checking import check
from reprotune.engine.cache import Cache
from reprotune.formats.records import Notes
from reprotune.release.assembly import assemble
from reprotune.release.scoring import FileRequest, score_file
from reprotune.tasks.extract import scoring
from tests import tiny
from tests.engines import DENSE, PLAIN, VARIANTS, pair
from tests.families import FAMILIES, save_family
from tests.rows import answered, examples, task_for
from tests.runs import Run, trainer_for

ORDERS = [{"text": f"{count} {item}", "fields": {"item": item, "count": count}} for count in range(30) for item in "xy"]


@dataclass
class Even:
    """It allows even tokens, and forces up to two odd ones after each."""

    last: int = 2

    def forced(self):
        return [self.last + 1] * (self.last % 3)

    def allowed(self):
        return np.arange(700) % 2 == 0

    def take(self, token):
        self.last = token

    def copy(self):
        return copy(self)


@pytest.mark.parametrize("kind", DENSE | VARIANTS | PLAIN)
def test_guided_tokens_are_the_likeliest_allowed_ones_in_plain_transformers(tmp_path, kind, device):
    """The prompts share a start that is cached once. In Phi-3, the first reply passes LongRoPE's limit."""
    (trainer, model), random = pair(tmp_path, kind, device, tokens=400), np.random.default_rng(0)
    start = random.integers(768, size=100).tolist()
    prompts = [start + random.integers(768, size=2 * number).tolist() for number in range(12)]
    requests, stops = [Request(prompt, guide=Even()) for prompt in prompts], frozenset(range(0, 700, 18))
    samples = trainer.sampler().sample(requests, Sampling(14, stops))
    for prompt, sample in list(zip(prompts, samples, strict=True))[::4]:
        guide, expected = Even(), Even().forced()
        while len(expected) < 14 and expected[-1] not in stops:
            with torch.no_grad():
                logits = model(torch.tensor([prompt + expected], device=device)).logits[0, -1]
            guide.take(token := 2 * int(logits[:700:2].argmax()))
            expected += [token] if token in stops else [token, *guide.forced()]
        assert sample.tokens == expected[:14]


def test_forced_tokens_get_no_step_of_their_own(llama, monkeypatch):
    steps, extend = [], Cache.extend
    monkeypatch.setattr(Cache, "extend", lambda *given: steps.append(given[2]) or extend(*given))
    tokenizer = tiny.tokenizer()
    labels = ["a long label that ends in one", "a long label that ends in 2 and goes on"]
    guide = Constraint(choice_of(labels), tokenizer, 2).guide()
    requests = [Request([5, 6], seed, guide=guide) for seed in range(40)]
    samples = trainer_for(llama).sampler().sample(requests, Sampling(60, frozenset({2}), 5.0))
    assert {tokenizer.decode(sample.tokens) for sample in samples} == {f"{label}<|end|>" for label in labels}
    assert len(steps) <= 4 < min(len(sample.tokens) for sample in samples)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_untrained_model_of_any_family_answers_with_a_label_as_its_release_does(tmp_path, name):
    rows = [{"text": f"{number} {word}", "label": label} for number in range(30) for word, label in ("+y", "-n")]
    changes = {"model": {"thinking_tokens": 8}, "evaluate": {"constrained": True}, "sft": {"steps": 0}}
    run = Run(tmp_path, save_family(tmp_path / "model", name), rows, task={"name": "classify"}, **changes)
    run.sft()
    run.save_state()
    found = run.evaluate(run.state)["test"].predictions
    assert {row.reply for row in found} <= {"y", "n"} and not any(row.truncated for row in found)
    assemble(run.setup(), run.state, tmp_path / "release", run.prepared, None)
    results = reprotune.load(tmp_path / "release").predict_many([row.asked for row in found])
    assert [result.value for result in results] == [row.reply for row in found]


def test_an_extractor_is_trained_scored_by_field_and_released(tmp_path, llama):
    limits = {"max_new_tokens": 40}
    run = Run(tmp_path, llama, ORDERS, task={"name": "extract"}, evaluate=limits | {"constrained": True}, grpo=limits)
    assert "read back, earn 1." in "".join(check(run.params()))
    run.sft(sft={"steps": 60, "validate_every": 60})
    run.save_state()
    found = run.evaluate(run.state)["test"]
    assert found.metrics["format"] == 1 and found.score > 0
    assert [row["group"] for row in found.breakdown] == ["count", "item"]
    assemble(run.setup(), run.state, tmp_path / "release", run.prepared, None)
    answer = reprotune.load(tmp_path / "release").predict({"Text": "7 x"})
    assert {key: type(value) for key, value in answer.items()} == {"item": str, "count": int}
    later = tiny.write_jsonl(tmp_path / "later.jsonl", [{"text": "7 x", "fields": answer | {"colour": "red"}}])
    [scored] = score_file(FileRequest(later, str(tmp_path / "release")))
    assert scored.evaluation.score == pytest.approx(0.8)  # the new field is missed


scalars = st.booleans() | st.integers(-999, 999) | st.floats(-99, 99).map(lambda x: round(x, 2)) | st.text(max_size=5)
keys = st.sampled_from(["a", "b", "é c"])
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=6)
objects = st.dictionaries(keys, values, min_size=1)
tokenizer = cache(tiny.tokenizer)


@given(st.lists(objects, min_size=1, max_size=4))
def test_every_answer_fits_the_inferred_schema_and_its_constraint_and_scores_1(answers):
    rows = [{"text": "Any", "fields": answer} for answer in answers]
    task, _ = task_for("extract").fitted(rows)
    constraint = Constraint(task.grammar, tokenizer(), 2)
    for row in rows:
        example = task.example(row, Notes())
        assert constraint.accepts(example.answer), example.answer
        assert task.grade([answered(example, example.answer)])[0].score == 1


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ({"city": " PARIS", "size": 2.0, "tags": ["b", "a"], "rooms": [{"n": 2, "kind": "twin"}]}, 1),
        ({"city": "Paris", "size": None}, 2 / 6),
        ({"city": "Lyon", "size": 2, "tags": ["a", "a"]}, 4 / 9),
        ({"rooms": [{"n": 2}, {"kind": "twin"}]}, 0),
        ({}, 0),
    ],
)
def test_field_f1(found, expected):
    gold = {"city": "Paris", "size": 2, "tags": ["a", "b"], "rooms": [{"kind": "twin", "n": 2}]}
    assert scoring.f1(scoring.fields_of(found), scoring.fields_of(gold)) == pytest.approx(expected)


def test_keys_come_in_any_order_but_once_each_and_all_that_are_required():
    known = {key: {"type": "integer"} for key in "abc"}
    schema = {"type": "object", "properties": known, "required": ["a", "c"], "additionalProperties": False}
    constraint = Constraint(json_of(schema, "it", any_order=True), tokenizer(), 2)
    for keys in ["ac", "ca", "cba", "", "a", "ab", "aca", "acd"]:
        text = "{" + ", ".join(f'"{key}": 1' for key in keys) + "}"
        assert constraint.accepts(text) == (keys in ("ac", "ca", "cba"))


def test_a_table_a_chat_and_json_give_the_same_example(tmp_path):
    chat = [{"role": "user", "content": "Two mugs"}, {"role": "assistant", "content": '```json\n{"n": 2}\n```'}]
    files = {
        "a.jsonl": [{"text": "Two mugs", "fields": {"n": 2, "town": None}}],
        "b.jsonl": [{"messages": chat}],
        "c.csv": 'Text;JSON\nTwo mugs;"{""n"":2}"\n',
        "d.csv": "prompt,label\nTwo mugs,{'n': 2}\n",
    }
    found = [examples(tmp_path / name, content, "extract")[0].messages for name, content in files.items()]
    assert found[1:] == found[:-1] and found[0][-1]["content"] == '{"n": 2}'


def test_an_answer_takes_the_schemas_order_or_is_refused(tmp_path):
    inner = {"properties": {"a": {"type": "integer"}, "b": {}}}
    schema = {"properties": {"all": {"items": {"$ref": "#/$defs/one"}}}, "$defs": {"one": inner}}
    [row] = examples(
        tmp_path / "a.jsonl", [{"text": "x", "json": {"all": [{"b": 1, "a": 2}]}}], "extract", json_schema=schema
    )
    assert row.answer == '{"all": [{"a": 2, "b": 1}]}'
    for answer, message in [({"all": [{"a": "two"}]}, "does not fit task.json_schema"), ("two", "no JSON object")]:
        with pytest.raises(UserError, match=f"line 1.*{message}"):
            examples(tmp_path / "a.jsonl", [{"text": "x", "json": answer}], "extract", json_schema=schema)
