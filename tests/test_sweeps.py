"""Ranking many runs, and printing the result."""

import pytest

from reprotune.cli.printing import print_table
from reprotune.evaluation.revisions import Run
from reprotune.evaluation.sweeps import rank
from reprotune.formats.predictions import Evaluation, Prediction
from reprotune.formats.versions import differences


def run(name, right, rows=40, **settings):
    scored = [Prediction(str(row), [], "yes", float(row < right), None, False, {}, 1, 1) for row in range(rows)]
    return Run(name, Evaluation(scored, {}, []), {"seed": 0, "lr": 0.1, "rank": 8} | settings, {})


def test_seeds_are_one_setting_and_one_lucky_seed_does_not_win():
    runs = [run("a0", 36), run("a1", 12, seed=1), run("b0", 30, lr=0.2), run("b1", 32, lr=0.2, seed=1, rows=44)]
    best, other = (ranking := rank(runs)).settings
    assert (ranking.rows, ranking.left_out) == (40, 4)
    assert (best.runs, best.params, best.gap) == (["b0", "b1"], {"lr": "0.2"}, None)
    assert (best.score, other.score, other.spread) == pytest.approx((0.775, 0.6, 0.6 / 2**0.5))
    assert other.gap.mean == pytest.approx(-0.175)


def test_a_copy_of_a_run_is_no_further_seed_and_other_results_with_equal_params_stay_apart():
    copies, changed = rank([run("HEAD", 30), run("workspace", 30), run("new code", 20)]).settings
    assert (copies.runs, copies.spread, changed.runs) == (["HEAD", "workspace"], None, ["new code"])


def test_only_recorded_versions_differ():
    same = {"training": {"torch": "2.1"}, "evaluation": {"torch": "2.1"}}
    assert not list(differences({"old": {}, "new": same, "twin": same}))
    assert list(differences({"a": same, "b": same | {"training": {"torch": "2.2"}}})) == [
        "The version of torch differs in training: 2.1 in a; 2.2 in b."
    ]


def test_cells_stay_text_and_tables_stay_narrow(capsys):
    cells = ["[bold]a|b\x1b[2J", "<img> [x](y)\n# z", "word " * 60]
    print_table(["A", "B", "C"], [cells])
    plain = capsys.readouterr().out
    assert "[bold]a|b" in plain and "\x1b" not in plain and max(map(len, plain.splitlines())) <= 120
    print_table(["A", "B"], [cells[:2]], markdown=True)
    assert capsys.readouterr().out.splitlines()[2] == r"| [bold]a\|b\\x1b[2J | \<img\> [x]\(y)\\n\# z |"
