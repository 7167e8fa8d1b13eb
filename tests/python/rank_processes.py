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


def rank_environment(rank, count, port):
    variables = {"WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "RANK": rank, "LOCAL_RANK": rank, "MASTER_PORT": port}
    variables |= {"MASTER_ADDR": "127.0.0.1", "TORCHELASTIC_RUN_ID": "test", "GLOO_SOCKET_IFNAME": "lo"}
    return {key: str(value) for key, value in variables.items()}


class Ranks(contextlib.ExitStack):
    """Starts a process for each piece of work with torchrun's variables, but without an agent to end them."""

    def __init__(self, works):
        super().__init__()
        self.processes, self._results, port = [], [], free_port()
        for rank, work in enumerate(works):
            environment = rank_environment(rank, len(works), port)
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
