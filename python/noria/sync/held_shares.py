"""A sharded run, for a serving worker whose weights are in a layout of its own."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from noria import _core
from noria.store.buckets import open_bucket
from noria.sync import tensors

if TYPE_CHECKING:
    from torch import Tensor, dtype

Wanted = Mapping[str, tuple[Sequence[int], Sequence[int]] | None]


@dataclass(frozen=True)
class Changes:
    """New values in a tensor of this whole `shape`, which may reach past the box that was asked for.

    `positions` are flat and rising, in the whole tensor. If they are None, `values` is all of the box at `offset`, and
    is valid until the next commit.
    """

    name: str
    shape: tuple[int, ...]
    positions: Tensor | None
    values: Tensor
    offset: tuple[int, ...]


def newest(bucket: _core.Bucket) -> tuple[int, str, bool] | None:
    """The newest version, its name, and whether it is sharded."""
    manifest = _core.find_manifest(bucket)
    return (manifest.version, manifest.name, manifest.is_sharded) if manifest else None


def tensors_of(bucket: str | os.PathLike[str], version: int) -> dict[str, tuple[Sequence[int], dtype]]:
    """The shape and type of each tensor of a sharded version."""
    parts = _core.ShardFollower(open_bucket(os.fspath(bucket)), None).covering(version, None)
    return {name: (shape, tensors.torch_dtype(kind)) for name, kind, shape, _ in parts}


class HeldShares:
    """Keeps the shares that overlap the wanted boxes in a scratch file. Use it from one thread at a time.

    `wanted` has an offset and a size for each name, or None for the whole tensor. If it is None, all is held. The first
    changes are relative to the weights in `base_folder`. After that, `name` and `fetched` describe what is staged.
    """

    def __init__(
        self, bucket: str | os.PathLike[str], base_folder: str | os.PathLike[str] | None, wanted: Wanted | None
    ) -> None:
        self._base_folder = None if base_folder is None else Path(base_folder)
        self._native = _core.ShardFollower(open_bucket(os.fspath(bucket)), self._base_folder)
        self._wanted = None if wanted is None else dict(wanted)
        self._parts: list[tensors.Part] = []
        self._copies: list[tensors.RawTensor] = []
        # Those whose copy is not what the last commit has left with the caller.
        self._unknown: set[str] = set()
        self._has_committed = False
        self.name = ""
        self.fetched = 0

    def stage(self, version: int) -> None:
        """Fetches, decodes and verifies a version. Raises `BadInput` if no later try can succeed."""
        if self._parts:
            try:
                self.name, self.fetched = self._native.stage(version)
                return
            except _core.BadInput:
                # A resumed trainer may have been given another split.
                if self._native.covering(version, self._wanted) == self._parts:
                    raise
        self._hold(self._native.covering(version, self._wanted))
        self.name, self.fetched = self._native.stage(version)

    def commit(self) -> list[Changes]:
        import torch

        changed = [self._native.positions(index) for index in range(len(self._parts))]
        self._native.commit()
        changes = []
        for (name, kind, shape, (offset, size)), copy, local in zip(self._parts, self._copies, changed, strict=True):
            values = torch.from_numpy(copy[3]).view(tensors.torch_dtype(kind))
            if local is None or name in self._unknown:
                changes.append(Changes(name, tuple(shape), None, values.view(size), tuple(offset)))
            elif local.size > 0:
                rest = torch.from_numpy(local)
                picked = tensors.bits(values)[rest].view(values.dtype)
                changes.append(Changes(name, tuple(shape), _in_whole(rest, shape, offset, size), picked, tuple(offset)))
        self._unknown.clear()
        self._has_committed = True
        return changes

    def held(self) -> Iterator[Changes]:
        """Every box, as the last commit has left it."""
        import torch

        for (name, kind, shape, (offset, size)), copy in zip(self._parts, self._copies, strict=True):
            values = torch.from_numpy(copy[3]).view(tensors.torch_dtype(kind)).view(size)
            yield Changes(name, tuple(shape), None, values, tuple(offset))

    def stop(self) -> None:
        """Makes a `stage` on another thread give up on the network."""
        self._native.stop()

    def _hold(self, parts: list[tensors.Part]) -> None:
        copy = _core.ScratchWeights()
        absent = _core.copy_parts(self._base_folder, parts, copy)
        self._copies = copy.tensors()
        self._native.hold(self._copies, {name: box for name, _, _, box in parts})
        self._parts = parts
        self._unknown = {part[0] for part in parts} if self._has_committed else set(absent)


def _in_whole(positions: Tensor, shape: list[int], offset: list[int], size: list[int]) -> Tensor:
    """Flat positions in a box, as flat positions in its tensor."""
    moved, stride, own_stride = positions.clone(), 1, 1
    for extent, start, own_extent in zip(shape[::-1], offset[::-1], size[::-1], strict=True):
        moved += start * stride
        own_stride *= own_extent
        if own_extent != extent:
            moved += positions // own_stride * ((extent - own_extent) * stride)
        stride *= extent
    return moved
