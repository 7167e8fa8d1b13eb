"""Loading each version by path, for servers that mount the bucket and do not follow it."""

import contextlib
import logging
import threading
import time

from noria import _core
from noria._core import Error, Retryable
from noria.config.settings import Config
from noria.fleet.calls import Endpoint
from noria.fleet.checks import VERSION_NAME, objects_folder
from noria.store.buckets import open_bucket

_logger = logging.getLogger("noria")

_RETRY_S = 0.5
_FAREWELL_S = 10


class AdapterLoader:
    def __init__(self, config: Config, router_url: str, key: str) -> None:
        self._config = config
        self._bucket = open_bucket(config.bucket_url)
        self._router = Endpoint(router_url, key, timeout_s=config.server_timeout)
        self._closed = threading.Event()
        self.failure: str | None = None
        # The rollout would take what a dead trainer left for versions of this one.
        for card in self._router.get("/v1/models").json()["data"]:
            if VERSION_NAME.fullmatch(card["id"]):
                self._unload(card["id"])
        self._loaded: list[str] = []
        self._thread = threading.Thread(target=self._follow, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Leaves the servers free for another run, if they answer soon."""
        self._closed.set()
        self._thread.join(_FAREWELL_S)

    def _follow(self) -> None:
        last_success, cause = time.monotonic(), ""
        while not self._closed.wait(max(_RETRY_S if cause else 0, self._bucket.poll_interval_s)):
            try:
                self._load_newest()
                last_success, cause = time.monotonic(), ""
            except Error as error:
                if not cause:
                    _logger.warning("cannot load the newest adapter yet: %s", error)
                cause = str(error)
                # Ahead of the rollout's own deadline, which knows only that no new version came.
                if time.monotonic() - last_success > self._config.server_timeout / 2:
                    self.failure = f"the replicas cannot load adapters from {objects_folder(self._config)}: {cause}"
        for name in self._loaded:
            self._unload(name)

    def _load_newest(self) -> None:
        newest = _core.find_manifest(self._bucket)
        if not newest or newest.kind != "adapter" or newest.name in self._loaded:
            return
        path = f"{objects_folder(self._config)}/{newest.name}/adapter"
        reply = self._router.post("/v1/load_lora_adapter", lora_name=newest.name, lora_path=path)
        # An earlier attempt may have succeeded unheard.
        if "already been loaded" not in reply.text:
            reply.expect_success()
        self._loaded.append(newest.name)
        if len(self._loaded) > self._config.max_staleness + 1:
            # The router answers when the adapter's last request has ended.
            threading.Thread(target=self._unload, args=[self._loaded.pop(0)], daemon=True).start()

    def _unload(self, name: str) -> None:
        with contextlib.suppress(Retryable):
            self._router.post("/v1/unload_lora_adapter", lora_name=name)
