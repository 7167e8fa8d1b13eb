"""The jobs that bring a version to one worker while it serves. The server starts them one at a time."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from noria.sync.held_shares import Changes, HeldShares, tensors_of
from noria.vllm.engine_weights import EngineWeights, layout_of, read_tensors


class Receiver:
    """Each `open_` method returns why the worker loads every weight, if it does, and each `prepare_` whether
    `weights.write` has anything to write."""

    def __init__(self, worker: Any) -> None:
        self.weights = EngineWeights(worker)
        self._shares: HeldShares | None = None
        # About the shares of the version that is prepared.
        self.figures: dict[str, int] = {}

    def open_mirror(self, path: str) -> str | None:
        self._mirror, self._shares, self.figures = path, None, {}
        self.weights.expect(layout_of(read_tensors(path)))
        return self.weights.reloads_because

    def prepare_from_mirror(self, changes_path: str | None) -> bool:
        """With no file of `Mirror.write_changes`, any weight may have changed."""
        if changes_path is None:
            return self.weights.prepare(None, self._mirrored)
        listed = torch.load(changes_path, mmap=True, weights_only=True)
        changes = [
            replace(whole, positions=sparse[0], values=sparse[1]) if (sparse := listed[whole.name]) else whole
            for whole in self._mirrored()
            if whole.name in listed
        ]
        return self.weights.prepare(changes, self._mirrored)

    def open_shares(self, bucket_url: str, version: int) -> str | None:
        self.weights.expect(tensors_of(bucket_url, version))
        self._shares = HeldShares(bucket_url, self.weights.base, self.weights.wanted())
        return self.weights.reloads_because

    def stage_shares(self, version: int) -> None:
        assert self._shares
        self._shares.stage(version)

    def prepare_from_shares(self, engine_equals_shares: bool) -> bool:
        assert self._shares
        changes = self._shares.commit()
        held = sum(box.values.nbytes for box in self._shares.held())
        self.figures = {"held_bytes": held, "fetched_bytes": self._shares.fetched}
        return self.weights.prepare(changes if engine_equals_shares else None, self._shares.held)

    def _mirrored(self) -> Iterator[Changes]:
        for name, tensor in read_tensors(self._mirror):
            yield Changes(name, tuple(tensor.shape), None, tensor, (0,) * tensor.ndim)
