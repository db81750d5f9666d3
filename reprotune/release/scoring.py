"""Score a release, and perhaps a rival, on a file of new rows."""

from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from tqdm import tqdm

from reprotune import UserError
from reprotune.data.prepare import prepare_held_out
from reprotune.data.reading import read_records
from reprotune.episodes.protocol import Task
from reprotune.episodes.rollouts import RolloutRunner, constraint_of
from reprotune.evaluation.comparison import Comparison, compare
from reprotune.evaluation.predicting import batches, held_out_rows, predict_batch, summarize
from reprotune.formats.examples import Example
from reprotune.formats.params import DataParams, Params, TaskSection, load_params
from reprotune.formats.predictions import Evaluation
from reprotune.formats.records import column_key, fields
from reprotune.model.source import Source
from reprotune.release.lineage import RELEASE, known_trained_ids, revision_named
from reprotune.release.opening import Opened, base_of
from reprotune.tasks import open_task, task_params

BASE = "base"
_CHATS, _ANSWERS = {"messages", "conversations"}, {"label", "labels", "answer"}


@dataclass(frozen=True)
class FileRequest:
    """`base` and `trust_remote_code` are those of `Predictor`. With `as_chats`, the file holds general chats."""

    file: Path
    release: str = RELEASE
    against: str | None = None
    as_chats: bool = False
    max_rows: int | None = None
    encoding: str | None = None
    base: str | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Scored:
    """`seen` are the ids of the rows that the model is known to have been trained on."""

    name: str
    score_name: str
    evaluation: Evaluation
    seen: set[str]
    dropped: Counter[str]


@dataclass(frozen=True)
class _Model:
    """`trained` are the ids of its training rows, where they are known. `untrained` replaces the release's weights."""

    name: str
    release: Opened
    trained: set[str]
    untrained: Source | None = None


@dataclass(frozen=True)
class _Trial:
    """A model with the file's rows, as its own task and prompt render them."""

    model: _Model
    params: Params
    task: Task
    rows: list[Example]
    seen: set[str]
    dropped: Counter[str]


def score_file(request: FileRequest) -> list[Scored]:
    """The release, and then its rival, if it has one. The file is read for both before any weights are loaded."""
    if not request.file.is_file():
        raise UserError(f"{request.file} is not a file. Name a file of rows with answers.")
    with ExitStack() as copies:
        model = _release_named(request.release, request, copies)
        try:
            trials = [_trial(model, request)]
        except UserError:
            if request.as_chats or not _holds_only_chats(request):
                raise
            print(f"{request.file} holds chats, and no rows of this release's task. They are scored as general chats.")
            trials = [_trial(model, request := replace(request, as_chats=True))]
        if (against := request.against or BASE * request.as_chats) == BASE:
            base = base_of(model.release.manifest, model.release.folder, request.base, request.trust_remote_code)
            trials.append(replace(trials[0], model=_Model(BASE, model.release, set(), base), seen=set()))
        elif against:
            trials.append(_trial(_release_named(against, request, copies), request))
        if len(names := {trial.task.score_name for trial in trials}) > 1:
            raise UserError(f"The two releases are scored by {' and '.join(sorted(names))}, which cannot be compared.")
        return list(map(_score, trials))


def without(found: Evaluation, ids: set[str]) -> Evaluation:
    return replace(found, predictions=[row for row in found.predictions if row.id not in ids])


def paired(sides: Sequence[Scored]) -> Comparison | None:
    """The release against its rival, on the rows that neither was trained on, if there are any."""
    seen = set[str]().union(*(side.seen for side in sides))
    release, *rival = (without(side.evaluation, seen) for side in sides)
    return compare(rival[0], release) if rival and release.predictions else None


def _release_named(name: str, request: FileRequest, copies: ExitStack) -> _Model:
    """`name` is a folder, a revision or a Hub id."""
    place = name
    if (revision := revision_named(name)) and not Path(name).exists():
        revision.copy_files(RELEASE, Path(place := copies.enter_context(TemporaryDirectory())))
    return _Model(name, Opened.of(place, request.base, request.trust_remote_code), known_trained_ids(revision))


def _trial(model: _Model, request: FileRequest) -> _Trial:
    params = _params(model.release.params, request)
    task, data = open_task(params), params.data
    if data.group_column and column_key(data.group_column) not in _first_columns(request, task.columns):
        data = data.model_copy(update={"group_column": None})
    prepared = prepare_held_out(task, data)
    examples, task = prepared.examples("test")[: request.max_rows], prepared.task
    if not (rows := held_out_rows(model.release.chat, task, examples, params, f"rows of {request.file}")):
        causes = "".join(f" {count} were dropped: {cause}." for cause, count in prepared.dropped.items())
        raise UserError(
            f"{request.file} has no row to score.{causes} For rows with no answer, use `reprotune predict`."
        )
    seen = {row.id for example in examples if example.id in model.trained for row in task.held_out(example)}
    return _Trial(model, params, task, rows, seen & {row.id for row in rows}, prepared.dropped)


def _score(trial: _Trial) -> Scored:
    """Greedy, and constrained where the release is."""
    model, task, found = trial.model, trial.task, []
    with model.release.sampler(model.untrained) as sampler:
        constraint = constraint_of(task, model.release.chat, trial.params)
        at_once = trial.params.runtime.episodes_at_once
        runner = RolloutRunner(sampler, model.release.chat, task, at_once, constraint=constraint, scorer=sampler)
        with tqdm(desc=model.name, total=len(trial.rows), unit=" rows", disable=None) as progress:
            for batch in batches(trial.rows):
                found += predict_batch(runner, sampler, batch, trial.params.evaluate)
                progress.update(len(batch))
    evaluation = summarize(task, trial.rows, {row.id: row for row in found}, [])
    return Scored(model.name, task.score_name, evaluation, trial.seen, trial.dropped)


def _holds_only_chats(request: FileRequest) -> bool:
    names = _first_columns(request, [*_CHATS])
    return bool(names & _CHATS) and not names & _ANSWERS


def _first_columns(request: FileRequest, wanted: Sequence[str]) -> set[str]:
    records = read_records(request.file, wanted, request.encoding or _project().data.encoding)
    return next((set(fields(record)) for _, record in records), set())


def _project() -> Params:
    return load_params(Path("params.yaml")) if Path("stages/preprocess.py").is_file() else Params()


def _params(stored: Params, request: FileRequest) -> Params:
    """The project in the current folder supplies what no release stores: a judge, an environment, how to read files."""
    project, task = _project(), stored.task.model_dump()
    if (own := task_params(project)).name == stored.task.name:
        task |= own.model_dump(include={*own.private})
    reading = project.data.model_dump(include={"difficulty_column", "group_column"})
    changes = {
        "task": TaskSection(**({"name": "chat"} if request.as_chats else task)),
        "data": DataParams(path=str(request.file), encoding=request.encoding or project.data.encoding, **reading),
        "model": stored.model.model_copy(update={"max_too_long": project.model.max_too_long}),
    }
    return stored.model_copy(update=changes | {"judge": project.judge, "runtime": project.runtime})
