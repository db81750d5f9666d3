"""Checkpoints that outlive a kill: atomic, checksummed, bounded in number, and found again by a key of the work."""

import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from reprotune.formats.params import RuntimeParams
from reprotune.formats.storage import digest_files, read_versioned, write_versioned

KEPT_CHECKPOINTS = 2  # of one run: the newest, and one to fall back on
KEPT_RUNS = {"finished": 3, "unfinished": 8}  # of one stage
_SEAL, _FINISHED = "seal.json", "finished"


class Checkpoints:
    """One run's folder. Checkpoints are numbered in the order they were taken."""

    def __init__(self, folder: Path, runtime: RuntimeParams) -> None:
        self.folder, self._runtime = folder, runtime
        self._saved_at, self._units = time.monotonic(), 0

    def latest(self) -> Path | None:
        """The newest checkpoint that is whole. Damaged ones are reported and removed."""
        for checkpoint in reversed(self._taken()):
            if _is_whole(checkpoint):
                return checkpoint / "content"
            fallback = "the one before it" if len(self._taken()) > 1 else "the start"
            print(f"The checkpoint {checkpoint} is damaged. Falling back to {fallback}.", flush=True)
            self._remove(checkpoint)
        return None

    def due(self, ahead: float = 0) -> bool:
        """Call after each unit of work, with the seconds that the next is known to take."""
        self._units += 1
        waited = time.monotonic() - self._saved_at
        return waited + ahead >= self._runtime.checkpoint_seconds or self._units >= self._runtime.checkpoint_steps

    def save(self, write: Callable[[Path], None]) -> Path:
        """Have `write` fill a new folder, and publish it with one rename once it is on disk."""
        taken, draft = self._taken(), self.folder / "draft"
        shutil.rmtree(draft, ignore_errors=True)
        try:
            (draft / "content").mkdir(parents=True)
            write(draft / "content")
            write_versioned(draft / _SEAL, {"hash": digest_files([draft / "content"])})
            for path in filter(Path.is_file, draft.rglob("*")):
                with path.open("rb+") as file:
                    os.fsync(file.fileno())
            checkpoint = draft.rename(self.folder / f"{int(taken[-1].name) + 1 if taken else 1:06d}")
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        for old in self._taken()[:-KEPT_CHECKPOINTS]:
            self._remove(old)
        self._saved_at, self._units = time.monotonic(), 0
        return checkpoint / "content"

    def clear(self) -> None:
        for checkpoint in self._taken():
            self._remove(checkpoint)

    def _finish(self) -> None:
        for old in self._taken()[:-1]:
            self._remove(old)
        (self.folder / _FINISHED).touch()

    def _taken(self) -> list[Path]:
        return sorted(path for path in self.folder.iterdir() if path.name.isdigit())

    def _remove(self, checkpoint: Path) -> None:
        """Renamed first, so that a kill cannot leave half a checkpoint under a checkpoint's name."""
        shutil.rmtree(self.folder / "draft", ignore_errors=True)
        shutil.rmtree(checkpoint.rename(self.folder / "draft"))


def _is_whole(checkpoint: Path) -> bool:
    try:
        json.loads((checkpoint / _SEAL).read_bytes())["hash"]
    except (OSError, ValueError, KeyError, TypeError):
        return False
    return bool(read_versioned(checkpoint / _SEAL)["hash"] == digest_files([checkpoint / "content"]))


@contextmanager
def open_checkpoints(home: Path, key: str, runtime: RuntimeParams) -> Iterator[Checkpoints]:
    """Hold the run that `key` names, among one stage's runs in `home`.

    A finished run keeps its last checkpoint: a kill may still come before DVC records the stage, and a longer run can
    go on from it. An equal key means equal work, so a second process waits and then takes up what the first has left.
    """
    home.mkdir(parents=True, exist_ok=True)
    lock = FileLock(home / f"{key}.lock")
    try:
        lock.acquire(blocking=False)
    except Timeout:
        print("Another process is doing this same work. Waiting to go on from its checkpoints.", flush=True)
        lock.acquire()
    try:
        checkpoints = Checkpoints(home / key, runtime)
        checkpoints.folder.mkdir(exist_ok=True)
        (checkpoints.folder / _FINISHED).unlink(missing_ok=True)
        os.utime(checkpoints.folder)
        _prune(home)
        yield checkpoints
        checkpoints._finish()
        _prune(home)
    finally:
        lock.release()


def _prune(home: Path) -> None:
    """Remove the least recently used runs, except any that a process holds. Runs that saved nothing go first."""
    with FileLock(home / "prune.lock"):
        runs = [path for path in home.iterdir() if path.is_dir()]
        runs.sort(key=lambda run: (any(run.glob("[0-9]*")), run.stat().st_mtime_ns), reverse=True)
        for kind, limit in KEPT_RUNS.items():
            for run in [run for run in runs if run.exists() and (run / _FINISHED).exists() == (kind == "finished")][
                limit:
            ]:
                try:
                    with FileLock(home / f"{run.name}.lock", blocking=False):
                        shutil.rmtree(run)
                except Timeout:
                    continue
