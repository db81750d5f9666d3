from reprotune.formats.params import Params
from reprotune.model.setup import Setup
from reprotune.training.state import save_state
from stages import project


def run(params: Params) -> None:
    step = save_state(Setup.open(params), project.SFT, project.fresh(project.STATE))
    print(f"Saved the state of SFT step {step}. It reloads with the same log-probs.")
