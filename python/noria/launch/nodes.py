"""The nodes of the Slurm job that this process is in."""

import contextlib
import os
import socket
import struct
from fcntl import ioctl

from noria._core import Error
from noria.launch.slurm_commands import call

_SIOCGIFADDR = 0x8915


def own_name() -> str:
    return os.environ.get("SLURMD_NODENAME", "")


def count() -> int:
    return int(os.environ.get("SLURM_JOB_NUM_NODES", "1"))


def addresses(names: list[str]) -> list[str]:
    """Those that Slurm itself uses, if it tells them: a node's name need not be one that the others can resolve."""
    known = {}
    with contextlib.suppress(Error):
        rows = call(["sinfo", "--noheader", "--all", "--Node", f"--nodes={','.join(names)}", "--format=%N %o"])
        known = dict(row.split() for row in rows.splitlines())
    return [known.get(name, name) for name in names]


def on_each(command: list[str]) -> list[str]:
    """A step of some nodes only would ask for all of the job's GPUs."""
    size = [f"--nodes={count()}", f"--ntasks={count()}", "--ntasks-per-node=1"]
    # A step does not inherit this from its job.
    cores = [f"--cpus-per-task={cores}"] if (cores := os.environ.get("SLURM_CPUS_PER_TASK")) else []
    return ["srun", *size, *cores, "--cpu-bind=none", "--mpi=none", "--export=ALL", "--wait=0", "-K1", *command]


def interface_toward(address: str) -> str | None:
    """The one whose IPv4 address this node would send from. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((address, 1))
        except OSError:
            return None
        own = socket.inet_aton(probe.getsockname()[0])
        for _, name in socket.if_nameindex():
            try:
                if ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))[20:24] == own:
                    return name
            except OSError:
                continue
    return None
