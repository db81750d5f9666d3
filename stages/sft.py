from reprotune.formats.params import Params
from reprotune.model.setup import Setup
from reprotune.training.sft import train_sft
from stages import project
from stages.jobs import job
from stages.training import write_metrics


def run(params: Params) -> None:
    with job(params, "sft") as running:
        history, figures = train_sft(Setup.open(params), project.PREPARED, project.fresh(project.SFT), running)
    write_metrics("sft", history, figures, ["loss", "grad_norm"], "validation_loss")
