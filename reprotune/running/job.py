"""One piece of long work, with its checkpoints and its monitor."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from reprotune.formats.params import Params
from reprotune.running.checkpoints import Checkpoints, open_checkpoints
from reprotune.running.progress import Monitor, open_monitor
from reprotune.running.trackers import open_trackers


@dataclass(frozen=True)
class Job:
    checkpoints: Checkpoints
    monitor: Monitor


@contextmanager
def open_job(params: Params, name: str, key: str, checkpoints: Path, log: Path, tracked: bool = True) -> Iterator[Job]:
    """`key` is a hash of all that decides the result, and `checkpoints` a folder that no rerun clears."""
    with (
        open_checkpoints(checkpoints / name, key, params.runtime) as saved,
        open_trackers(params, name, key, log.parent) if tracked else nullcontext([]) as trackers,
        open_monitor(name, log, trackers) as monitor,
    ):
        yield Job(saved, monitor)
