"""The processes of several ranks."""

import contextlib
import os

from ports import free_port
from processes import PROCESSES

import noria


def _rank(work, environment, result):
    os.environ.update(environment)
    try:
        result.send(work())
    except noria.Error as error:
        result.send(error)


class Ranks(contextlib.ExitStack):
    """Starts a process for each piece of work with torchrun's variables, but without an agent to end them."""

    def __init__(self, works):
        super().__init__()
        common = {"WORLD_SIZE": len(works), "LOCAL_WORLD_SIZE": len(works), "TORCHELASTIC_RUN_ID": "test"}
        common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": "lo"}
        self.processes, self._results = [], []
        for rank, work in enumerate(works):
            environment = {key: str(value) for key, value in (common | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            result, sender = PROCESSES.Pipe(duplex=False)
            process = PROCESSES.Process(target=_rank, args=(work, environment, sender))
            process.start()
            self.callback(process.join)
            self.callback(process.kill)
            self.processes.append(process)
            self._results.append(result)

    def result(self, rank):
        assert self._results[rank].poll(200), f"rank {rank} hangs"
        return self._results[rank].recv()
