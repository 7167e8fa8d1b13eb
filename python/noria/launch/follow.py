"""Showing a launch's progress until its trainer has ended."""

import collections
import contextlib
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path

from noria._core import Error
from noria.config.launch import LaunchSettings
from noria.launch.plan import STATUS_LINE, TRAINER
from noria.launch.scheduler import Job, Scheduler, State
from noria.launch.watch import SUBMISSION_S, TrainerWatch

_TICK_S = 0.2
_LAST_WORDS = 15
_LONGEST_LINE = 1 << 16


def say(text: str) -> None:
    print(f"noria launch: {text}", file=sys.stderr, flush=True)


def follow(scheduler: Scheduler, settings: LaunchSettings, just_submitted: bool, at_end: Callable[[], None]) -> int:
    """Returns the trainer's exit status. `at_end` is called before the last of the logs is read."""
    log = _TrainerLog(scheduler.folder / f"{TRAINER}.log")
    # A queue may take any time. The replicas decide how long they wait in it for the trainer.
    watch = TrainerWatch(time.monotonic(), math.inf, SUBMISSION_S if just_submitted else 0)
    known: dict[str, Job] = {}
    problem = reason = None
    while not reason:
        try:
            jobs = scheduler.jobs()
        except Error as error:
            if not problem:
                say(f"warning: {error}; the jobs go on, and this keeps trying")
            problem = error
        else:
            problem = None
            scheduler.copy_logs(jobs)
            _report_changes(scheduler.folder, known, jobs)
            known = jobs
            reason = watch.reason_to_end(jobs.get(TRAINER), time.monotonic()) or _stranded(scheduler, jobs)
        deadline = time.monotonic() + settings.poll_interval
        while not reason and time.monotonic() < deadline:
            time.sleep(_TICK_S)
            log.show()
    at_end()
    log.show()
    trainer = known.get(TRAINER)
    status = 0 if trainer and trainer.state is State.SUCCEEDED else log.status
    if status != 0:
        for name in scheduler.plan.replicas:
            if name in known and known[name].crashed:
                _show_last_words(scheduler.folder, name)
        say(reason)
    return 1 if status is None else status


def _stranded(scheduler: Scheduler, jobs: dict[str, Job]) -> str | None:
    """A running trainer would notice by itself."""
    waiting = TRAINER in jobs and jobs[TRAINER].state is State.WAITING
    replicas = [jobs.get(name) for name in scheduler.plan.replicas]
    all_crashed = replicas and all(job and job.crashed for job in replicas)
    return "every replica has failed before the trainer could start" if waiting and all_crashed else None


def _report_changes(folder: Path, before: dict[str, Job], now: dict[str, Job]) -> None:
    for name, job in now.items():
        if name not in before or before[name].detail != job.detail:
            say(f"{name} (job {job.id}) is {job.detail}" + (f"; see {folder / name}.log" if job.crashed else ""))


def _show_last_words(folder: Path, name: str) -> None:
    with contextlib.suppress(FileNotFoundError), (folder / f"{name}.log").open(errors="replace") as file:
        for line in collections.deque(file, _LAST_WORDS):
            print(f"{name}: {line.rstrip()}", flush=True)


class _TrainerLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self.status: int | None = None

    def show(self) -> None:
        # Opened each time, which is what makes a network file system look for more.
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline(_LONGEST_LINE)).endswith(b"\n") or len(line) == _LONGEST_LINE:
                self._offset += len(line)
                text = line.decode(errors="replace").rstrip()
                print(text, flush=True)
                # Any other word from the job means that it has started again.
                if text.startswith("noria launch: "):
                    number = text.removeprefix(STATUS_LINE)
                    self.status = int(number) if number.isdecimal() else None
