"""The report as one HTML page, with no scripts and nothing to fetch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from reprotune.evaluation import charts, confidence
from reprotune.evaluation.findings import Findings, breakdown, title
from reprotune.evaluation.suspects import Suspect
from reprotune.formats.predictions import Evaluations
from reprotune.formats.storage import Row

EXAMPLES = 100
_CHARTS = {  # a stage gets those for which it has logged a column
    "{} loss": ["loss", "validation_loss"],
    "{} reward": ["reward", "validation_score"],
    "{} pair accuracy": ["accuracy", "validation_accuracy"],
    "{} reward margin": ["margin", "validation_margin"],
    "KL to the saved state": ["kl"],
    "{} signal": ["useful_groups", "truncated"],
    "ECE of each step's samples": ["ece"],
    "Episodes": ["completed", "valid_actions"],
    "Rollouts": ["turns", "distinct_sequences"],
    "Entropy per token": ["entropy"],
    "Completion length": ["completion_tokens"],
}
_TOKENS = ("prompt_tokens", "sampled_tokens", "trained_tokens")


def _charts_of(stage: str, rows: list[Row]) -> Iterator[charts.Chart | None]:
    for heading, columns in _CHARTS.items():
        yield charts.line_chart(heading.format(title(stage)), rows, columns)
    if any(row.get("phase", 1) > 1 for row in rows):
        yield charts.line_chart("Curriculum phase", rows, ["phase"])


def render_page(
    findings: Findings,
    models: Mapping[str, Evaluations],
    curves: Mapping[str, list[Row]],
    suspects: Sequence[Suspect] = (),
) -> str:
    """`curves` holds the training and validation rows of each stage that trained."""
    shown = {name: splits[findings.split] for name, splits in models.items()}
    by_id = {name: {row.id: row for row in found.predictions} for name, found in shown.items()}
    worst = sorted(shown[findings.chosen].predictions, key=lambda row: -math.inf if row.score is None else row.score)[
        :EXAMPLES
    ]
    predictions = [vars(row) for splits in models.values() for found in splits.values() for row in found.predictions]
    drawn = [chart for stage, rows in curves.items() for chart in _charts_of(stage, rows)]
    logs = {title(stage): rows for stage, rows in curves.items()} | {"Evaluation": predictions}
    ranked = confidence.ranked(shown[findings.chosen].predictions, findings.temperature)
    template = files(__package__).joinpath("page.html").read_text("utf-8")
    return (
        Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
        .from_string(template)
        .render(
            findings=findings,
            names={name: title(name) for name in findings.scores[findings.split]},
            shown=shown,
            size=(charts.WIDTH, charts.HEIGHT),
            charts=[chart for chart in drawn if chart],
            reliability=[
                charts.reliability_chart(title(name), found.reliability)
                for name, found in shown.items()
                if found.reliability
            ],
            thresholds=confidence.by_threshold(ranked),
            coverage=charts.line_chart(
                "Accuracy by the percentage answered", confidence.by_coverage(ranked), ["accuracy"]
            ),
            confusions=confidence.confusions(shown[findings.chosen].predictions),
            suspects=suspects,
            breakdown=breakdown(models, findings),
            tokens={
                stage: [round(sum(row.get(kind, 0) for row in rows)) for kind in _TOKENS]
                for stage, rows in logs.items()
            },
            examples=[(row, {name: rows[row.id] for name, rows in by_id.items()}) for row in worst],
        )
    )
