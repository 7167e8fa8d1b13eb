"""Replicas given by URL. None gets a request before it has passed the checks, however late or often it comes up."""

import contextlib
import glob
import logging
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from noria import _core
from noria._core import BadInput, Error, Retryable
from noria.config.settings import Config
from noria.config.urls import replica_url
from noria.fleet.calls import Endpoint, Reply, upstream
from noria.fleet.checks import VERSION_NAME, complaints
from noria.store.buckets import open_bucket
from noria.store.hub import ModelFiles

_logger = logging.getLogger("noria")

_RETRY_S = 0.5
# No server restarts between two looks at its health, or within the time that one may take.
_HEALTH_S = 1
_HEALTH_TIMEOUT_S = 5
# How long the start waits, once one replica has passed, for the first word from the others.
_GRACE_S = 10


@dataclass
class _Replica:
    url: str
    # What stands in its way: None before the first look, and after it has passed.
    obstacle: Error | None = None
    passed: bool = False
    follows: bool = False
    context: int = 0


class RemoteReplicas:
    def __init__(self, config: Config, model: ModelFiles, urls: list[str]) -> None:
        self._config, self._model = config, model
        self._bucket = open_bucket(config.bucket_url)
        self._replicas = [_Replica(url) for url in dict.fromkeys(map(replica_url, urls))]
        self._router: Endpoint | None = None
        self._routed: list[str] = []
        self._closed = threading.Event()
        self.follow_the_bucket = False
        # The shortest among those that the run starts with.
        self.context = 0

    def wait_for_some(self, deadline: float) -> None:
        """Raises BadInput for a replica that is up with the wrong settings, and Error if none is ready in time."""
        for replica in self._replicas:
            threading.Thread(target=self._watch, args=[replica], daemon=True).start()
        while time.monotonic() < deadline:
            for replica in self._replicas:
                if isinstance(replica.obstacle, BadInput):
                    raise replica.obstacle
            if any(replica.passed for replica in self._replicas):
                deadline = min(deadline, time.monotonic() + _GRACE_S)
                if all(replica.passed or replica.obstacle for replica in self._replicas):
                    break
            time.sleep(0.02)
        passed = [replica for replica in self._replicas if replica.passed]
        waiting = [str(r.obstacle or f"no answer from {r.url}") for r in self._replicas if r not in passed]
        if not passed:
            raise Error(f"no replica was ready within server_timeout: {'; '.join(waiting)}")
        self.follow_the_bucket = passed[0].follows
        self.context = min(replica.context for replica in passed)
        for replica in passed:
            self._check_alike(replica)
        self._routed = [replica.url for replica in passed]
        for cause in waiting:
            _logger.warning("starting without a replica, which joins when it is ready: %s", cause)

    def router_flags(self) -> list[str]:
        """For the replicas that have passed so far. The router sends its token only where it is told at its start."""
        sites = (urlsplit(replica.url)._replace(path="").geturl() for replica in self._replicas)
        allowed = (f"--allow-upstream={glob.escape(site)}" for site in sites)
        return [*(f"--upstream={url}" for url in self._routed), *allowed]

    def keep_up_to_date(self, router: Endpoint) -> None:
        """From now on a replica leaves this router when it goes down, and joins it when it has passed."""
        self._router = router

    def refusal_of_all(self) -> str | None:
        """Why none can be used, if all are up with the wrong settings."""
        refusals = [str(obstacle) for r in self._replicas if isinstance(obstacle := r.obstacle, BadInput)]
        return "; ".join(refusals) if len(refusals) == len(self._replicas) else None

    def close(self) -> None:
        self._closed.set()

    def _watch(self, replica: _Replica) -> None:
        while True:
            try:
                _expect_health(replica.url)
                if not replica.passed:
                    replica.follows, replica.context = self._inspect(replica.url)
                if self._router and replica.url not in self._routed:
                    self._check_alike(replica)
                    if not replica.follows:
                        _unload_versions(replica.url)
                    self._router.post("/proxy/upstreams", url=replica.url).expect_success()
                    self._routed.append(replica.url)
                replica.passed, replica.obstacle = True, None
            except Error as error:
                if self._closed.is_set():
                    return
                if self._router and isinstance(error, BadInput) and str(error) != str(replica.obstacle):
                    _logger.warning("%s", error)
                replica.passed, replica.obstacle = False, error
                self._withdraw(replica)
            if self._closed.wait(_HEALTH_S if replica.passed else _RETRY_S):
                return

    def _withdraw(self, replica: _Replica) -> None:
        """The router would take it back by itself, whatever flags it was started with this time."""
        if self._router and replica.url in self._routed:
            with contextlib.suppress(Retryable):
                self._router.delete("/proxy/upstreams", url=replica.url)
                self._routed.remove(replica.url)
                _logger.warning("going on without a replica, until it is ready again: %s", replica.obstacle)

    def _check_alike(self, replica: _Replica) -> None:
        if replica.follows != self.follow_the_bucket:
            raise BadInput(f"cannot use {replica.url}: either every replica must follow the bucket, or none")
        if replica.context < self.context:
            raise BadInput(
                f"cannot use {replica.url}: its context of {replica.context} tokens is shorter than the one that the "
                f"run's prompts were chosen for: use --max-model-len {self.context}"
            )

    def _inspect(self, url: str) -> tuple[bool, int]:
        """Returns whether it follows the bucket, and its context."""
        server = upstream(url)
        listing = self._authorized(url, server.get("/v1/models")).json()
        reply = self._authorized(url, server.get("/server_info?config_format=json"))
        if reply.status == 404:
            raise BadInput(f"cannot use {url}: it does not show its settings: set VLLM_SERVER_DEV_MODE=1 for it")
        if reply.status == 500:
            raise BadInput(f"cannot use {url}: its /server_info fails, as vLLM's does if its environment lacks pip")
        info = reply.json()
        try:
            if found := complaints(self._config, self._model, listing["data"], info):
                raise BadInput(f"cannot use {url}: {'; '.join(found)}")
            # Its settings do not show this. An empty request is refused either way.
            if self._config.truncates and server.post("/inference/v1/generate").status in (403, 404):
                raise BadInput(f"cannot use {url}: the route that returns candidates is off: add --enable-scale-out")
            if follower := info.get("follower"):
                self._check_run(url, follower)
            return bool(follower), int(info["vllm_config"]["model_config"]["max_model_len"])
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise BadInput(f"cannot use {url}: it does not describe itself as vLLM does ({error!r})") from None

    def _authorized(self, url: str, reply: Reply) -> Reply:
        if not reply.is_denial:
            return reply
        # Once the run is under way, its credentials are known to be good.
        kind = Retryable if self._router and reply.is_gateways_denial else BadInput
        raise kind(
            f"cannot use {url}: it answered {reply.status}: set NORIA_UPSTREAM_TOKEN to its key, or to its gateway's "
            "and NORIA_UPSTREAM_KEY to its own"
        )

    def _check_run(self, url: str, follower: Mapping[str, Any]) -> None:
        """By a version's name, which is unique to its run: one bucket can have a different URL on each machine."""
        advice = f"restart it with --bucket {self._config.bucket_url}"
        if follower.get("incompatible"):
            raise BadInput(f"cannot use {url}: {follower['error']}: {advice}")
        if not follower["name"]:
            cause = follower["error"] or f"if it follows another bucket, {advice}"
            raise Retryable(f"{url} has no version of this run yet: {cause}")
        ours = _core.find_manifest(self._bucket, follower["version"])
        if ours and ours.name == follower["name"]:
            return
        newest = _core.find_manifest(self._bucket)
        if follower["version"] == 0:
            # It may hold the start of a run that was discarded, and then takes this one's.
            upstream(url).post("/noria/nudge", version=0)
        if follower["version"] == 0 or (not ours and (not newest or newest.version > follower["version"])):
            raise Retryable(f"{url} serves {follower['name']}, which this run's bucket lacks: if that lasts, {advice}")
        raise BadInput(f"cannot use {url}: it serves {follower['name']}, a version of another run: {advice}")


def _expect_health(url: str) -> None:
    reply = upstream(url, _HEALTH_TIMEOUT_S).get("/health")
    if reply.status >= 500:
        reply.expect_success()


def _unload_versions(url: str) -> None:
    """The router gives it those that are still wanted, and does not know of the others."""
    server = upstream(url)
    for card in server.get("/v1/models").json()["data"]:
        if VERSION_NAME.fullmatch(card["id"]):
            server.post("/v1/unload_lora_adapter", lora_name=card["id"])
