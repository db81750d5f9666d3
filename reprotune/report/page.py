"""The report as one HTML page, with no scripts and nothing to fetch."""

import math
from collections.abc import Mapping
from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from reprotune.formats.predictions import Evaluations
from reprotune.formats.storage import Row
from reprotune.report import charts
from reprotune.report.findings import NAMES, Findings, breakdown

EXAMPLES = 100
_CHARTS = [
    ("sft", "SFT loss", ["loss", "validation_loss"]),
    ("grpo", "GRPO reward", ["reward", "validation_score"]),
    ("grpo", "KL to the saved state", ["kl"]),
    ("grpo", "GRPO signal", ["useful_groups", "truncated"]),
    ("grpo", "ECE of each step's samples", ["ece"]),
    ("grpo", "Episodes", ["completed", "valid_actions"]),
    ("grpo", "Play", ["turns", "distinct_sequences"]),
    ("grpo", "Entropy per token", ["entropy"]),
    ("grpo", "Completion length", ["completion_tokens"]),
]
_TOKENS = ("prompt_tokens", "sampled_tokens", "trained_tokens")


def render_page(findings: Findings, models: Mapping[str, Evaluations], curves: Mapping[str, list[Row]]) -> str:
    """`curves` holds the training and validation rows of `sft` and `grpo`."""
    shown = {name: splits[findings.split] for name, splits in models.items()}
    by_id = {name: {row.id: row for row in found.predictions} for name, found in shown.items()}
    worst = sorted(shown[findings.chosen].predictions, key=lambda row: -math.inf if row.score is None else row.score)[
        :EXAMPLES
    ]
    predictions = [vars(row) for splits in models.values() for found in splits.values() for row in found.predictions]
    drawn = [charts.line_chart(title, curves[stage], lines) for stage, title, lines in _CHARTS]
    if any(row.get("phase", 1) > 1 for row in curves["grpo"]):
        drawn.append(charts.line_chart("Curriculum phase", curves["grpo"], ["phase"]))
    template = files(__package__).joinpath("page.html").read_text("utf-8")
    return (
        Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
        .from_string(template)
        .render(
            findings=findings,
            names=NAMES,
            shown=shown,
            size=(charts.WIDTH, charts.HEIGHT),
            charts=[chart for chart in drawn if chart],
            reliability=[
                charts.reliability_chart(NAMES[name], found.reliability)
                for name, found in shown.items()
                if found.reliability
            ],
            breakdown=breakdown(models, findings),
            tokens={
                stage: [round(sum(row.get(kind, 0) for row in rows)) for kind in _TOKENS]
                for stage, rows in {"SFT": curves["sft"], "GRPO": curves["grpo"], "Evaluation": predictions}.items()
            },
            examples=[(row, {name: rows[row.id] for name, rows in by_id.items()}) for row in worst],
        )
    )
