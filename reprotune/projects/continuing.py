"""`reprotune start-from`: make a release the model that training starts from."""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from reprotune import UserError
from reprotune.data import earlier
from reprotune.evaluation.revisions import Revision
from reprotune.formats.params import load_params
from reprotune.formats.storage import Row
from reprotune.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, LOCAL, is_whole
from reprotune.projects import editing, template
from reprotune.projects.creation import run_in
from reprotune.release.lineage import RELEASE, trained_ids
from reprotune.release.manifest import Release
from reprotune.release.opening import base_of

_PREVIOUS, _START = Path("models/previous"), Path("models/start")


def start_from(name: str) -> str:
    """The weights are copied, because the next run replaces `models/release`. Returns what to tell the user."""
    params, revision = load_params(file := Path("params.yaml")), Revision(name)
    with TemporaryDirectory() as scratch:
        revision.copy_files(RELEASE, copy := Path(scratch) / "weights")
        release, ids = Release.read(copy), trained_ids(revision)
        values: Row = {"model.path": _PREVIOUS.as_posix()}
        target = tracked = _PREVIOUS
        if not is_whole(copy) and release.base["name"] == LOCAL:
            base = _inside_project(Path(base_of(release, copy, None, params.model.trust_remote_code).location))
            values, target = {"model.path": base.as_posix()}, base / "adapter"
            tracked = target if base == _START else base  # git tracks a file in models/start
        elif not is_whole(copy):
            values |= {"model.name": release.base["name"], "model.revision": release.base["revision"]}
        if target.exists() and not (target / earlier.NAME).is_file():
            raise UserError(f"{target} holds files of yours, and the release would replace them. Move it away first.")
        for path in () if is_whole(copy) else list(copy.iterdir()):
            if path.name not in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
                path.unlink()
        earlier.write_earlier_ids(copy, ids)
        shutil.rmtree(target, ignore_errors=True)
        shutil.move(copy, target)
    run_in(Path(), sys.executable, "-m", "dvc", "add", tracked.as_posix())
    template.write_text(file, editing.with_values(file.read_text("utf-8"), values))
    warning = " That release had failed its gate." * bool(release.gate_failures)
    return (
        f"Training now starts from the release of {name}, which is copied to {target.as_posix()}.{warning}\n"
        f"Add your new rows to {params.data.path}, keep the old ones, and run `dvc repro`."
    )


def _inside_project(base: Path) -> Path:
    if not base.resolve().is_relative_to(Path.cwd().resolve()):
        raise UserError(
            f"The adapter has to lie inside its base model's folder, and {base} is outside this project. "
            "Copy that folder into models/, and set model.path to the copy."
        )
    return base.resolve().relative_to(Path.cwd().resolve())
