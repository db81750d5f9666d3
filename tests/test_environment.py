"""Users' own classes, in our protocol and in TRL's shape."""

import json
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from reprotune import UserError, load
from reprotune.checking import check
from reprotune.episodes.scripted import assistant, scripted
from reprotune.formats.examples import tool_call
from reprotune.formats.params import Params, flattened, load_params
from reprotune.projects.creation import create
from reprotune.release.assembly import assemble
from reprotune.training.readiness import require_fit
from tests import tiny
from tests.kills import ORDER
from tests.projects import Project, stages_run
from tests.rows import prepared
from tests.runs import SMALL, Run

COUNTER = '''
import random

class Environment:
    def reset(self, target, **_):
        self.count, self.target = 0, target
        return f" Luck {random.random()}."

    def add(self, step: int) -> int:
        """Add to the count.

        Args:
            step: How much.
        """
        if step == 99:
            raise TimeoutError("the counter is away")
        self.count += step // step * step
        return self.count

    async def get_reward(self):
        return float(self.count == self.target)

def size(environments, completions, **_):
    return [found.count / 100 + len(said) for found, said in zip(environments, completions)]
'''
ROW = {"prompt": "Count to 3.", "target": 3}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("task").mkdir()


def opened(code, row=ROW, **options):
    Path("task/environment.py").write_text(dedent(code))
    for name in [name for name in sys.modules if name.startswith("reprotune_own_")]:
        del sys.modules[name]
    found = prepared(Path("a.jsonl"), [row], "environment", **options)
    require_fit(found, Params())
    return found.task, found.examples("train")[0]


def played(task, example, replies, seed=0):
    transcript = scripted(example, task.episode(example, seed), iter(replies).__next__, len(replies))
    return transcript, task.grade([transcript])[0]


def add(*steps):
    return assistant("") | {"tool_calls": [tool_call("add", {"step": step}) for step in steps]}


def test_in_trls_shape_methods_are_tools_and_an_answer_ends_the_episode():
    task, example = opened(COUNTER, rewards=[{"name": "task/environment.py:size", "weight": 0.5}])
    transcript, grade = played(task, example, [add(1, 2), assistant("Done.")])
    opening, _, *told, _ = transcript.messages
    assert opening["content"].startswith("Count to 3. Luck 0.")
    assert [tool["function"]["name"] for tool in opening["tools"]] == ["add"]
    assert [(message["role"], message["content"]) for message in told] == [("tool", "1"), ("tool", "3")]
    assert (grade.reward, grade.parts) == (
        pytest.approx(1 + 4.03 / 2),
        {"size": 4.03, "malformed": 0, "environment": 1},
    )


def test_a_group_shares_its_luck_even_through_the_global_generator():
    task, example = opened(COUNTER)
    first, second, other = (task.episode(example, seed).start() for seed in (1, 1, 2))
    assert first == second != other


def test_an_environment_that_ignores_its_seed_is_pointed_out(capsys):
    opened(COUNTER)
    assert capsys.readouterr().out == ""
    opened(COUNTER.replace("random.random()", "random.Random().random()"))
    assert "Derive all randomness" in capsys.readouterr().out


def test_mistakes_and_limits_have_their_costs_and_a_failure_has_none():
    task, example = opened(COUNTER, malformed_cost=0.25, cut_short_cost=0.5)
    broken = assistant("<tool_call>{") | {"malformed": True}
    transcript, grade = played(task, example, [add("3"), add(0), broken, add(3)])
    assert [message["content"][:6] for message in transcript.messages[2::2]] == ["Error:"] * 3 + ["3"]
    assert (transcript.truncated, grade.credit, grade.reward) == (True, [-0.25, -0.25, -0.25, 0.5], -0.25)
    with pytest.raises(UserError, match=r"environment\.py, line 16: TimeoutError: the counter is away"):
        played(task, example, [add(99)])


def test_a_rows_demonstration_is_played_in_the_environment():
    shown = json.dumps([{"name": "add", "arguments": {"step": 3}}, "Done."])
    _, example = opened(COUNTER, ROW | {"demonstration": shown}, system="Be brief.")
    assert [message["content"] for message in example.messages[2:]] == ["", "3", "Done."]
    assert (example.messages[0]["content"], "tools" in example.messages[0]) == ("Be brief.", True)
    with pytest.raises(UserError, match="line 1: the environment refuses reply 1"):
        opened(COUNTER, ROW | {"demonstration": [{"name": "subtract"}]})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("def go(self): pass", "needs `start` and `respond`, or `reset`"),
        ("def reset(self): pass", "has no `get_reward`"),
        ("reset = get_reward = lambda self: 0", "no other public method"),
        ("reset = get_reward = go = lambda self: 0", "docstring"),
        ("start = respond = lambda self, reply=0: None", "opens with nothing to answer"),
        ("start = respond = lambda self, reply=0: 'Hi'", r"respond must return \(text, reward\)"),
        ("start = respond = lambda self, reply=0: (None, 'good')", "must give a number"),
        ("start = respond = lambda self, reply=0: (None, float('nan'))", "not finite"),
        ("start = respond = lambda self, level: 'Hi'", "`start` needs `level`"),
    ],
)
def test_a_class_that_cannot_work_is_refused_in_preprocess(body, message):
    with pytest.raises(UserError, match=message):
        opened(f"class Environment:\n    {body}", {"seed": 1})


def test_a_model_learns_to_call_tools_and_its_release_calls_them_without_the_class(tmp_path, llama):
    Path("task/environment.py").write_text(COUNTER.replace("{random.random()}", "none"))
    rows = [ROW | {"seed": n, "demonstration": [{"name": "add", "arguments": {"step": 3}}, "Done."]} for n in range(40)]
    limits = {name: {"max_new_tokens": 60} for name in ("grpo", "evaluate")}
    run = Run(tmp_path, llama, rows, task={"name": "environment"}, lora={"rank": 16}, **limits)
    run.sft(sft={"steps": 100, "batch_size": 1, "validate_every": 100, "decay": "linear"})
    run.save_state()
    scored = run.evaluate(run.state)["validation"]
    assert (scored.score, scored.metrics["turns"], scored.metrics["tool_calls"]) == (1, 2, 0.5)
    assert scored.predictions[0].reply == 'add({"step": 3})\n> 3\nDone.'
    assert run.grpo(run.state, grpo={"steps": 1, "temperature": 0.5}).steps[0]["tool_calls"] > 0
    assemble(run.setup(), run.state, tmp_path / "release", run.prepared, None)
    Path("task/environment.py").unlink()
    called = load(tmp_path / "release").predict("Count to 3. Luck none.")
    assert called == [{"name": "add", "arguments": {"step": 3}}]


def test_the_recipe_runs_as_a_pipeline_and_its_class_is_a_dep(tmp_path, llama, monkeypatch):
    settings = flattened(SMALL) | {"model.path": str(llama), "sft.steps": 40, "sft.validate_every": 40}
    settings |= {"evaluate.max_rows": 6, "grpo.turn_credit": 0.5}
    create(tmp_path / "p", "environment", None, None, [f"{name}={json.dumps(v)}" for name, v in settings.items()])
    (tmp_path / "p/data/seeds.py").write_text('def rows():\n    return ({"seed": seed} for seed in range(150))\n')
    project = Project(tmp_path / "p", warm="shared")
    monkeypatch.chdir(project.folder)
    assert any("read back, earn 0." in line for line in check(load_params(Path("params.yaml"))))
    assert stages_run(project.run("dvc repro")) == ORDER
    assert project.read("metrics/evaluate/sft.json")["test"]["turns"] > 1
    assert {"turns", "completed", "valid_actions", "distinct_sequences"} < {
        *Path("metrics/grpo.csv").read_text().splitlines()[0].split(",")
    }
    assert len(Path("logs/grpo-transcripts/step-000004.jsonl").read_text().splitlines()) == 3 * 4
    assert "&gt; Guess my number" in Path("metrics/report.html").read_text()
    assert "environment.py" not in Path("models/release/reprotune.json").read_text()
    Path("task/environment.py").unlink()
    assert project.stale() == {
        "teach",
        "release",
        "preprocess",
        "grpo",
        "evaluate@base",
        "evaluate@sft",
        "evaluate@dpo",
        "evaluate@grpo",
    }
    *_, answer = project.run(["reprotune", "predict", "Guess my number, from 1 to 15."]).splitlines()
    assert json.loads(answer)["value"].isdigit()


def test_init_finds_the_class_in_a_file_and_tries_it_on_the_rows(tmp_path):
    (tmp_path / "mine.py").write_text(COUNTER.replace("Environment", "Counter"))
    with pytest.raises(UserError, match=r"`reset` needs `target`, .* only 'seed'\. .*\nNo project was made\.$"):
        create(tmp_path / "p", "environment", None, None, [], str(tmp_path / "mine.py"))
    rows = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"target": number} for number in range(60)])
    create(tmp_path / "q", "environment", rows, None, [], str(tmp_path / "mine.py"))
    assert load_params(tmp_path / "q/params.yaml").task.environment == "task/mine.py:Counter"
    assert [path.name for path in tmp_path.glob("q/task/*.py")] == ["mine.py"]
