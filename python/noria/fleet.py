"""The local replicas and router of a run, as child processes."""

import os
import select
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from noria._core import Error
from noria.config import Config


class _Server:
    def __init__(self, name: str, arguments: list[str], logs: Path) -> None:
        self._name = name
        self._log = logs / f"{name}.log"
        with self._log.open("ab") as log:
            # In a session of its own, so that Ctrl-C reaches only the trainer, which ends things in order.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "noria.child", str(os.getpid()), *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )

    def wait_for_url(self, deadline: float) -> str:
        output = self._process.stdout
        assert output
        if not select.select([output], [], [], max(0, deadline - time.monotonic()))[0]:
            raise Error(f"{self._name} did not start within server_timeout; see {self._log}")
        if line := output.readline():
            return str(line.split()[-1])
        self._process.wait()
        raise Error(str(self.obituary()))

    def obituary(self) -> str | None:
        """How it ended, or None while it runs."""
        status = self._process.poll()
        if status is None:
            return None
        if status < 0:
            return f"{self._name} was killed by {signal.Signals(-status).name}"
        last_words = "".join(self._log.read_text(errors="replace").splitlines()[-1:])
        return f"{self._name} exited with status {status}: {last_words.removeprefix('noria: error: ')}"

    def end(self) -> None:
        # It holds nothing that would be lost.
        self._process.kill()
        self._process.communicate()


class Fleet:
    """Use it as a context manager, from one thread: the children die with the thread that started them."""

    def __init__(self, config: Config, model_folder: Path) -> None:
        self._config = config
        self._model_folder = model_folder

    def __enter__(self) -> Self:
        config = self._config
        logs = config.output_dir / "logs"
        logs.mkdir(parents=True, exist_ok=True)
        deadline = time.monotonic() + config.server_timeout
        with ExitStack() as started:

            def start(name: str, *arguments: str) -> _Server:
                server = _Server(name, [*arguments, "--port=0"], logs)
                started.callback(server.end)
                return server

            self._replicas = [start(f"replica-{i}", *self._serve_arguments()) for i in range(config.replicas)]
            upstreams = [f"--upstream={replica.wait_for_url(deadline)}" for replica in self._replicas]
            self._router = start("router", "route", *upstreams)
            self.url = self._router.wait_for_url(deadline)
            self._children = started.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._children.close()

    def failure(self) -> str | None:
        """Why the fleet can no longer generate, or None if it can."""
        ends = [replica.obituary() for replica in self._replicas]
        if all(ends):
            return "every replica has died: " + "; ".join(filter(None, ends))
        return self._router.obituary()

    def _serve_arguments(self) -> list[str]:
        config = self._config
        return [
            "serve",
            str(self._model_folder),
            f"--served-model-name={config.model}",
            f"--bucket={config.bucket_url}",
            f"--device={config.device}",
            f"--kv-cache-gib={config.kv_cache_gib}",
            f"--max-lora-rank={config.lora_r}",
            # Every version that may still be asked for, and the one that is arriving.
            f"--max-loras={config.max_staleness + 2}",
            *([f"--threads={config.threads}"] if config.threads else []),
        ]
