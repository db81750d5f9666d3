import pytest
from hypothesis import given
from hypothesis import strategies as st

import reprotune
from reprotune import UserError
from reprotune.shipping.release import assemble
from tests.rows import answered, prepared, task_for
from tests.runs import Run


def fitted(tmp_path, cells, **options):
    rows = [{"text": f"row {number}", "label": cell} for number, cell in enumerate(cells)]
    return prepared(tmp_path / "a.jsonl", rows, "classify", **options)


@pytest.mark.parametrize(
    ("cells", "labels", "several"),
    [
        (["Spam", " spam", "Spam", "spam.", "ham"], ["ham", "Spam"], False),
        ([1, 0, 1.0, "1.0", -1], ["-1", "0", "1"], False),
        ([True, False], ["False", "True"], False),
        (["Food, drink", "Travel"], ["Food, drink", "Travel"], False),
        (["a, b", "a", "c|b", ""], ["a", "b", "c"], True),
        ([["a", "b"], []], ["a", "b"], True),
        (["['a', 'b']", '["a"]'], ["a", "b"], True),
        ([["a"], ["b"]], ["a", "b"], False),
    ],
)
def test_labels_are_inferred(tmp_path, cells, labels, several):
    found = fitted(tmp_path, cells)
    assert (found.inferred["labels"], found.inferred["multi_label"], found.dropped) == (labels, several, {})
    rows = found.examples("train")
    assert {grade.reward for grade in found.task.grade([answered(row, row.answer) for row in rows])} == {1}


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["Food, hot", "Food, cold"], {}, "may be one label or several"),
        (["a", "a"], {}, "has 1 different labels"),
        (list(range(300)), {}, "has 300 different labels"),
        (
            ["spam", "spma"],
            {"labels": ["spam", "ham"]},
            "line 2: 'spma' is not in task.labels, where the nearest is 'spam'",
        ),
        ([["a", "b"], ["a"]], {"multi_label": False}, "line 1: it has 2 labels"),
        (["a", "b"], {"labels": ["a", "A"]}, "names a label twice"),
    ],
)
def test_unclear_labels_are_refused(tmp_path, cells, options, message):
    with pytest.raises(UserError, match=message):
        fitted(tmp_path, cells, **options)


def test_rows_without_a_label_or_a_text_are_counted(tmp_path):
    found = prepared(tmp_path / "a.csv", "id,complaint,class\n1,x,a\n2,y,b\n3,z,\n4,,a\n", "classify")
    assert (found.inferred["text_column"], found.dropped) == ("complaint", {"no label": 1, "no text": 1})


def test_several_columns_and_described_labels_reach_the_prompt(tmp_path):
    options = {
        "text_column": ["Subject", "Body"],
        "labels": {"a": "the first", "b": "the rest"},
        "system": "Sort mail.",
    }
    [row] = prepared(tmp_path / "a.csv", "Subject,Body,label\nHi,There,A\n", "classify", **options).examples("train")
    assert [message["content"] for message in row.messages] == [
        "Sort mail.\nThe labels are:\n- a: the first\n- b: the rest\nAnswer with one label.",
        "subject: Hi\nbody: There",
        "a",
    ]


@given(st.lists(st.sampled_from(["1", "-1", "C", "C#", "C++", "(none)", "a b"]), min_size=2, unique=True), st.data())
def test_only_the_one_right_label_scores(labels, data):
    task, gold = task_for("classify", labels=labels, multi_label=False), data.draw(st.sampled_from(labels))
    for reply in [*labels, ", ".join(labels)]:
        assert task.grade_reply(f"{reply.upper()}.", frozenset({gold})).score == (reply == gold)
    assert (task.parse(f" {gold.lower()}\n"), task.parse("junk")) == (gold, None)


def test_a_release_predicts_with_the_inferred_labels(tmp_path, llama):
    rows = [{"note": f"{word} {n}", "kind": word[0].upper()} for n in range(40) for word in ("up", "down")]
    run = Run(tmp_path, llama, rows, task={"name": "classify", "label_column": "kind"})
    run.sft(sft={"steps": 60, "batch_size": 8, "validate_every": 60})
    assert run.evaluate(tmp_path / "sft/best")["validation"].figures()["macro_f1"] == 1
    assemble(run.setup(), tmp_path / "sft/best", tmp_path / "release", run.prepared, None)
    model = reprotune.load(tmp_path / "release")
    assert [model.predict("up 7"), model.predict({"Note": "down 7"})] == ["U", "D"]
