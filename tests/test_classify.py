import pytest
from hypothesis import given
from hypothesis import strategies as st

import reprotune
from reprotune import UserError
from reprotune.formats.records import Notes
from reprotune.release.assembly import assemble
from tests import tiny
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
        (["a, b", "a", "b", "b;a", "c|b", ""], ["a", "b", "c"], True),
        ([1, "1.00", 2], ["1", "2"], False),
        ([[1, 0, 0], [0, 0, 1], "[0. 1. 0.]"], ["0", "1", "2"], False),
        (["1,0", "1,1", "0,1"], ["0", "1"], True),
        ([[True, False], [False, True]], ["0", "1"], False),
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
        (["Yes", "No", "Yes, partly"], {}, "may be one label or several"),
        (["Yes", "No", "Yes; partly", "No; partly"], {}, "may be one label or several"),
        (["0.5", "0.50", "1"], {}, "are the same number"),
        ([[0.2, 0.8], [0.9, 0.1]], {}, "holds probabilities"),
        ([[1, 0, 0], [0, 1, 0]], {"labels": ["a", "b"]}, "one-hot vectors of 3"),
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


def test_one_hot_labels_take_the_listed_names(tmp_path):
    rows = fitted(tmp_path, [[1, 0], [0, 1]], labels=["spam", "ham"]).examples("train")
    assert {row.prompt[-1]["content"]: row.answer for row in rows} == {"row 0": "spam", "row 1": "ham"}


def test_a_decimal_comma_makes_no_second_label(tmp_path):
    found = prepared(tmp_path / "a.csv", "text;label\nx;1,0\ny;0\nz;1\n", "classify")
    assert (found.inferred["labels"], found.inferred["multi_label"]) == (["0", "1"], False)


@pytest.mark.parametrize(
    ("header", "row", "text"),
    [
        ("Ticket,Subject,Category", "T-{n},My parcel is late,{label}", "subject"),
        ("ticket,note,label", "Ticket #{n},late {n} times,{label}", "note"),
        ("message,created,complaint,label", "5f3a{n},2026-01-0{n} 10:00,late by {n} days,{label}", "complaint"),
        ("agent,complaint,label", "Ada,My parcel is late for time number {n},{label}", "complaint"),
        ("text,label,category", "late {n},{label},other", "text"),
    ],
)
def test_the_text_is_found_by_the_values_of_all_rows_and_is_never_an_id(tmp_path, header, row, text):
    lines = [row.format(n=n, label="ab"[n % 2]).replace("is late,", f"is late {n} days,") for n in range(1, 7)]
    assert prepared(tmp_path / "a.csv", "\n".join([header, *lines]), "classify").inferred["text_column"] == text


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"ticket": "T-1", "label": "a"}, {"ticket": "T-2", "label": "b"}], "No column reads like a text"),
        ([{"body": "x", "label": "a"}, {"body": "y", "subject": "z", "label": "b"}], r"list such as \[body, subject\]"),
        ([{"text": "x", "topic": "a", "sentiment": "b"}], "Set task.label_column"),
    ],
)
def test_unclear_columns_are_refused(tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        prepared(tmp_path / "a.jsonl", rows, "classify")


def test_a_label_that_no_training_row_has_is_reported_and_never_offered(tmp_path):
    tiny.write_jsonl(tmp_path / "train.jsonl", [{"text": word, "label": word[0]} for word in ("ant", "bee")])
    tiny.write_jsonl(tmp_path / "test.jsonl", [{"text": word, "label": word[0]} for word in ("ape", "cat")])
    found = prepared(tmp_path, None, "classify")
    assert found.inferred["labels"] == ["a", "b"]
    assert "1 row has the label 'c', which no training row has" in found.describe()
    rows = found.examples("test")
    assert {row.prompt[0]["content"] for row in rows} == {task_for("classify", labels=["a", "b"]).system}
    played = [answered(row, row.answer) for row in rows]
    assert found.task.summarize(played, found.task.grade(played)).metrics == {"macro_f1": 0.5}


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
    assert run.evaluate(tmp_path / "sft/best")["validation"].headline()["macro_f1"] == 1
    assemble(run.setup(), tmp_path / "sft/best", tmp_path / "release", run.prepared, None)
    model = reprotune.load(tmp_path / "release")
    assert [model.predict("up 7"), model.predict({"Note": "down 7"})] == ["U", "D"]


@pytest.mark.parametrize(
    ("labels", "rows_each", "options", "is_listed"),
    [
        (40, 5, {}, False),
        (30, 5, {}, True),
        (40, 2, {}, True),
        (40, 5, {"list_labels": True}, True),
        (40, 5, {"labels": {f"kind{number}": "a description" for number in range(40)}}, True),
    ],
)
def test_a_long_list_of_labels_is_left_to_the_answers(tmp_path, labels, rows_each, options, is_listed):
    task = fitted(tmp_path, [f"kind{number}" for number in range(labels)] * rows_each, **options).task
    assert ("kind7" in task.system) == is_listed
    assert "kind7" in task.for_teacher().system


def test_a_release_keeps_its_prompt_on_new_rows_with_other_labels():
    names = [f"kind{number}" for number in range(40)]
    task = task_for("classify", labels=names, multi_label=False, text_column="text", label_column="label")
    new = task.for_new_rows(lambda: [{"Body": "a text", "Intent": name} for name in [*names, "new"] * 5])
    assert new.system == task.system
    assert new.example({"Body": "a text", "Intent": "new"}, Notes()).answer == "new"
