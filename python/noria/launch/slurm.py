"""Jobs through sbatch, squeue and scancel, on a cluster whose nodes see the launch's folder."""

import contextlib
import math
import os
import secrets
import shlex
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence

from noria._core import BadInput, Error
from noria.config.settings import Config
from noria.launch.plan import ARCHIVE_FILE, TRAINER
from noria.launch.scheduler import Job, Scheduler, State

_CALL_TIMEOUT_S = 120
_FAILED = ("BOOT_FAIL", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT")
# Any other state, COMPLETING too, may lead to another start.
_STATES = {"RUNNING": State.RUNNING, "COMPLETED": State.SUCCEEDED, "CANCELLED": State.CANCELLED}
_STATES |= dict.fromkeys(_FAILED, State.FAILED)


class Slurm(Scheduler):
    def describe(self, config: Config, name: str) -> str:
        return shlex.join(self._sbatch(config, name, [f"<{replica}>" for replica in self.plan.replicas]))

    def submit(self, config: Config, shared: Mapping[str, str], for_trainer: Mapping[str, str]) -> None:
        # The user's own secrets are in the environment or the home folder already. This one joins them there.
        key = secrets.token_urlsafe(32)
        replicas = [self._submit(config, name, [], {"NORIA_API_KEY": key}) for name in self.plan.replicas]
        self._submit(config, TRAINER, replicas, {"NORIA_UPSTREAM_TOKEN": key} if replicas else {})

    def jobs(self) -> dict[str, Job]:
        names = {self._job_name(name): name for name in [TRAINER, *self.plan.replicas]}
        query = ["--noheader", "--all", "--me", "--states=all", f"--name={','.join(names)}", "--format=%i|%j|%T|%r"]
        jobs = {}
        for line in _call(["squeue", *query]).splitlines():
            job_id, job_name, state, reason = line.split("|", 3)
            name, url = names[job_name], None
            with contextlib.suppress(FileNotFoundError):
                url = (self.folder / f"{name}.url").read_text() if state == "RUNNING" else None
            detail = state if reason == "None" else f"{state} ({reason})"
            jobs[name] = Job(job_id, _STATES.get(state, State.WAITING), detail, url)
        return jobs

    def cancel(self, job: Job) -> None:
        _call(["scancel", job.id])

    def announce(self, name: str, port: int) -> int:
        # Other jobs share the node, so no port is sure to be free.
        with socket.socket() as probe:
            probe.bind(("", port))
            port = int(probe.getsockname()[1])
        staged = self.folder / f"{name}.url.new"
        staged.write_text(f"http://{os.environ['SLURMD_NODENAME']}:{port}")
        staged.rename(staged.with_suffix(""))
        return port

    def _job_name(self, name: str) -> str:
        return f"noria-{name}-{self.plan.id}"

    def _sbatch(self, config: Config, name: str, replica_ids: Sequence[str]) -> list[str]:
        settings = config.launch
        defaults = ["--nodes=1", "--ntasks=1", "--requeue"]
        if settings.timeout:
            defaults.append(f"--time={math.ceil(settings.timeout / 60)}")
        if config.threads:
            defaults.append(f"--cpus-per-task={config.threads}")
        own = settings.trainer_sbatch if name == TRAINER else settings.replica_sbatch
        if config.device.startswith("cuda") and not any(text.startswith(("--gpus", "--gres", "-G")) for text in own):
            defaults.append("--gpus-per-node=1")
        if name == TRAINER and replica_ids:
            # It holds no hardware before one of them has some.
            defaults.append("--dependency=" + "?".join(f"after:{job_id}" for job_id in replica_ids))
        # Slurm expands % in this name, unless there is a backslash in it, which then is an escape.
        log = str(self.folder / f"{name}.log")
        log = log.replace("\\", "\\\\") if "\\" in log else log.replace("%", "%%")
        # Of two options the later counts.
        fixed = [f"--job-name={self._job_name(name)}", f"--chdir={self.folder}", f"--output={log}"]
        return ["sbatch", *defaults, *own, *fixed, "--open-mode=append", "--export=ALL", "--parsable"]

    def _submit(self, config: Config, name: str, replica_ids: Sequence[str], env: Mapping[str, str]) -> str:
        python = sys.executable if name == TRAINER else config.launch.replica_python or sys.executable
        command = [os.path.expanduser(python), str(self.folder / ARCHIVE_FILE), str(self.folder), name]
        command += [] if name == TRAINER else ["0.0.0.0:0"]
        answer = _call(self._sbatch(config, name, replica_ids), f"#!/bin/sh\nexec {shlex.join(command)}\n", env)
        return answer.strip().partition(";")[0]


def _call(command: Sequence[str], script: str = "", more_env: Mapping[str, str] | None = None) -> str:
    # A user's defaults for squeue and scancel would hide jobs.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    env.update(more_env or {})
    try:
        done = subprocess.run(command, input=script, env=env, capture_output=True, text=True, timeout=_CALL_TIMEOUT_S)
    except FileNotFoundError:
        raise BadInput(f"there is no {command[0]} here; launch from a login node of the cluster") from None
    except subprocess.TimeoutExpired:
        raise Error(f"{command[0]} did not answer within {_CALL_TIMEOUT_S} s") from None
    if done.returncode:
        raise Error(" ".join(done.stderr.split()) or f"{command[0]} failed with status {done.returncode}")
    return done.stdout
