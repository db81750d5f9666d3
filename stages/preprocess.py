from pathlib import Path

from reprotune.data.answers import read_answers
from reprotune.data.earlier import earlier_ids
from reprotune.data.prepare import prepare
from reprotune.formats.params import Params
from reprotune.formats.storage import write_json
from reprotune.tasks import open_task
from reprotune.training.readiness import require_fit
from stages import project


def run(params: Params) -> None:
    earlier = earlier_ids(Path(params.model.path))
    prepared = prepare(open_task(params), params.data, ["validation"], read_answers(), earlier)
    require_fit(prepared, params)
    prepared.write(project.fresh(project.PREPARED))
    write_json(project.METRICS / "preprocess.json", prepared.counts())
    print(prepared.describe())
