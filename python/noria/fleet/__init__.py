"""The replicas of a run, started here or given by URL, and the local router before them."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Self

from noria.config import Config
from noria.fleet.adapters import AdapterLoader
from noria.fleet.process import ServerProcess
from noria.fleet.remote import RemoteReplicas


def serve_arguments(config: Config, model: str, *, beside_trainer: bool) -> list[str]:
    """The `noria serve` command that this run needs, without an address."""
    # vLLM is faster with no slots at all.
    slots = config.adapter_slots if config.use_peft or config.replica_engine == "builtin" else 0
    # A replica would otherwise take all the memory of the device that it shares with the trainer.
    cache_gib = config.kv_cache_gib or (1.0 if beside_trainer else None)
    return [
        "serve",
        model,
        f"--bucket={config.bucket_url}",
        f"--device={config.device}",
        *{True: ["--bf16"], False: ["--no-bf16"], None: []}[config.bf16],
        *([f"--threads={config.threads}"] if config.threads else []),
        f"--engine={config.replica_engine}",
        f"--served-model-name={config.model}",
        f"--max-lora-rank={config.lora_r}",
        f"--max-loras={slots}",
        *([f"--kv-cache-gib={cache_gib}"] if cache_gib else []),
    ]


class Fleet:
    """Use it as a context manager, from one thread: the children die with the thread that started them."""

    def __init__(self, config: Config, model_folder: Path) -> None:
        self._config = config
        self._model_folder = model_folder
        self._replicas: list[ServerProcess] = []
        self._loader: AdapterLoader | None = None

    def __enter__(self) -> Self:
        config = self._config
        deadline = time.monotonic() + config.server_timeout
        with ExitStack() as self._started:
            if isinstance(config.replicas, int):
                self._start_replicas(config.replicas, deadline)
            else:
                self._join_replicas(config.replicas, deadline)
            self._resources = self._started.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def failure(self) -> str | None:
        """Why the fleet can no longer generate, or None if it can. Call it often: it restarts the children that die."""
        for replica in self._replicas:
            replica.tend()
        # When all are down at once, the cause is seldom theirs, and the checkpoint should not wait.
        ends = [replica.absence for replica in self._replicas]
        if ends and all(ends):
            return "every replica has died: " + "; ".join(filter(None, ends))
        return self._router.tend() or (self._loader.failure if self._loader else None)

    def _start(self, name: str, arguments: Callable[[], list[str]]) -> ServerProcess:
        log = self._config.output_dir / "logs" / f"{name}.log"
        return self._started.enter_context(closing(ServerProcess(name, arguments, log, self._config.server_timeout)))

    def _start_router(self, flags: Callable[[], list[str]]) -> None:
        self._router = self._start("router", lambda: ["route", *flags()])
        self.url = self._router.wait_for_url(time.monotonic() + self._config.server_timeout)

    def _start_replicas(self, count: int, deadline: float) -> None:
        arguments = serve_arguments(self._config, str(self._model_folder), beside_trainer=True)
        self._replicas = [self._start(f"replica-{i}", lambda: arguments) for i in range(count)]
        upstreams = [f"--upstream={replica.wait_for_url(deadline)}" for replica in self._replicas]
        self._start_router(lambda: upstreams)

    def _join_replicas(self, urls: list[str], deadline: float) -> None:
        remote = self._started.enter_context(closing(RemoteReplicas(self._config, urls)))
        remote.wait_for_some(deadline)
        self._start_router(remote.router_flags)
        remote.send_latecomers_to(self.url)
        if not remote.follow_the_bucket:
            self._loader = self._started.enter_context(closing(AdapterLoader(self._config, self.url)))
