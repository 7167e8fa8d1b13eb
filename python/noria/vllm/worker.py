"""What the server calls in vLLM's worker processes. They compute nothing during a call, so long work gets a thread."""

import logging
import os
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from noria._core import BadInput, Error

_logger = logging.getLogger("vllm.noria")


class WorkerExtension:
    """vLLM mixes this into its worker class, and the middleware calls it through `collective_rpc`."""

    def noria_attach(self: Any, server_pid: int, server_identity: str) -> bool:
        """Says whether the worker is on the server's machine, and if so ties its life to the server's."""
        is_local = process_identity(server_pid) == server_identity
        if is_local:
            threading.Thread(target=_end_with, args=[server_pid, server_identity], daemon=True).start()
        return is_local

    def noria_begin(self: Any, job: str, *arguments: Any) -> None:
        """Starts a method of `Receiver` in the background. The one before must have ended."""
        outcome: Future[dict[str, Any]] = Future()
        self._noria_outcome = outcome

        def work() -> None:
            try:
                outcome.set_result({"result": getattr(_receiver(self), job)(*arguments)})
            except Exception as error:
                if not isinstance(error, Error | OSError):
                    _logger.exception("The job %s has failed.", job)
                outcome.set_result({"error": str(error) or repr(error), "incompatible": isinstance(error, BadInput)})

        threading.Thread(target=work, daemon=True).start()

    def noria_outcome(self: Any) -> dict[str, Any] | None:
        """None while the job runs."""
        return self._noria_outcome.result() if self._noria_outcome.done() else None

    def noria_write(self: Any) -> dict[str, Any]:
        started, cpu_started = time.monotonic(), time.thread_time()
        changes = _receiver(self).weights.write()
        times = {"write_s": time.monotonic() - started, "cpu_s": time.thread_time() - cpu_started}
        return {"changes": changes, **times, **_receiver(self).figures}


def process_identity(pid: int) -> str | None:
    """Unlike the number, it is no other process's, here or on another machine. None once the process has ended."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {fields[18]}"


def _receiver(worker: Any) -> Any:
    # It needs torch, which the command that starts vLLM does not.
    from noria.vllm.receiver import Receiver

    if not hasattr(worker, "_noria_receiver"):
        worker._noria_receiver = Receiver(worker)
    return worker._noria_receiver


def _end_with(pid: int, identity: str) -> None:
    """vLLM's engine outlives a server that is killed, and would keep the device's memory."""
    while process_identity(pid) == identity:
        time.sleep(1)
    os._exit(1)
