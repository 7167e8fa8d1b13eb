"""Follows a sharded bucket on behalf of workers that fetch their own shares. It reads nothing but manifests."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from noria import _core
from noria._core import BadInput, Error
from noria.sync.held_shares import newest

_logger = logging.getLogger("vllm.noria")

_LONGEST_BACKOFF_S = 5


class ShareFollower:
    """`follow` runs on one thread, and the other methods on any."""

    def __init__(self, bucket: _core.Bucket, take: Callable[[int, bool], None]) -> None:
        """`take(version, is_new_run)` returns once the version is served, or raises with the old one in place."""
        self._bucket, self._take = bucket, take
        self._listing = _core.ShardFollower(bucket, None)
        self._woken, self._is_closed = threading.Event(), False
        self._status: dict[str, Any] = {"version": 0, "name": "", "newest": 0, "failures": 0}
        self._status |= {"error": "", "incompatible": False}

    def status(self) -> dict[str, Any]:
        return self._status

    def nudge(self, _version: int) -> None:
        self._woken.set()

    def close(self) -> None:
        self._is_closed = True
        self._woken.set()

    def follow(self) -> None:
        """Returns when it is closed, or when the run goes on without shards."""
        backoff_s = 0.0
        while not self._is_closed:
            started = time.monotonic()
            try:
                if not self._advance():
                    return
                backoff_s, wait_s = 0.0, self._bucket.poll_interval_s
            except (Error, OSError) as error:
                self._report(error)
                backoff_s = min(max(2 * backoff_s, self._bucket.poll_interval_s), _LONGEST_BACKOFF_S)
                # A large version that stays broken must not keep the workers' links and cores busy.
                wait_s = max(backoff_s, 4 * (time.monotonic() - started))
            if self._woken.wait(wait_s):
                self._woken.clear()

    def _advance(self) -> bool:
        served = self._status
        # A run that ended before its first step gives its bucket to the next, which only the name can show.
        is_at_start = served["version"] == 0
        if (is_at_start or (self._listing.newest() or 0) > served["version"]) and (found := newest(self._bucket)):
            version, name, is_sharded = found
            if name != served["name"] and version >= served["version"]:
                if not is_sharded:
                    return False
                self._status = served | {"newest": version}
                self._take(version, is_at_start and (version == 0 or not served["name"] or served["incompatible"]))
                self._status = self._status | {"version": version, "name": name}
        self._status = self._status | {"error": "", "incompatible": False}
        return True

    def _report(self, error: Exception) -> None:
        if str(error) != self._status["error"] and not self._is_closed:
            _logger.warning("Still serving version %d: %s", self._status["version"], error)
        problem = {"error": str(error), "incompatible": isinstance(error, BadInput)}
        self._status = self._status | problem | {"failures": self._status["failures"] + 1}
