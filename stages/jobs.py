"""Key a long stage's checkpoints by what `dvc.yaml` says the stage depends on."""

import re
from contextlib import AbstractContextManager
from functools import reduce
from pathlib import Path
from typing import Any

from reprotune.formats.params import Params, read_yaml
from reprotune.formats.storage import digest, digest_files
from reprotune.running.credentials import require_hub_token
from reprotune.running.job import Job, open_job
from stages import project


def job(params: Params, stage: str, item: str | None = None) -> AbstractContextManager[Job]:
    if not project.IN_EXPERIMENT:
        require_hub_token(params.push)
    name = f"{stage}-{item}" if item else stage
    log = project.WORKSPACE / "logs" / (f"{project.EXPERIMENT}-{name}.log" if project.EXPERIMENT else f"{name}.log")
    return open_job(params, name, _key(params, stage, item), project.WORKSPACE / ".checkpoints", log)


def _key(params: Params, stage: str, item: str | None) -> str:
    declared, values = read_yaml(Path("dvc.yaml"))["stages"][stage], params.model_dump()

    def value(name: str) -> Any:
        return reduce(dict.__getitem__, name.split("."), values)

    def filled(text: str) -> str:
        return re.sub(r"\$\{(.+?)\}", lambda found: value(found[1]), text)

    if item:
        declared, values["item"] = declared["do"], filled(declared["foreach"][item])
    if values[stage].get("decay") == "none":
        # Then a run's first steps do not depend on its length, and a longer run can go on from a shorter one.
        del values[stage]["steps"], values[stage]["epochs"]
    return digest(
        [{name: value(name) for name in declared["params"]}, digest_files(map(Path, map(filled, declared["deps"])))]
    )
