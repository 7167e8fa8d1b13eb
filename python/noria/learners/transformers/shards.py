"""run/shards.h for FSDP2. The public methods are rank 0's, and have every rank do the private ones."""

import contextlib
import itertools
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from noria import _core
from noria.config.settings import Config
from noria.learners.replica_split import serving_split_of
from noria.learners.transformers.assembly import Parts
from noria.learners.transformers.optimizer import Optimizer
from noria.learners.transformers.own_weights import OwnWeights
from noria.learners.transformers.ranks import Ranks
from noria.learners.transformers.state_parts import StateParts, Stored
from noria.learners.transformers.tasks import Tasks
from noria.store.buckets import open_bucket
from noria.sync.run_publisher import RunPublisher

# A shared folder may show a new file this late.
_LISTING_LAG_S = 60


@dataclass(eq=False)
class HeldParts:
    """The ranks keep their parts while this object lives."""

    upload: Callable[[str, bool], list[Stored]]
    is_copy: bool


class Shards(_core.Shards):
    _bucket: _core.Bucket
    _publisher: RunPublisher

    def __init__(
        self, parts: Parts, optimizer: Optimizer, ranks: Ranks, config: Config, folder: Path, device: torch.device
    ) -> None:
        super().__init__()
        assert parts.full
        self._trainables, self._optimizer, self._ranks, self._folder = parts.trainables, optimizer, ranks, folder
        self._split, self._lag_s = serving_split_of(config, folder), min(_LISTING_LAG_S, config.ddp_timeout)
        self.weights, self._state = OwnWeights(parts.full, ranks), StateParts(optimizer, ranks)
        self._elements, _ = _core.weights_size(folder)
        self._numbers = itertools.count()
        self._held: weakref.WeakValueDictionary[int, HeldParts] = weakref.WeakValueDictionary()
        publishing = self._open, self._start, self._publish, self._encoded, self._flush, self.weights.gather_irregular
        saving = self._state.copy, self._upload, self._fetch, self._go_on
        self.tasks = Tasks(ranks, publishing + saving, device)

    def connect(self, bucket_url: str, options: _core.WeightPublisherOptions) -> None:
        self._options = options
        self.tasks.run(self._open, bucket_url, _holds_a_run(open_bucket(bucket_url)))
        self._gather_irregular()
        self.tasks.run(self._start, in_order=True)

    def publish(self, version: int) -> None:
        self._gather_irregular()
        self.tasks.run(self._publish, version)

    def published_size(self) -> dict[str, float]:
        size, changed = map(sum, zip(*self.tasks.run(self._encoded), strict=True))
        return {"sync/bytes": size, "sync/changed_weights": changed, "sync/density": changed / self._elements}

    def flush(self) -> None:
        # Rank 0 waits for the others' parts only once they are there, since it would wait long for a dead rank's.
        self.tasks.run(self._flush)
        self._publisher.flush()

    def disconnect(self) -> None:
        """Only on this rank, as the others may be dead. No version appears without rank 0."""
        with contextlib.suppress(AttributeError):
            del self._publisher

    def copy_state(self) -> HeldParts:
        number = next(self._numbers)
        is_copy = all(self.tasks.run(self._state.copy, number, set(self._held)))
        held = self._held[number] = HeldParts(lambda *place: self.tasks.run(self._upload, number, *place), is_copy)
        return held

    def restore(self, steps: int, bucket_url: str, folder: str, parts: Sequence[Stored]) -> None:
        self.tasks.run(self._fetch, bucket_url, folder, parts)
        self.tasks.run(self._go_on, steps, in_order=True)

    def _gather_irregular(self) -> None:
        if self.weights.has_irregular:
            self.tasks.run(self.weights.gather_irregular, in_order=True)

    def _open(self, url: str, holds_a_run: bool) -> None:
        self._bucket, deadline = open_bucket(url), time.monotonic() + self._lag_s
        while holds_a_run and not _holds_a_run(self._bucket):
            if time.monotonic() > deadline:
                raise _core.BadInput(
                    f"{url} is not the folder that rank 0 sees; give a bucket that every rank can reach"
                )
            time.sleep(0.5)
        if self._ranks.rank > 0:
            self._options = _core.WeightPublisherOptions()
            self._options.base_folder = self._folder
        assert self._ranks.group
        self._publisher = RunPublisher(url, self._options, self._split, self._ranks.group)

    def _start(self) -> None:
        self._publisher.start(itertools.chain(self.weights.trained(), self.weights.untrained()))

    def _publish(self, version: int) -> None:
        self._publisher.publish(self.weights.trained(), version, self._optimizer.steps)

    def _encoded(self) -> tuple[int, int]:
        return self._publisher.encoded()

    def _flush(self) -> None:
        if self._ranks.rank > 0:
            self._publisher.flush()

    def _upload(self, number: int, folder: str, read_back: bool) -> Stored:
        return self._state.upload(number, self._bucket, folder, read_back)

    def _fetch(self, url: str, folder: str, parts: Sequence[Stored]) -> None:
        self._state.fetch(open_bucket(url), folder, parts)

    def _go_on(self, steps: int) -> None:
        self._state.share(steps)
        self._trainables.refresh()
        self.weights.forget_gathered()


def _holds_a_run(bucket: _core.Bucket) -> bool:
    return _core.Lease.settings_of(bucket) is not None
