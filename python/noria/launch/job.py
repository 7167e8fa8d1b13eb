"""`python -m noria.launch.job WORK NAME [HOST:PORT]` looks after the trainer or a replica from inside its job.

The jobs watch each other through the scheduler, so nothing here depends on the launcher.
"""

import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from noria._core import Error, Retryable
from noria.fleet.calls import upstream
from noria.launch.plan import ACCESS_FOLDER, EXPIRY_MARGIN_S, HF_JOBS, STATUS_LINE, TRAINER, Plan, serve_command, shown
from noria.launch.ranks import Assistants, Layout, lay_out, shell_status, start_child
from noria.launch.scheduler import Job, SignedOut, open_scheduler
from noria.launch.watch import TrainerWatch
from noria.machine.cards import find_cards

_STOPPED = 128 + signal.SIGTERM
_KILLED = 128 + signal.SIGKILL
_ALONE = Layout(names=[""], addresses=[""], ranks=[1], port=0)
_TICK_S = 0.1
_HEALTH_TIMEOUT_S = 10
_REPLICA_EXIT_S = 20
# For rank 0 to notice that another rank has died, and then again to save. It never does if that one had not joined.
_LONE_LEADER_S = 60
# Fewer in a row may be the Hub's own fault.
_MAX_REFUSALS = 20


class _Supervisor:
    def __init__(self, work: Path, name: str) -> None:
        self._name = name
        self._plan = Plan.read(work / "shipped")
        os.environ.update({file.name: str(file.resolve()) for file in (work / "shipped" / ACCESS_FOLDER).glob("*")})
        os.chdir((work / "shipped" / self._plan.run_file).parent)
        self._config = self._plan.config()
        self._settings = self._config.launch
        if self._plan.on != HF_JOBS and self._config.device == "auto":
            # Slurm sets this where it grants GPUs. Some clusters let a job that has none see those of other jobs.
            os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")
        self._scheduler = open_scheduler(self._plan, work)
        self._restarts = self._settings.max_restarts
        self._child: subprocess.Popen[bytes] | None = None
        self._signalled = False
        self._refusals = 0
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._pass_on)

    def replica(self, listen: str) -> int:
        host, _, port_text = listen.rpartition(":")
        port = self._scheduler.announce(self._name, int(port_text))
        watch = TrainerWatch(time.monotonic(), self._settings.start_timeout)

        def is_over() -> bool:
            jobs = self._jobs()
            reason = jobs is not None and watch.reason_to_end(jobs.get(TRAINER), time.monotonic())
            if reason := reason or self._loss_of_access(margin_s=0):
                _say(f"leaving, because {reason}")
                self._cancel_the_others()
            return bool(reason)

        gpus = len(find_cards([])) if self._config.device != "cpu" else 0
        if gpus > 1 and self._config.replica_engine != "vllm":
            _say(f'warning: this job has {gpus} GPUs, and only replica_engine = "vllm" uses more than one')
        while True:
            status, over = self._run(serve_command(self._config, host, port, gpus), is_over, _REPLICA_EXIT_S)
            if over or not self._may_restart(status):
                return 0 if over else _STOPPED if self._signalled else status

    def trainer(self) -> int:
        try:
            status = self._train()
        except Error as error:
            _say(f"error: {error}")
            status = 1
        # After a signal the job may be requeued. The replicas find out.
        if not self._signalled:
            self._cancel_the_others()
        # The trainer may have died in the middle of a line.
        print(f"\n{STATUS_LINE}{status}")
        return status

    def _train(self) -> int:
        urls: list[str] = []

        def has_newcomer() -> bool:
            """A replica that was requeued, or came late, is at an address that the trainer does not know."""
            return any(job.url not in urls and _is_healthy(job) for job in (self._replicas() or {}).values())

        while True:
            self._require_access()
            urls = self._wait_for_replicas(patient=not urls) if self._plan.replicas else []
            if self._signalled:
                return _STOPPED
            command = self._plan.train_command(urls)
            ranks = lay_out(self._config, on_slurm=self._plan.on != HF_JOBS)
            if sum(ranks.ranks) > 1:
                _say(f"starting {sum(ranks.ranks)} ranks on {', '.join(ranks.names) or 'this machine'}")
            status, interrupted = self._run(
                command, lambda: has_newcomer() or bool(self._loss_of_access()), None, ranks
            )
            if status != 0 and (reason := self._loss_of_access()):
                _say(f"stopped, because {reason}; launch again with --resume")
                return status
            if interrupted and status == _STOPPED and not self._signalled:
                _say("starting again from that checkpoint, with a replica that has joined")
            elif not self._may_restart(status):
                return status

    def _wait_for_replicas(self, patient: bool) -> list[str]:
        """Their addresses, once one is healthy. The trainer takes in the others as they come up, so if `patient` this
        also waits until each has an address."""
        _say("waiting for the replicas")
        deadline = time.monotonic() + self._settings.start_timeout
        replicas: dict[str, Job] = {}
        while not self._signalled:
            self._require_access()
            answer = self._replicas()
            replicas = replicas if answer is None else answer
            alive = [job for job in replicas.values() if not job.ended]
            late = time.monotonic() > deadline
            if any(map(_is_healthy, alive)) and (late or not patient or all(job.url for job in alive)):
                return [job.url for job in alive if job.url]
            states = "; ".join(f"{name} is {job.detail}" for name, job in replicas.items()) or "they have no jobs"
            if answer is not None and not alive:
                raise Error(f"every replica has ended: {states}")
            if late:
                raise Error(f"no replica became healthy within launch.start_timeout: {states}")
            self._pause(lambda: self._signalled)
        return []

    def _run(
        self, command: Sequence[str], must_stop: Callable[[], bool], exit_s: float | None, ranks: Layout = _ALONE
    ) -> tuple[int, bool]:
        """Returns the exit status as a shell gives it, and whether `must_stop` was the cause."""
        _say(shown(command))
        child = self._child = start_child(command, ranks.environment(0, 0))
        with contextlib.closing(Assistants(ranks, 0, command)) as others:

            def is_ending() -> bool:
                return self._signalled or child.poll() is not None or bool(others.failure())

            stopped = False
            while not is_ending() and not (stopped := must_stop()):
                self._pause(is_ending)
            if others.failure():
                _wait(child, _LONE_LEADER_S)
            # Rank 0's status counts, unless it had to be ended for another's failure.
            failure = others.failure() if child.poll() is None else 0
            child.terminate()
            _wait(child, _LONE_LEADER_S if failure else exit_s)
            child.kill()
            status = shell_status(child.wait())
            status = failure or status
            if _KILLED in (status, others.failure()) and not stopped:
                _say(f"{self._name} was killed by SIGKILL, which usually means that it ran out of memory")
        return status, stopped

    def _may_restart(self, status: int) -> bool:
        """Bad input, which is status 2, would be as bad again."""
        if status in (0, 2) or self._signalled or not self._restarts:
            return False
        self._restarts -= 1
        _say(f"starting {self._name} again after status {status}")
        return True

    def _loss_of_access(self, margin_s: float = EXPIRY_MARGIN_S) -> str | None:
        """A job that has lost it can neither be of use nor cancel the others, so each ends by itself."""
        if self._plan.expires_at is not None and time.time() >= self._plan.expires_at - margin_s:
            return "the jobs' credentials are at their end"
        return "the scheduler no longer accepts the token" if self._refusals >= _MAX_REFUSALS else None

    def _require_access(self) -> None:
        if reason := self._loss_of_access():
            raise Error(f"{reason}; launch again with --resume")

    def _jobs(self) -> dict[str, Job] | None:
        """None if the scheduler does not answer. That ends no run: the jobs' time limits still hold."""
        try:
            jobs = self._scheduler.jobs()
        except Error as error:
            self._refusals += isinstance(error, SignedOut)
            _say(f"warning: {error}")
            return None
        self._refusals = 0
        return jobs

    def _replicas(self) -> dict[str, Job] | None:
        jobs = self._jobs() if self._plan.replicas else {}
        return None if jobs is None else {name: jobs[name] for name in self._plan.replicas if name in jobs}

    def _cancel_the_others(self) -> None:
        try:
            self._scheduler.cancel_all(but=self._name)
        except Error as error:
            _say(f"warning: {error}")

    def _pause(self, until: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._settings.poll_interval
        while not until() and time.monotonic() < deadline:
            time.sleep(_TICK_S)

    def _pass_on(self, *_: object) -> None:
        # At once, because a call to the scheduler may take longer than the job has left for a checkpoint.
        self._signalled = True
        if self._child:
            self._child.send_signal(signal.SIGTERM)


def _wait(child: subprocess.Popen[bytes], seconds: float | None) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(seconds)


def _is_healthy(replica: Job) -> bool:
    if not replica.url or replica.ended:
        return False
    try:
        return upstream(replica.url, _HEALTH_TIMEOUT_S).get("/health").status == 200
    except Retryable:
        return False


def _say(text: str) -> None:
    print(f"noria launch: {text}")


if __name__ == "__main__":
    work, name, *listen = sys.argv[1:]
    supervisor = _Supervisor(Path(work), name)
    sys.exit(supervisor.trainer() if name == TRAINER else supervisor.replica(listen[0]))
