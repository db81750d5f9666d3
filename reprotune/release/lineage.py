"""The releases of a project's revisions, and the rows that they were trained on."""

from contextlib import suppress
from pathlib import Path

from reprotune import UserError
from reprotune.data import earlier
from reprotune.evaluation.revisions import WORKSPACE, Revision

RELEASE = "models/release"


def revision_named(name: str) -> Revision | None:
    """A folder wins over a revision of its name. `owner/name` is a Hub id, unless git has a branch or tag by it."""
    if Path(name).exists():
        is_own = Path(name).resolve() == Path(RELEASE).resolve() and Path("dvc.yaml").exists()
        return Revision(WORKSPACE) if is_own else None
    revision = Revision(name)
    return revision if "/" not in name or revision.exists else None


def trained_ids(revision: Revision) -> set[str]:
    """The ids of the rows that the revision's release was trained on, with those of the releases that it came from."""
    manifest = revision.read("data/prepared/manifest.json")
    # The card is where a release of any version states its data.
    if f"`{manifest['hash']}`" not in revision.text(f"{RELEASE}/README.md"):
        raise UserError(
            f"In {revision.name}, data/prepared has changed since the release was made, so its training rows are not "
            "known. Name the commit that has the release, or run `dvc repro`."
        )
    before = revision.read(f"data/prepared/{earlier.NAME}")["ids"] if manifest.get("follows_release") else []
    return revision.training_ids().union(before)


def known_trained_ids(revision: Revision | None) -> set[str]:
    """None are known of a release from elsewhere, or of one whose data has not been fetched."""
    with suppress(UserError):
        return trained_ids(revision) if revision else set()
    return set()
