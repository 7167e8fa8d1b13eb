"""The ranks of the trainer's job. `python -m noria.launch.ranks` is what runs on each node of a Slurm job.

They get torchrun's variables. torchrun itself would hide rank 0's exit status, and cut its last checkpoint short.
"""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from noria.config.settings import Config
from noria.launch import nodes
from noria.launch.slurm_commands import call
from noria.machine.cards import find_cards
from noria.machine.devices import card_index

_ON_EACH_NODE = [sys.executable, "-P", "-m", "noria.launch.ranks"]
_TICK_S = 0.1
_FAREWELL_S = 5


@dataclass(frozen=True)
class Layout:
    """Of one start of the trainer. The first node is that of the job's script, and has rank 0."""

    names: list[str]
    addresses: list[str]
    ranks: list[int]
    port: int

    def environment(self, node: int, local_rank: int) -> dict[str, str]:
        if sum(self.ranks) == 1:
            return {}
        values = {
            "TORCHELASTIC_RUN_ID": self.port,
            "MASTER_ADDR": self.addresses[0],
            "MASTER_PORT": self.port,
            "WORLD_SIZE": sum(self.ranks),
            "RANK": sum(self.ranks[:node]) + local_rank,
            "LOCAL_WORLD_SIZE": self.ranks[node],
            "LOCAL_RANK": local_rank,
        }
        # Gloo would listen where the host's name resolves to, which is often a loopback address.
        is_open = len(self.names) > 1 and "GLOO_SOCKET_IFNAME" not in os.environ
        if is_open and (interface := nodes.interface_toward(self.addresses[0 if node else 1])):
            values["GLOO_SOCKET_IFNAME"] = interface
        return {name: str(value) for name, value in values.items()}


def lay_out(config: Config, on_slurm: bool) -> Layout:
    if on_slurm and nodes.count() > 1:
        # A task's prolog may print too.
        lines = call(nodes.on_each([*_ON_EACH_NODE, "count"])).splitlines()
        gpus = {name: int(count) for _, name, count in (line.split() for line in lines if line.startswith("gpus "))}
        names = sorted(gpus, key=lambda name: (name != nodes.own_name(), name))
        addresses = nodes.addresses(names)
    else:
        gpus, names, addresses = {"": len(find_cards([]))}, [""], ["127.0.0.1"]
    first = card_index(config.device) or 0
    on_gpus = config.device == "auto" or config.device.startswith("cuda")
    ranks = [config.launch.ranks_per_node or max(1, gpus[name] - first if on_gpus else 1) for name in names]
    with socket.socket() as probe:
        probe.bind(("", 0))
        return Layout(names, addresses, ranks, probe.getsockname()[1])


def start_child(command: Sequence[str], environment: Mapping[str, str]) -> subprocess.Popen[bytes]:
    """`noria COMMAND`, in a session of its own, so that a signal to this one's group reaches it once."""
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "noria.child", str(os.getpid()), *command],
        env={**os.environ, **environment},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
    )


class Assistants:
    """A node's ranks other than rank 0. Those of the first node include the step that runs all the other nodes'."""

    def __init__(self, layout: Layout, node: int, command: Sequence[str]) -> None:
        local_ranks = range(0 if node else 1, layout.ranks[node])
        self._processes = [start_child(command, layout.environment(node, rank)) for rank in local_ranks]
        if node == 0 and len(layout.names) > 1:
            step = nodes.on_each([*_ON_EACH_NODE, json.dumps(asdict(layout)), *command])
            self._processes.append(subprocess.Popen(step, stdin=subprocess.DEVNULL, start_new_session=True))

    def failure(self) -> int:
        """The status of one that has failed, as a shell gives it, or 0."""
        return next((shell_status(status) for process in self._processes if (status := process.poll())), 0)

    def have_ended(self) -> bool:
        return all(process.poll() is not None for process in self._processes)

    def close(self) -> None:
        """Those that rank 0 has not dismissed would wait for it until `ddp_timeout`."""
        # A rank ignores SIGTERM. On that signal srun kills its step, which it cannot do once it is killed itself.
        for end in (subprocess.Popen.terminate, subprocess.Popen.kill):
            deadline = time.monotonic() + _FAREWELL_S
            for process in self._processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(max(0, deadline - time.monotonic()))
                end(process)
        for process in self._processes:
            process.wait()


def shell_status(returncode: int) -> int:
    return returncode if returncode >= 0 else 128 - returncode


def _run_node(layout: Layout, command: Sequence[str]) -> int:
    if (node := layout.names.index(nodes.own_name())) == 0:
        return 0
    # Rank 0 gets the signal too, and needs these ranks for its checkpoint.
    signal.signal(signal.SIGTERM, lambda *_: None)
    assistants = Assistants(layout, node, command)
    while not assistants.failure() and not assistants.have_ended():
        time.sleep(_TICK_S)
    return assistants.failure()


if __name__ == "__main__":
    if sys.argv[1] == "count":
        print("gpus", nodes.own_name(), len(find_cards([])))
    else:
        sys.exit(_run_node(Layout(**json.loads(sys.argv[1])), sys.argv[2:]))
