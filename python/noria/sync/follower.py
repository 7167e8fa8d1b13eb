from __future__ import annotations

import os
import time
import weakref
from typing import TYPE_CHECKING, Any, Self

from noria import _core
from noria._core import BadInput, Retryable
from noria.store.buckets import open_bucket
from noria.store.hub import model_folder
from noria.sync import tensors
from noria.sync.part_follower import PartFollower
from noria.sync.peers import Peers

if TYPE_CHECKING:
    import torch

# Waits are cut into pieces of this length, between which Python can see Ctrl-C.
_WAIT_SLICE_S = 0.05
_Native = _core.WeightFollower | PartFollower


class Follower:
    """Keeps a model's tensors on the newest version in a bucket. Use it from one thread at a time.

    It fetches, decodes and verifies in the background, and writes to the tensors only inside `update`. Tensors on the
    host are patched in place. Those on a GPU have a copy in a scratch file in TMPDIR, and are sent only their changes.

    With DTensors or `Shard`s, every worker makes the same calls, and fetches and decodes only what it holds. None
    writes a version before all have verified their parts.

    Args:
        bucket: A folder, or an s3:// or hf:// URL. It may still be empty.
        base: The Hub id or folder of the run's base model. It is needed only if the tensors do not start as that
            model, while the run has no anchor yet.
        group: The torch.distributed group of the workers. By default the world, if there are DTensors or `Shard`s.
    """

    def __init__(
        self,
        bucket: str | os.PathLike[str],
        *,
        base: str | os.PathLike[str] | None = None,
        group: torch.distributed.ProcessGroup | None = None,
    ) -> None:
        self._bucket = open_bucket(os.fspath(bucket))
        self._base_folder = None if base is None else model_folder(os.fspath(base))
        self._group = group
        self._finalizer: weakref.finalize[..., Any] | None = None
        self.close()

    def update(
        self, named_tensors: tensors.NamedTensors, *, wait_for: int | None = None, timeout: float = 600.0
    ) -> int | None:
        """Writes the version that is ready, if any, and returns the one that the tensors hold: None before the first.

        Give the same tensors each time, and change them in no other way. With `wait_for`, it waits until they hold
        that version or a later one, and raises `Retryable` after `timeout` seconds. It raises `BadInput` if the bucket
        is for another model. A late or damaged version is logged and tried again, while the old one stays in place.
        """
        native = self._attach(tensors.Held(named_tensors))
        deadline = time.monotonic() + timeout
        self._commit(native, patience_s=0)
        while True:
            status = native if isinstance(native, PartFollower) else native.status()
            if status.incompatible:
                raise BadInput(status.error)
            if wait_for is None or (self._version is not None and self._version >= wait_for):
                return self._version
            if any(self._peers.gather(lambda: time.monotonic() >= deadline)):
                cause = status.error or "it has not been published"
                url = self._bucket.url
                raise Retryable(f"version {wait_for} did not arrive from {url} in {timeout:g} s: {cause}")
            self._commit(native, patience_s=_WAIT_SLICE_S)

    def close(self) -> None:
        """Stops following and lets go of the tensors."""
        if self._finalizer is not None:
            self._finalizer()
        self._native: _Native | None = None
        self._identities: dict[str, tuple[Any, ...]] = {}
        # For each tensor on a device: its position among all the tensors, its bits there, and their copy on the host.
        self._mirrored: list[tuple[int, torch.Tensor, torch.Tensor]] = []
        self._version: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _attach(self, held: tensors.Held) -> _Native:
        """Starts afresh when the tensors are not those of the last call, as after `model.to(...)`."""
        import torch

        shards = dict(held)
        model = {name: shard.local for name, shard in shards.items()}
        identities = {name: (*tensors.identity(shard.local), shard.offset) for name, shard in shards.items()}
        if self._native is not None and identities == self._identities:
            return self._native
        self.close()
        raw = []
        copy = _core.ScratchWeights()
        for name, tensor in model.items():
            if not tensor.is_contiguous():
                raise BadInput(f"tensor {name} is not contiguous, so it cannot be updated in place")
            if tensors.is_on_host(tensor):
                raw.append(tensors.to_raw(name, tensor))
            else:
                copy.add(tensors.to_raw(name, tensor))
        for mirror in copy.tensors():
            name, _, _, content = mirror
            if content.size > 0:
                target = tensors.bits(model[name])
                self._mirrored.append((len(raw), target, torch.from_numpy(content).view(target.dtype)))
            raw.append(mirror)
        has_peers = held.sharded or self._group is not None
        self._peers = Peers(self._group, alone=not has_peers)
        if has_peers:
            boxes = {name: tensors.to_part(name, shard)[3] for name, shard in shards.items()}
            self._native = PartFollower(self._bucket, raw, boxes, self._base_folder, self._peers)
            self._finalizer = weakref.finalize(self, self._native.close)
        else:
            self._native = _core.WeightFollower(self._bucket, raw, self._base_folder)
        self._identities = identities
        return self._native

    def _commit(self, native: _Native, patience_s: float) -> None:
        import torch

        try:
            commit = native.commit(patience_s, [index for index, _, _ in self._mirrored])
            if commit is None:
                return
            for (_, target, mirror), changed in zip(self._mirrored, commit.positions, strict=True):
                if changed is None:
                    target.copy_(mirror)
                elif changed.size > 0:
                    positions = torch.from_numpy(changed)
                    target[positions.to(target.device)] = mirror[positions].to(target.device)
            self._version = commit.version
        except BaseException:
            # The device may now differ from its copy. Starting afresh finds that out by the hash, and repairs it.
            self.close()
            raise
