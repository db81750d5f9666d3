"""`reprotune upgrade`: bring a project's pipeline files, fingerprints and list of params up to the installed code."""

from collections.abc import Iterator
from pathlib import Path

from reprotune import UserError
from reprotune.formats.fingerprints import RECORD
from reprotune.formats.fingerprints.syntax import same_code
from reprotune.formats.params import flattened, load_params, read_yaml
from reprotune.formats.storage import digest, read_versioned
from reprotune.projects import editing, requirements, template
from reprotune.projects.ignoring import ignore_loose_rows, untrack_file
from reprotune.tasks import task_params


def upgrade_project(project: Path, overwrite: bool) -> Iterator[str]:
    """A file that the user has edited stays as it is, unless the new release changes it too."""
    if not (project / RECORD).is_file():
        raise UserError(f"There is no {RECORD} here. Run this in a project that `reprotune init` made.")
    params = load_params(project / "params.yaml")
    released, (files, new) = read_versioned(project / RECORD)["files"], template.pipeline()
    texts = {name: (project / name).read_text("utf-8") for name in {*files, *released} if (project / name).exists()}
    found = {name: digest(text) for name, text in texts.items()}
    for name in files.keys() & texts.keys():
        # A stage's file is a dep, so new comments in it would rerun the stage. They wait until its code changes.
        if name.endswith(".py") and found[name] == released.get(name) and same_code(texts[name], files[name]):
            new[name] = found[name]
    stale = [name for name in sorted({*new, *released}) if new.get(name) != found.get(name)]
    stale = [name for name in stale if name not in found or new.get(name) != released.get(name)]
    edited = [name for name in stale if name in found and found[name] != released.get(name)]
    if edited and not overwrite:
        raise UserError(
            f"You have edited {', '.join(edited)}, and so has this release. Nothing was changed. "
            "`reprotune upgrade --overwrite` keeps your version as FILE.orig, for you to carry the edits over."
        )
    for name in edited:
        if (project / f"{name}.orig").exists():
            raise UserError(f"{name}.orig is left from an earlier upgrade. Move it away first.")
    for name in stale:
        if name in edited:
            (project / name).rename(project / f"{name}.orig")
        template.write_text(project / name, files[name]) if name in files else (project / name).unlink()
        yield f"{'Wrote' if name in files else 'Removed'} {name}." + f" Yours is {name}.orig." * (name in edited)
    # Release 0.5.0 kept this file in git. It holds cells of the data, and DVC caches no file that git tracks.
    untrack_file(project / "metrics/groups.csv")
    listed = flattened(read_yaml(project / "params.yaml"))
    values = flattened(params.model_dump() | {"task": (task := task_params(params)).model_dump()})
    if added := {name: value for name, value in values.items() if name not in listed}:
        text = (project / "params.yaml").read_text("utf-8")
        template.write_text(project / "params.yaml", editing.with_values(text, added))
        yield f"Added to params.yaml, with the values that they had by default: {', '.join(added)}."
    if requirements.pin(project):
        yield f"Pinned the installed libraries in {requirements.NAME}."
    ignore_loose_rows(project)
    chosen = (f"tasks/{task.name}", f"{params.backend}/trainer", f"{params.backend}/sampler")
    changed = [part for part in template.accept_installed(project, new) if "/" not in part or part in chosen]
    yield f"The code of {', '.join(changed) or 'no stage'} has changed."
    yield "`dvc status` lists what will rerun. Commit these changes to keep them."
