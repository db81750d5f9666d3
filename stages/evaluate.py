import filecmp

from reprotune.evaluation.predicting import evaluate
from reprotune.formats.params import Params
from reprotune.formats.predictions import evaluations_of, write_evaluations
from reprotune.formats.storage import read_versioned, write_json
from reprotune.formats.versions import installed
from reprotune.model.setup import trained_with
from reprotune.model.source import resolve
from stages import project
from stages.jobs import job, open_setup

_RESULT = "evaluations.json"  # in the last checkpoint of a finished evaluation
_TRAINED = ("sft", "dpo", "grpo")


def run(params: Params, model: str) -> None:
    # Equal weights give equal predictions, so the checkpoints of evaluate@sft serve evaluate@grpo too.
    scored = next((name for name in _TRAINED if _are_equal(name, model)), model)
    if model == "dpo" and scored == "sft":  # the stage was skipped
        write_evaluations(project.predictions(model), {})
        return write_json(project.METRICS / "evaluate" / f"{model}.json", {})
    with job(params, resolve(params.model), "evaluate", scored, borrower="" if scored == model else model) as running:
        if (saved := running.checkpoints.latest()) and (saved / _RESULT).exists():
            running.monitor.say("reusing the finished predictions of these weights")
            content = read_versioned(saved / _RESULT)
            splits, versions = evaluations_of(content), content["versions"]
        else:
            splits = evaluate(open_setup(params), project.PREPARED, project.ADAPTERS[scored], running)
            versions = {"training": trained_with(project.ADAPTERS[scored]), "evaluation": installed()}
            running.checkpoints.save(lambda folder: write_evaluations(folder / _RESULT, splits, versions))
    write_evaluations(project.predictions(model), splits, versions)
    splits.pop("train", None)  # only the hardest rows, so their score means nothing
    metrics = {split: found.headline() for split, found in splits.items()}
    write_json(project.METRICS / "evaluate" / f"{model}.json", {**metrics, **running.tokens.metrics()})
    if scored == model:
        print(f"{model}: " + ", ".join(f"{found.score:.3f} on {split}" for split, found in splits.items()))


def _are_equal(earlier: str, model: str) -> bool:
    first, second = project.ADAPTERS[earlier], project.ADAPTERS[model]
    if not first or not second or earlier == model:
        return earlier == model
    names = [path.name for path in first.glob("*")]
    return bool(names) and filecmp.cmpfiles(first, second, names, shallow=False)[0] == names
