"""How the workers of one replica, each with a part of the model, move from version to version together."""

from __future__ import annotations

import logging
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path

from noria import _core
from noria.sync import tensors
from noria.sync.peers import Peers

_log = logging.getLogger(__name__)
_LONGEST_PAUSE_S = 1.0


@dataclass(frozen=True)
class _Report:
    newest: int = -1
    # What this worker has been told to stage, and the name of that version once it has.
    target: int = -1
    staged: str = ""
    error: str = ""
    incompatible: bool = False


class _Stager:
    """Looks for versions, and stages the one that it is told to, on a thread of its own."""

    def __init__(self, native: _core.ShardFollower, bucket: _core.Bucket) -> None:
        self._native, self._bucket = native, bucket
        self._changed = threading.Condition()
        self._closed = False
        self.report = _Report()
        self._thread = threading.Thread(target=self._work, name="noria-stager", daemon=True)
        self._thread.start()

    def aim_at(self, version: int) -> _Report:
        with self._changed:
            self.report = _Report(self.report.newest, version)
            self._changed.notify_all()
            return self.report

    def wait_for_change(self, seen: _Report, patience_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.report != seen, patience_s)

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._native.stop()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _work(self) -> None:
        while not self._closed:
            began = time.monotonic()
            report, pause = self._step(self.report)
            with self._changed:
                if report.target == self.report.target:
                    if report.error and report.error != self.report.error and not self._closed:
                        _log.warning("staying on the last version: %s", report.error)
                    self.report = report
                    self._changed.notify_all()
                    # A large object that stays broken must not keep the link and the cores busy.
                    pause = max(pause or 0, 4 * (time.monotonic() - began)) if report.error else pause
                    self._changed.wait_for(lambda: self._closed or self.report is not report, pause)  # noqa: B023

    def _step(self, report: _Report) -> tuple[_Report, float | None]:
        """Returns the pause before the next too. A staged version is left alone, since it may be committed."""
        if report.staged:
            return report, None
        try:
            if report.target < 0 or report.error:
                newest = self._native.newest()
                report = replace(report, newest=-1 if newest is None else newest)
            if report.target < 0:
                return replace(report, error="", incompatible=False), self._bucket.poll_interval_s
            return _Report(report.newest, report.target, self._native.stage(report.target)[0]), None
        except Exception as error:
            return replace(report, error=str(error), incompatible=isinstance(error, _core.BadInput)), _LONGEST_PAUSE_S


@dataclass(frozen=True)
class Commit:
    version: int
    positions: list[tensors.Positions | None]


class PartFollower:
    """As the core's `WeightFollower`, but every peer makes each call."""

    def __init__(
        self,
        bucket: _core.Bucket,
        raw: list[tensors.RawTensor],
        boxes: dict[str, tuple[list[int], list[int]]],
        base_folder: Path | None,
        peers: Peers,
    ) -> None:
        self._native = _core.ShardFollower(bucket, base_folder)
        self._native.hold(raw, boxes)
        self._peers = peers
        self._stager = _Stager(self._native, bucket)
        self._version = -1
        self._seen = _Report()
        # As of the last commit(), and the same on every peer.
        self.error = ""
        self.incompatible = False

    def commit(self, patience_s: float, mirrored: list[int]) -> Commit | None:
        """Commits a version once every peer has verified its part of it."""
        # One that has staged waits in the gathering, for those that are at work.
        if patience_s > 0 and not self._stager.report.staged:
            self._stager.wait_for_change(self._seen, _LONGEST_PAUSE_S if self._seen.target >= 0 else patience_s)
        self._seen = self._stager.report
        reports = self._peers.gather(lambda: self._seen)
        failed = [(rank, report) for rank, report in enumerate(reports) if report.error]
        self.incompatible = any(report.incompatible for report in reports)
        self.error = "; ".join(f"worker {rank}: {report.error}" for rank, report in failed[:3])
        target, newest = self._seen.target, max(report.newest for report in reports)
        if all(report.staged for report in reports):
            if len({report.staged for report in reports}) > 1:
                raise _core.BadInput(f"the workers have staged version {target} of different runs")
            commit = Commit(target, [self._native.positions(index) for index in mirrored])
            self._native.commit()
            self._version = target
            self._seen = self._stager.aim_at(newest if newest > target else -1)
            return commit
        # A version that some worker cannot get is given up for a newer one.
        if newest > max(target, self._version) and (target < 0 or failed):
            self._seen = self._stager.aim_at(newest)
        return None

    def close(self) -> None:
        self._stager.close()
