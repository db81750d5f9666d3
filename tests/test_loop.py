"""A model in production, through real DVC: train, release, new rows, evaluate, train on, gate."""

import json
import random
import re
import shutil

import pytest

from reprotune import UserError, cli
from reprotune.data.earlier import earlier_ids
from reprotune.formats.examples import read_split
from reprotune.formats.params import flattened
from reprotune.formats.storage import digest, read_metrics
from reprotune.projects.creation import create
from tests import tiny
from tests.projects import Project, stages_run
from tests.runs import SMALL

TOPICS = {"billing": "the invoice", "delivery": "my parcel", "account": "a password"}
MISFILED = [f"{digest(number)} my parcel" for number in (-1, -2, -3)]  # nothing but the label sets them apart


def lines(numbers, labels):
    return "".join(
        f"{digest(number)} {TOPICS[label]},{label}\n"
        for number in numbers
        for label in [random.Random(number).choice(labels)]
    )


@pytest.fixture(scope="module")
def january(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loop")
    wrong = "".join(f"{text},billing\n" for text in MISFILED)
    (folder / "rows.csv").write_text("text,label\n" + lines(range(200), ["billing", "delivery"]) + wrong)
    changes = flattened(SMALL) | {"model.path": "models/tiny", "grpo.steps": 0, "sft.steps": 75, "sft.batch_size": 8}
    changes |= {"sft.validate_every": 75, "evaluate.max_new_tokens": 16, "runtime.processes": 1}
    given = [f"{name}={json.dumps(value)}" for name, value in changes.items()]
    create(folder / "project", "classify", folder / "rows.csv", None, given)
    project = Project(folder / "project", warm="shared")
    tiny.save_model(project.folder / "models/tiny")
    project.output = project.run("dvc add -q models/tiny") + project.run("dvc repro")
    project.commit()
    project.run("git tag january")
    return project


@pytest.fixture
def project(january, tmp_path, monkeypatch):
    copy = january.copy(tmp_path / "project")
    monkeypatch.chdir(copy.folder)
    return copy


@pytest.fixture
def command(capsys):
    def run(line):
        capsys.readouterr()
        cli.app(line.split(), standalone_mode=False)
        return capsys.readouterr().out

    return run


def test_a_release_is_scored_on_new_rows_trained_on_and_gated(project, command):
    (project.folder / "february.csv").write_text("text,label\n" + (new := lines(range(200, 320), [*TOPICS])))
    before = json.loads(command("evaluate february.csv --json"))
    by_label = {row["group"]: row["score"] for row in before["groups"]}
    assert before["rows"] == 120
    assert before["low"] < before["score"] == pytest.approx(1 - new.count(",account") / 120, abs=0.05)
    assert by_label["account"] == 0

    command("start-from january")
    with (project.folder / "data/rows.csv").open("a") as file:
        file.write(new)
    project.set(data={"validation_share": 0.3})  # which would hold out rows that January trained on
    output = project.run("dvc repro")
    assert re.search(r"Dropped \d+: held out, but the starting release was trained on it", output)
    assert "The base model here is the earlier release" in output
    earlier = set(earlier_ids(project.folder / "models/tiny"))
    assert len(earlier) > 100
    for split in ("validation", "test"):
        assert earlier.isdisjoint(row.id for row in read_split(project.folder / "data/prepared", split))
    assert read_metrics(project.folder / "metrics/sft.csv")[0]["loss"] < 0.8 * january_first_loss(project)
    assert project.read("metrics/report.json")["verdict"] == "learning"
    assert re.search(r"not clearly worse than the one at january: .* shared", command("gate --against january"))
    compared = command("compare january")
    assert re.search(r"\d+ rows are left out", compared)

    (project.folder / "march.csv").write_text(
        "Message;Category\n" + lines(range(300, 380), [*TOPICS]).replace(",", ";")
    )
    after = json.loads(command("evaluate march.csv --against january --json"))
    assert 0 < after["trained_rows"] <= 20
    assert after["difference"]["rows"] == after["unseen"]["rows"] == 80 - after["trained_rows"]
    assert after["difference"]["low"] > 0
    project.commit()
    project.run(["git", "grep", digest(300)], fails=True)

    command("start-from")
    assert earlier < set(earlier_ids(project.folder / "models/tiny"))


def january_first_loss(project):
    return float(project.run("git show january:metrics/sft.csv").splitlines()[1].split(",")[1])


def test_the_report_lists_wrong_labels_among_the_training_rows(january):
    train = read_split(january.folder / "data/prepared", "train")
    planted = [row for row in train if row.prompt[-1]["content"] in MISFILED]
    page = (january.folder / "metrics/report.html").read_text()
    listed = re.search(r'id="suspects".*?</table>', page, re.DOTALL)[0]
    found = sum(text in listed for text in MISFILED)
    assert 0 < found == listed.count("<tr><td>") <= len(planted)  # it may learn one by heart
    assert "likely label errors" in january.output
    assert "train" not in january.read("metrics/evaluate/sft.json")


def test_a_sweep_is_one_narrow_table_and_another_seed_leaves_the_base_model_alone(project, command):
    assert "evaluate@base" not in stages_run(project.run("dvc exp run -n again -S seed=1"))
    project.run("dvc exp run -n still -S sft.lr=1e-7 -S sft.steps=1")
    header, best, worst, _, _ = (table := command("compare HEAD --experiments")).splitlines()
    assert re.match(r"HEAD, again .*sft.lr=0.01 .* 2, sd 0\.\d+ +best", best)
    assert re.match(r"still .*sft.lr=1e-07.* -0\.\d+ \[.*\] worse", worst)
    assert max(map(len, table.splitlines())) <= 120 and "seed=" not in table and "Seeds" in header

    predictions = project.read("data/predictions/sft.json")
    predictions["versions"]["training"]["torch"] = "1.0"
    (project.folder / "data/predictions/sft.json").unlink()
    (project.folder / "data/predictions/sft.json").write_text(json.dumps(predictions))
    markdown = command("compare HEAD --markdown")
    assert re.search(r"version of torch differs in training: .* in HEAD; 1\.0 in workspace", markdown)
    assert markdown.startswith("| Runs |") and "parcel" not in markdown


def test_general_chats_show_what_was_forgotten(project, command):
    chats = [{"messages": row["conversation"][:2]} for row in tiny.records(12)]
    tiny.write_jsonl(project.folder / "chats.jsonl", chats)
    found = json.loads(command("evaluate chats.jsonl --json"))
    assert (found["metric"], found["against"]["name"]) == ("log-likelihood per token", "base")
    assert found["difference"]["score"] == pytest.approx(found["score"] - found["against"]["score"])
    assert found["difference"]["score"] < 0


def test_a_release_is_scored_outside_its_project_with_its_worst_rows(project, command, tmp_path, monkeypatch):
    shutil.copytree("models/release", tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("text,label\n" + lines(range(400, 410), ["billing"]) + "\x1b[2J,Account\n")
    output = command("evaluate rows.csv --release copy --base project/models/tiny --against base")
    assert re.search(r"copy: accuracy 0\.909 \[.*\] on 11 rows", output)
    assert "Against base on 11 rows" in output
    assert r"prompt   '\x1b[2J'" in output


@pytest.mark.parametrize(
    ("content", "line", "message"),
    [
        ("text\nmy parcel\n", "evaluate new.csv", r"new\.csv.*label"),
        ("text,label\n", "evaluate new.csv", r"new\.csv"),
        ("text,label\nmy parcel,billing\n", "evaluate new.csv --against nowhere", "Cannot open nowhere"),
        ("", "evaluate missing.csv", "is not a file"),
        ("", "compare", "No run is named"),
        ("", "compare HEAD HEAD HEAD --csv changed.csv", "two runs"),
    ],
)
def test_bad_input_is_refused_before_any_weights_load(project, command, monkeypatch, content, line, message):
    monkeypatch.setattr("reprotune.release.opening.open_sampler", None)
    (project.folder / "new.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        command(line)


def test_starting_from_a_release_replaces_no_file_of_the_user_and_needs_its_rows(project, command):
    (project.folder / "models/tiny/adapter").mkdir()
    with pytest.raises(UserError, match="holds files of yours"):
        command("start-from")
    manifest = project.folder / "data/prepared/manifest.json"
    manifest.unlink()
    manifest.write_text('{"format": 1, "hash": "other"}')
    with pytest.raises(UserError, match="training rows are not known"):
        command("start-from")
