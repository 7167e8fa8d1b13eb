"""A server of Noria's as a child process, which is started again when it dies."""

import contextlib
import logging
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from noria._core import Error
from noria.machine import torchrun

_logger = logging.getLogger("noria")


class RestartBudget:
    """Whether and when a server that died may start again."""

    FAILED_STARTS = 3
    DEATHS = 20
    WINDOW_S = 600

    def __init__(self) -> None:
        self._deaths: list[float] = []
        self._failed_starts = 0

    def delay_after_death(self, now: float, had_started: bool) -> float | None:
        """None once it is to stay dead."""
        self._failed_starts = 0 if had_started else self._failed_starts + 1
        self._deaths = [*(death for death in self._deaths if death > now - self.WINDOW_S), now]
        if self._failed_starts >= self.FAILED_STARTS or len(self._deaths) > self.DEATHS:
            return None
        return self._failed_starts


class ServerProcess:
    def __init__(
        self,
        name: str,
        arguments: Callable[[], list[str]],
        log: Path,
        start_timeout_s: float,
        secrets: Mapping[str, str],
    ) -> None:
        """`secrets` are added to its environment, which unlike its arguments other users cannot read."""
        self._secrets = secrets
        self._name, self._arguments, self._log, self._start_timeout_s = name, arguments, log, start_timeout_s
        self._budget = RestartBudget()
        self._port = 0
        self._restart_at: float | None = None
        self._last_death = ""
        self._end: str | None = None
        log.parent.mkdir(parents=True, exist_ok=True)
        self._spawn()

    def wait_for_url(self, deadline: float) -> str:
        line = self._announcement(max(0, deadline - time.monotonic()))
        if line is None:
            raise Error(f"{self._name} did not start within server_timeout; see {self._log}")
        if not line:
            self._process.wait()
            raise Error(f"{self._name} {self._cause_of_death()}")
        url = line.split()[-1]
        self._port, self._listening = urlsplit(url).port or 0, True
        return url

    def tend(self) -> str | None:
        """Starts it again on its port if that is due, without blocking. Returns how it ended once it stays dead."""
        now = time.monotonic()
        if self._end:
            return self._end
        if self._restart_at is not None:
            if now >= self._restart_at:
                self._restart_at = None
                self._spawn()
            return None
        self._listening = self._listening or bool(self._announcement(0))
        if self._process.poll() is not None:
            self._bury(self._cause_of_death(), now)
        elif not self._listening and now > self._spawned_at + self._start_timeout_s:
            self._bury("did not start within server_timeout", now)
        return self._end

    @property
    def absence(self) -> str | None:
        """How it died, until it is listening again."""
        return self._end or (self._last_death if self._restart_at is not None or not self._listening else None)

    def close(self) -> None:
        assert self._process.stdout
        if self._process.stdout.closed:
            return
        # It holds nothing that would be lost. vLLM has processes of its own, in the same group.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._process.stdout.close()

    def _spawn(self) -> None:
        command = [sys.executable, "-P", "-m", "noria.child", str(os.getpid()), *self._arguments()]
        environment = {key: value for key, value in os.environ.items() if not torchrun.sets(key)} | {**self._secrets}
        with self._log.open("ab") as log:
            # In a session of its own, so that Ctrl-C reaches only the trainer, which ends things in order.
            self._process = subprocess.Popen(
                [*command, "--host=127.0.0.1", f"--port={self._port}"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                text=True,
                start_new_session=True,
            )
        self._spawned_at, self._listening = time.monotonic(), False

    def _announcement(self, patience_s: float) -> str | None:
        """The line that says it is listening, an empty one if it has ended, or None."""
        output = self._process.stdout
        assert output
        poll = select.poll()
        poll.register(output, select.POLLIN)
        return str(output.readline()) if poll.poll(min(patience_s * 1000, 2**31 - 1)) else None

    def _cause_of_death(self) -> str:
        status = self._process.returncode
        if status < 0:
            return f"was killed by {signal.Signals(-status).name}"
        last_words = "".join(self._log.read_text(errors="replace").splitlines()[-1:])
        return f"exited with status {status}: {last_words.removeprefix('noria: error: ')}"

    def _bury(self, cause: str, now: float) -> None:
        self.close()
        if self._listening:
            self._last_death = f"{self._name} {cause}"
        delay = self._budget.delay_after_death(now, self._listening)
        if delay is not None:
            self._restart_at = now + delay
            _logger.warning("%s %s; starting it again", self._name, cause)
            return
        why = "keeps dying" if self._listening else f"when started again it {cause}"
        self._end = f"{self._last_death}, and {why}"
        _logger.warning("%s", self._end)
