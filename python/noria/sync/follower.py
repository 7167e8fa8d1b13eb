from __future__ import annotations

import os
import time
from typing import TYPE_CHECKING, Any, Self

from noria import _core
from noria._core import BadInput, Retryable
from noria.store.buckets import open_bucket
from noria.store.hub import model_folder
from noria.sync import tensors

if TYPE_CHECKING:
    import torch

# Waits are cut into pieces of this length, between which Python can see Ctrl-C.
_WAIT_SLICE_S = 0.05


class Follower:
    """Keeps a model's tensors on the newest version in a bucket. Use it from one thread at a time.

    It fetches, decodes and verifies in the background, and writes to the tensors only inside `update`. Tensors on the
    host are patched in place. Those on a GPU have a copy in a scratch file in TMPDIR, and are sent only their changes.

    Args:
        bucket: A folder, or an s3:// or hf:// URL. It may still be empty.
        base: The Hub id or folder of the run's base model. It is needed only if the tensors do not start as that
            model, while the run has no anchor yet.
    """

    def __init__(self, bucket: str | os.PathLike[str], *, base: str | os.PathLike[str] | None = None) -> None:
        self._bucket = open_bucket(os.fspath(bucket))
        self._base_folder = None if base is None else model_folder(os.fspath(base))
        self.close()

    def update(
        self, named_tensors: tensors.NamedTensors, *, wait_for: int | None = None, timeout: float = 600.0
    ) -> int | None:
        """Writes the version that is ready, if any, and returns the one that the tensors hold: None before the first.

        Give the same tensors each time, and change them in no other way. With `wait_for`, it waits until they hold
        that version or a later one, and raises `Retryable` after `timeout` seconds. It raises `BadInput` if the bucket
        is for another model. A late or damaged version is logged and tried again, while the old one stays in place.
        """
        native = self._attach(dict(tensors.each_tensor(named_tensors)))
        deadline = time.monotonic() + timeout
        self._commit(native, patience_s=0)
        while True:
            status = native.status()
            if status.incompatible:
                raise BadInput(status.error)
            if wait_for is None or (self._version is not None and self._version >= wait_for):
                return self._version
            if time.monotonic() >= deadline:
                cause = status.error or "it has not been published"
                url = self._bucket.url
                raise Retryable(f"version {wait_for} did not arrive from {url} in {timeout:g} s: {cause}")
            self._commit(native, patience_s=_WAIT_SLICE_S)

    def close(self) -> None:
        """Stops following and lets go of the tensors."""
        self._native: _core.WeightFollower | None = None
        self._identities: dict[str, tuple[Any, ...]] = {}
        # For each tensor on a device: its position among all the tensors, its bits there, and their copy on the host.
        self._mirrored: list[tuple[int, torch.Tensor, torch.Tensor]] = []
        self._version: int | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _attach(self, model: dict[str, torch.Tensor]) -> _core.WeightFollower:
        """Starts afresh when the tensors are not those of the last call, as after `model.to(...)`."""
        import torch

        identities = {name: tensors.identity(tensor) for name, tensor in model.items()}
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
        self._native = _core.WeightFollower(self._bucket, raw, self._base_folder)
        self._identities = identities
        return self._native

    def _commit(self, native: _core.WeightFollower, patience_s: float) -> None:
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
