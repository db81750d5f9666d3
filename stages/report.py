from reprotune.episodes.rollouts import is_constrained
from reprotune.evaluation import duels, suspects
from reprotune.evaluation.findings import BASE, UNCONSTRAINED, breakdown, weigh
from reprotune.evaluation.page import render_page
from reprotune.formats.params import Params
from reprotune.formats.predictions import read_evaluations
from reprotune.formats.storage import read_metrics, read_versioned, write_csv, write_json, write_versioned
from reprotune.rewards.judge import Judge
from reprotune.tasks import open_task
from stages import project


def run(params: Params) -> None:
    stages = [name for name in project.ADAPTERS if name != BASE]
    logged = {stage: [row for path in project.curves(stage) for row in read_metrics(path)] for stage in stages}
    # A stage that took no step has made no new model, so the report leaves it out.
    curves = {stage: rows for stage, rows in logged.items() if any(row["step"] for row in rows)}
    models = {name: read_evaluations(project.predictions(name)) for name in (BASE, *curves)}
    hard_rows = [splits.pop("train") for splits in models.values() if "train" in splits]
    training = read_versioned(project.GRPO / "training.json")
    task, score_name = open_task(params, project.PREPARED), None
    if task.is_open_ended and params.judge.url:
        models, score_name = duels.by_win_rate(models, Judge(params.judge, params.runtime)), duels.SCORE_NAME
    notes = [UNCONSTRAINED] if params.evaluate.constrained and not is_constrained(params) and task.grammar else []
    findings = weigh(task, models, project.PREPARED, training, params.gate, score_name, notes)
    doubted = suspects.suspects(hard_rows[0] if hard_rows else None, findings.temperature)
    write_versioned(project.FINDINGS, findings.stored())
    write_json(project.METRICS / "report.json", findings.metrics())
    write_csv(project.METRICS / "groups.csv", breakdown(models, findings), ["group", "rows", "score"])
    released = models[findings.chosen][findings.split]
    write_csv(project.METRICS / "reliability.csv", released.reliability, ["confidence", "accuracy", "rows"])
    (project.METRICS / "report.html").write_text(render_page(findings, models, curves, doubted), "utf-8", newline="\n")
    print(
        *findings.sentences(),
        *suspects.summary(doubted),
        f"The whole report is in {project.METRICS / 'report.html'}.",
        sep="\n",
    )
