"""Jobs through sbatch, squeue and scancel, on a cluster whose nodes see the launch's folder."""

import contextlib
import math
import os
import secrets
import shlex
import socket
import sys
from collections.abc import Callable, Mapping, Sequence

from noria.config.settings import Config
from noria.launch import nodes, sbatch_options
from noria.launch.credentials import withheld_variables
from noria.launch.plan import ARCHIVE_FILE, TRAINER
from noria.launch.scheduler import Job, Scheduler, State
from noria.launch.slurm_commands import call

_FAILED = ("BOOT_FAIL", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT")
# Any other state, COMPLETING too, may lead to another start.
_STATES = {"RUNNING": State.RUNNING, "COMPLETED": State.SUCCEEDED, "CANCELLED": State.CANCELLED}
_STATES |= dict.fromkeys(_FAILED, State.FAILED)


class Slurm(Scheduler):
    def describe(self, config: Config, name: str) -> str:
        replica_ids = [f"<{replica}>" for replica in self.plan.replicas]
        cores = f"<up to {(config.threads or sbatch_options.CORES_A_GPU) * _shares_a_node(config, name)}>"
        return shlex.join(self._sbatch(config, name, replica_ids, lambda: cores))

    def submit(self, config: Config, shared: Mapping[str, str], for_trainer: Mapping[str, str]) -> None:
        key = secrets.token_urlsafe(32)
        for_replicas = _environment([*shared]) | {"NORIA_API_KEY": key}
        replicas = [self._submit(config, name, [], for_replicas) for name in self.plan.replicas]
        to_replicas = {"NORIA_UPSTREAM_TOKEN": key} if replicas else {}
        self._submit(config, TRAINER, replicas, _environment([*shared, *for_trainer]) | to_replicas)

    def jobs(self) -> dict[str, Job]:
        names = {self._job_name(name): name for name in [TRAINER, *self.plan.replicas]}
        query = ["--noheader", "--all", "--me", "--states=all", f"--name={','.join(names)}", "--format=%i|%j|%T|%r"]
        jobs = {}
        for line in call(["squeue", *query]).splitlines():
            job_id, job_name, state, reason = line.split("|", 3)
            name, url = names[job_name], None
            with contextlib.suppress(FileNotFoundError):
                url = (self.folder / f"{name}.url").read_text() if state == "RUNNING" else None
            detail = state if reason == "None" else f"{state} ({reason})"
            jobs[name] = Job(job_id, _STATES.get(state, State.WAITING), detail, url)
        return jobs

    def cancel(self, job: Job) -> None:
        call(["scancel", job.id])

    def announce(self, name: str, port: int) -> int:
        # Other jobs share the node, so no port is sure to be free.
        with socket.socket() as probe:
            probe.bind(("", port))
            port = int(probe.getsockname()[1])
        staged = self.folder / f"{name}.url.new"
        staged.write_text(f"http://{nodes.addresses([nodes.own_name()])[0]}:{port}")
        staged.rename(staged.with_suffix(""))
        return port

    def _job_name(self, name: str) -> str:
        return f"noria-{name}-{self.plan.id}"

    def _sbatch(self, config: Config, name: str, replica_ids: Sequence[str], cores: Callable[[], object]) -> list[str]:
        settings = config.launch
        defaults = ["--nodes=1", "--ntasks-per-node=1", "--requeue"]
        if settings.timeout:
            defaults.append(f"--time={math.ceil(settings.timeout / 60)}")
        own = _own_options(config, name)
        if not sbatch_options.settle_the_cores(own):
            defaults.append(f"--cpus-per-task={cores()}")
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

    def _cores(self, config: Config, name: str) -> int:
        """Slurm's own default is one. More than the partition can give every job at once would never start."""
        wanted = sbatch_options.partition(_own_options(config, name)) or os.environ.get("SBATCH_PARTITION")
        rows = map(str.split, call(["sinfo", "--noheader", "--all", "--Node", "--format=%P %N %c"]).splitlines())

        def is_wanted(partition: str) -> bool:
            return partition.rstrip("*") in wanted.split(",") if wanted else partition.endswith("*")

        sizes = list({node: int(cores) for partition, node, cores in rows if is_wanted(partition)}.values())
        jobs = [TRAINER, *self.plan.replicas]
        shares = sum(_shares_a_node(config, job) * sbatch_options.nodes(_own_options(config, job)) for job in jobs)
        # Some clusters hide their nodes.
        each = config.threads or (sbatch_options.cores_a_share(sizes, shares) if sizes else sbatch_options.CORES_A_GPU)
        return min(each * _shares_a_node(config, name), max([each, *sizes]))

    def _submit(self, config: Config, name: str, replica_ids: Sequence[str], env: Mapping[str, str]) -> str:
        python = sys.executable if name == TRAINER else config.launch.replica_python or sys.executable
        command = [os.path.expanduser(python), str(self.folder / ARCHIVE_FILE), str(self.folder), name]
        command += [] if name == TRAINER else ["0.0.0.0:0"]
        sbatch = self._sbatch(config, name, replica_ids, lambda: self._cores(config, name))
        answer = call(sbatch, f"#!/bin/sh\nexec {shlex.join(command)}\n", env)
        return answer.strip().partition(";")[0]


def _own_options(config: Config, name: str) -> list[str]:
    return config.launch.trainer_sbatch if name == TRAINER else config.launch.replica_sbatch


def _shares_a_node(config: Config, name: str) -> int:
    """A job's ranks or GPUs."""
    ranks = config.launch.ranks_per_node if name == TRAINER else None
    return ranks or max(1, sbatch_options.gpus_a_node(_own_options(config, name)))


def _environment(needed: Sequence[str]) -> dict[str, str]:
    """The user's. A job reads a login from the home folder itself, and so can renew it."""
    withheld = withheld_variables(needed)
    return {name: value for name, value in os.environ.items() if name not in withheld}
