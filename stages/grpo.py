from reprotune.formats.params import Params
from reprotune.model.setup import Setup
from reprotune.training.grpo import train_grpo
from stages import project
from stages.jobs import job
from stages.training import write_metrics


def run(params: Params) -> None:
    with job(params, "grpo") as running:
        output = project.fresh(project.GRPO)
        history, figures = train_grpo(Setup.open(params), project.PREPARED, project.STATE, output, running)
    write_metrics("grpo", history, figures, ["reward", "kl", "useful_groups", "phase"], "validation_score")
