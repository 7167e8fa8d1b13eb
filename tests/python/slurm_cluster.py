"""A real Slurm of one node or two, with its own munge key, ports and state under a temporary folder."""

import contextlib
import getpass
import os
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from ports import free_ports
from waiting import wait_until

_PATH = f"{os.environ['PATH']}:/usr/sbin"
_CONFIG = """
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
KillWait=120
MessageTimeout=60
{nodes}
PartitionName=main Nodes=ALL Default=YES
"""


def _wait(condition, what):
    wait_until(condition, 120, pause_s=0.1, explain=what)


class OneNode:
    addresses = {"localhost": "127.0.0.1"}  # noqa: RUF012
    settings = "CommunicationParameters=NoInAddrAny,NoCtldInAddrAny"

    def on(self, _):
        return []


class TwoNodes(contextlib.ExitStack):
    """Network namespaces with one wire between them. They share the disk. The first also has the controller."""

    addresses = {"first": "10.77.0.1", "second": "10.77.0.2"}  # noqa: RUF012
    settings = ""

    def __init__(self):
        super().__init__()
        self._spaces = [f"noria-{secrets.token_hex(4)}" for _ in self.addresses]
        for space in self._spaces:
            _ip("netns", "add", space)
            self.callback(_ip, "netns", "delete", space)
        _ip("-n", self._spaces[0], "link", "add", "wire", "type", "veth", "peer", "wire", "netns", self._spaces[1])
        for space, address in zip(self._spaces, self.addresses.values(), strict=True):
            _ip("-n", space, "address", "add", f"{address}/24", "dev", "wire")
            for link in "lo", "wire":
                _ip("-n", space, "link", "set", link, "up")

    def on(self, index):
        # `ip netns exec` would hide the cgroups, without which slurmd does not start.
        return ["nsenter", f"--net=/run/netns/{self._spaces[index]}"]


def _ip(*arguments):
    subprocess.run([shutil.which("ip", path=_PATH), *arguments], check=True)


class SlurmCluster:
    def __init__(self, nodes=None):
        self._nodes = nodes or OneNode()

    def __enter__(self):
        if not all(shutil.which(name, path=_PATH) for name in ("munged", "slurmctld", "slurmd", "sbatch")):
            stop = pytest.fail if os.environ.get("NORIA_REQUIRE_SLURM") else pytest.skip
            stop("Slurm is not installed: Debian's packages are slurmctld, slurmd, slurm-client and munge")
        with contextlib.ExitStack() as stack:
            # Not pytest's folder, which is too deep for a socket's name.
            self._folder = folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
            self.environment = {"SLURM_CONF": str(folder / "slurm.conf")}
            ports = free_ports(2)
            host, user = socket.gethostname().partition(".")[0], getpass.getuser()
            addresses = self._nodes.addresses
            nodes = [self._nodes.settings, *(f"NodeName={name} NodeAddr={at} CPUs=8" for name, at in addresses.items())]
            places = {"host": host, "address": next(iter(addresses.values())), "nodes": "\n".join(nodes)}
            (folder / "slurm.conf").write_text(_CONFIG.format(ports=ports, user=user, folder=folder, **places))
            (folder / "munge.key").write_bytes(os.urandom(128))
            (folder / "munge.key").chmod(0o600)
            (folder / "state").mkdir()
            files = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
            self._start(stack, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
            _wait((folder / "munge.socket").exists, self._log)
            self._start(stack, "slurmctld", "-D")
            for index, name in enumerate(addresses):
                self._start(stack, "slurmd", "-D", "-N", name, node=index)
            _wait(lambda: self.run("sinfo", "--noheader", "--format=%T", check=False) == "idle\n", self._log)
            self._daemons = stack.pop_all()
        return self

    def __exit__(self, *_):
        with self._daemons:
            self.cancel_everything()

    def run(self, *command, check=True):
        env = os.environ | self.environment
        return subprocess.run(
            [*self._nodes.on(0), *command], env=env, capture_output=True, text=True, check=check
        ).stdout

    def alive(self):
        return sorted(self._ids())

    def id_of(self, name):
        return self._ids()[name]

    def cancel(self, name):
        self.run("scancel", self.id_of(name))

    def requeue(self, name):
        job_id = self.id_of(name)
        self.run("scontrol", "requeue", job_id)
        _wait(lambda: self.run("squeue", "--noheader", f"--jobs={job_id}", "--format=%T") == "PENDING\n", self._log)
        # Slurm would hold it back for longer. With no pause at all, its start can meet the end of its last run.
        self.run("scontrol", "update", f"JobId={job_id}", "StartTime=now+3")

    def cancel_everything(self):
        self.run("scancel", "--me")
        _wait(lambda: not self.alive(), self._log)

    def _ids(self):
        rows = map(str.split, self.run("squeue", "--noheader", "--format=%j %i").splitlines())
        return {name.removeprefix("noria-").rsplit("-", 3)[0]: job_id for name, job_id in rows}

    def _start(self, stack, name, *arguments, node=0):
        with (self._folder / "log").open("ab") as log:
            command = [*self._nodes.on(node), shutil.which(name, path=_PATH), *arguments]
            process = subprocess.Popen(command, env=os.environ | self.environment, stdout=log, stderr=log)
        stack.callback(process.wait)
        stack.callback(process.terminate)

    def _log(self):
        return "Slurm, whose log ends:\n" + (self._folder / "log").read_text()[-3000:]
