"""The replicas of a run, started here or given by URL, and the local router before them."""

import os
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Self

from noria.config.settings import Config
from noria.fleet.adapters import AdapterLoader
from noria.fleet.calls import Endpoint
from noria.fleet.engines import highest_rank
from noria.fleet.local import LocalReplicas
from noria.fleet.process import ServerProcess
from noria.fleet.remote import RemoteReplicas
from noria.store.hub import ModelFiles


class Fleet:
    """Use it as a context manager, from one thread: the children die with the thread that started them."""

    # The longest prompt and completion that every replica takes.
    context: int

    def __init__(self, config: Config, model: ModelFiles, ranks: int = 0) -> None:
        """`ranks` of the trainer are on this machine, and have loaded their weights."""
        self._model, self._ranks = model, ranks
        self._config = config.model_copy(update={"lora_r": max(config.lora_r, highest_rank(model.adapter))})
        # Other users of this machine can reach its loopback address too.
        self.key = os.environ.get("NORIA_API_KEY", "").strip() or secrets.token_hex(32)
        self._replicas: list[ServerProcess] = []
        # For the user.
        self.notes: list[str] = []
        self._members: LocalReplicas | RemoteReplicas
        self._loader: AdapterLoader | None = None

    def __enter__(self) -> Self:
        with ExitStack() as self._started:
            if isinstance(self._config.replicas, int):
                self._start_replicas(self._config.replicas)
            else:
                self._join_replicas(self._config.replicas)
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
        if refusal := self._members.refusal_of_all():
            return refusal
        return self._router.tend() or (self._loader.failure if self._loader else None)

    def _start_router(self, flags: Callable[[], list[str]], **variables: str) -> None:
        log, timeout_s = self._config.output_dir / "logs/router.log", self._config.server_timeout
        router = ServerProcess(
            "router", lambda: ["route", *flags()], log, timeout_s, {"NORIA_API_KEY": self.key, **variables}
        )
        self._router = self._started.enter_context(closing(router))
        self.url = router.wait_for_url(time.monotonic() + timeout_s)

    def _start_replicas(self, count: int) -> None:
        local = self._members = self._started.enter_context(closing(LocalReplicas(self._config, self._model, self.key)))
        local.start(count, self._ranks)
        self._replicas, self.context, self.notes = local.processes, local.context, local.notes
        self._start_router(lambda: [f"--upstream={url}" for url in local.urls], NORIA_UPSTREAM_TOKEN=self.key)

    def _join_replicas(self, urls: list[str]) -> None:
        remote = self._members = self._started.enter_context(closing(RemoteReplicas(self._config, self._model, urls)))
        remote.wait_for_some(time.monotonic() + self._config.server_timeout)
        self.context = remote.context
        self._start_router(remote.router_flags)
        remote.keep_up_to_date(Endpoint(self.url, self.key))
        if not remote.follow_the_bucket:
            self._loader = self._started.enter_context(closing(AdapterLoader(self._config, self.url, self.key)))
