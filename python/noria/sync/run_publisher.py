"""The publisher of one of a training run's ranks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from noria import _core
from noria.sync import tensors
from noria.sync.publisher import Publisher

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from noria.sync.shards import ServingSplit


class RunPublisher(Publisher):
    """It has the run's own options, with the fencing that they carry. When it is dropped it waits for no upload."""

    def __init__(
        self, bucket: str, options: _core.WeightPublisherOptions, split: ServingSplit | None, group: ProcessGroup
    ) -> None:
        super().__init__(bucket, serving_split=split, group=group)
        self._options = options

    def start(self, named_tensors: tensors.NamedTensors) -> None:
        """Every rank calls it first, with all that it holds. In an empty bucket that becomes version 0."""
        self._native = self._start(tensors.Held(named_tensors))

    def encoded(self) -> tuple[int, int]:
        """The bytes and the changed weights in this rank's part of the last version."""
        assert self._native
        encoded = self._native.encoded()
        return encoded.bytes, encoded.changed
