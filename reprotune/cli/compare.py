from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from reprotune import UserError
from reprotune.cli.printing import escaped, print_row, print_table

if TYPE_CHECKING:
    from reprotune.evaluation.revisions import Run

_LEFT_OUT = "{} rows are left out, because a run lacks them or expects another answer."


def compare(
    runs: Annotated[
        list[str] | None,
        Argument(
            help="Commits, branches, tags, experiments or `workspace`. A single one is compared with `workspace`."
        ),
    ] = None,
    experiments: Annotated[bool, Option("--experiments", help="Add every experiment of the last commit.")] = False,
    split: Annotated[Literal["validation", "test"], Option(help="Keep test for the final metric.")] = "validation",
    model: Annotated[
        Literal["released", "base", "sft", "dpo", "grpo"], Option(help="Which model of each run.")
    ] = "released",
    show: Annotated[int, Option(min=0, help="Of two runs, how many changed examples to print.")] = 10,
    csv: Annotated[
        Path | None, Option(help="Of two runs, write every changed example to this file, which git will ignore.")
    ] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print a Markdown table, which holds no row.")] = False,
) -> None:
    """Compare runs on the rows that they share: two by their changed examples, and more in a table."""
    from reprotune.evaluation.revisions import WORKSPACE, Revision
    from reprotune.formats.versions import differences

    names = [*(runs or []), *(Revision("HEAD").experiments() if experiments else [])]
    if not names:
        cause = "The last commit has no finished experiment" if experiments else "No run is named"
        raise UserError(f"{cause}. Name a commit or an experiment, as in `reprotune compare HEAD`.")
    names += [WORKSPACE] * (len(names) == 1 and not experiments)
    is_pair = len(names) == 2 and not experiments and not markdown
    if csv and not is_pair:
        raise UserError("--csv lists the examples that changed between two runs. Name two, and add no other option.")
    found = [Revision(name).run(model, split) for name in names]
    notes = list(differences({run.name: run.versions for run in found}))
    _print_pair(found, split, notes, show, csv) if is_pair else _print_ranking(found, split, notes, markdown)


def _print_pair(runs: list["Run"], split: str, notes: list[str], show: int, csv: Path | None) -> None:
    from reprotune.evaluation import comparison
    from reprotune.formats.storage import write_csv
    from reprotune.projects.ignoring import untrack_file

    found = comparison.compare(*(run.evaluation for run in runs))
    for run, mean in zip(runs, found.means, strict=True):
        print(f"{run.name}: {mean:.3f}")
    print(f"Difference on {found.gain.rows} {split} rows: {found.gain:+}, {found.conclusion}.")
    gained, lost = (sum(sign * row["change"] > 0 for row in found.changed) for sign in (1, -1))
    print(f"{len(found.changed)} examples changed: {gained} for the better and {lost} for the worse.")
    for note in [_LEFT_OUT.format(found.left_out)] * bool(found.left_out) + notes:
        print(note)
    for row in sorted(found.changed, key=lambda row: -abs(row["change"]))[:show]:
        print_row(f"{row['change']:+.2f} {row['id']}", {k: row[k] for k in ("prompt", "expected", "before", "after")})
    if csv:
        untrack_file(csv)
        write_csv(csv, found.changed, ["id", "change", "prompt", "expected", "before", "after"])


def _print_ranking(runs: list["Run"], split: str, notes: list[str], markdown: bool) -> None:
    from reprotune.evaluation.comparison import conclusion
    from reprotune.evaluation.sweeps import rank

    ranking = rank(runs)
    has_seeds = any(setting.spread is not None for setting in ranking.settings)
    rows = [
        [
            ", ".join(setting.runs),
            " ".join(f"{name}={_shortened(value)}" for name, value in setting.params.items()),
            f"{setting.score:.3f}",
            *[f"{len(setting.scores)}, sd {setting.spread:.3f}" if setting.spread is not None else "1"] * has_seeds,
            f"{setting.gap:+} {conclusion(setting.gap)}" if setting.gap else "best",
        ]
        for setting in ranking.settings
    ]
    print_table(["Runs", "Params that differ", "Score", *["Seeds"] * has_seeds, "Against the best"], rows, markdown)
    print(f"\nOn {ranking.rows} {split} rows, with paired 95% intervals. Choosing the best flatters its score.")
    for note in [_LEFT_OUT.format(ranking.left_out)] * bool(ranking.left_out) + notes:
        print(f"\n{escaped(note)}" if markdown else note)


def _shortened(text: str) -> str:
    return text if len(text) <= 40 else f"{text[:18]}...{text[-19:]}"
