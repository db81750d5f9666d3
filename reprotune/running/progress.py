"""What people see of long work: a bar with an ETA or plain lines, a live log, and optional trackers."""

import json
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, TextIO

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from reprotune import UserError
from reprotune.running.trackers import Tracker

_SECONDS_BETWEEN_LINES = 10


class Stopped(UserError):
    """A signal ended the run after a checkpoint. The message says where it stands."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(f"{message}\nRun `dvc repro` to go on.")
        self.exit_code = 128 + signal_number


class Monitor:
    """`signal` is set once the user has asked to stop, for the loop to act on between two units of work."""

    def __init__(self, name: str, log: TextIO, bar: Progress | None, trackers: list[Tracker]) -> None:
        self.name, self._log, self._bar, self._trackers = name, log, bar, trackers
        self.signal = 0

    def begin(self, done: int, total: int) -> None:
        self._first, self._total = done, total
        self._began = self._ticked = time.monotonic()
        self._printed = float("-inf")
        if done:
            self.say(f"resuming at {done} of {total}")
        if self._bar:
            self._task = self._bar.add_task(self.name, completed=done, total=total, status="")

    def advance(self, done: int, figures: Mapping[str, Any], headline: str = "") -> None:
        now = time.monotonic()
        self.record(done, {**figures, "seconds": now - self._ticked})
        self._ticked = now
        left = timedelta(seconds=round((now - self._began) / (done - self._first) * (self._total - done)))
        status = f"{headline} {figures[headline]:.4g}, ETA {left}" if headline in figures else f"ETA {left}"
        if self._bar:
            self._bar.update(self._task, completed=done, status=status)
        elif now - self._printed >= _SECONDS_BETWEEN_LINES or done == self._total:
            self._printed = now
            print(f"{self.name}: {done}/{self._total}, {status}", flush=True)

    def record(self, step: int, figures: Mapping[str, Any]) -> None:
        numbers = {name: value for name, value in figures.items() if name != "step"}
        self._write(f"step {step}: " + " ".join(f"{name}={value:.5g}" for name, value in numbers.items()))
        for tracker in self._trackers:
            tracker(step, numbers)

    def show(self, reply: str, reward: float | None) -> None:
        """Quoted, so that a model's text can neither forge a line of the log nor steer a terminal."""
        self._write(f"  sample, reward {reward}: {json.dumps(reply)}")

    def say(self, text: str) -> None:
        self._write(text)
        print(f"{self.name}: {text}", flush=True)

    def _write(self, line: str) -> None:
        print(f"{datetime.now():%Y-%m-%d %H:%M:%S} {line}", file=self._log, flush=True)

    def _on_signal(self, number: int, _: object) -> None:
        if self.signal:
            raise KeyboardInterrupt
        self.signal = number
        print(f"\n{self.name}: stopping after this step. Press Ctrl-C again to stop at once.", file=sys.stderr)


@contextmanager
def open_monitor(name: str, log: Path, trackers: list[Tracker]) -> Iterator[Monitor]:
    log.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        columns = (
            TextColumn("{task.description}"),
            BarColumn(),
            MofNCompleteColumn(),
            TextColumn("{task.fields[status]}"),
        )
        bar = stack.enter_context(Progress(*columns, refresh_per_second=1)) if sys.stdout.isatty() else None
        monitor = Monitor(name, stack.enter_context(log.open("a", encoding="utf-8")), bar, trackers)
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, monitor._on_signal))
        yield monitor
