from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Self

from noria import _core
from noria._core import BadInput
from noria.store.buckets import open_bucket
from noria.store.hub import model_folder
from noria.sync import tensors

if TYPE_CHECKING:
    import torch

_DEFAULTS = _core.WeightPublisherOptions()


class Publisher:
    """Publishes a model's weights to a bucket as lossless deltas. Use it from one thread at a time.

    The last version is kept in a scratch file in TMPDIR, to compare the next one with. A tensor on a GPU has a second
    copy there too, so that only its changes cross to the host.

    Args:
        bucket: A folder, or an s3:// or hf:// URL.
        base: The Hub id or folder of the model that training starts from. If the first weights published equal it,
            they are not uploaded. Its config and tokenizer files go into every anchor.
        dtype: Floating-point tensors are cast to this, one at a time. By default they are published as they are.
        keep_versions: The newest versions that pruning keeps. 0 keeps them all.
        anchor_interval: Versions between whole checkpoints. With 0, one comes when replaying would cost more.
        run_id: Give that of an earlier publisher to continue its run. Any other run in the bucket is refused.
    """

    def __init__(
        self,
        bucket: str | os.PathLike[str],
        *,
        base: str | os.PathLike[str] | None = None,
        dtype: torch.dtype | None = None,
        keep_versions: int = _DEFAULTS.keep_versions,
        anchor_interval: int = _DEFAULTS.anchor_interval,
        run_id: str | None = None,
    ) -> None:
        if min(keep_versions, anchor_interval) < 0:
            raise BadInput("keep_versions and anchor_interval must be 0 or more")
        self._bucket = open_bucket(os.fspath(bucket))
        self._dtype = dtype
        self._options = _core.WeightPublisherOptions()
        self._options.run_id = run_id or _core.random_id()
        self._options.keep_versions = keep_versions
        self._options.anchor_interval = anchor_interval
        if base is not None:
            self._options.base_folder = model_folder(os.fspath(base))
            self._options.base_model = os.path.abspath(base) if os.path.isdir(base) else os.fspath(base)
        self._native: _core.WeightPublisher | None = None
        self._layout: dict[str, tuple[int, str]] = {}
        self._on_device: dict[str, torch.Tensor] = {}
        self._version = 0

    def publish(self, named_tensors: tensors.NamedTensors) -> int:
        """Reads the tensors and returns their version, which is then encoded and uploaded in the background.

        The first call gives every tensor of the model, and is version 0 of a new run. A later call may leave out those
        that have not changed. When the bucket is slow, a version that is still waiting is merged into the next one.
        """
        if self._native is None:
            self._native = self._start(named_tensors)
            weakref.finalize(self, _flush_dropped, self._native)
            if self._native.inherited is None:
                return 0
            self._version = self._native.inherited
        else:
            self._native.begin_writes()
            for name, tensor in self._cast(named_tensors):
                self._write(self._native, name, tensor)
        self._native.publish(self._version + 1)
        self._version += 1
        return self._version

    def flush(self) -> None:
        """Waits until the last version is in the bucket, or raises what went wrong in the background."""
        if self._native is not None:
            self._native.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def _cast(self, named_tensors: tensors.NamedTensors) -> Iterator[tuple[str, torch.Tensor]]:
        for name, tensor in tensors.each_tensor(named_tensors):
            yield name, tensor.to(self._dtype) if self._dtype and tensor.is_floating_point() else tensor

    def _start(self, named_tensors: tensors.NamedTensors) -> _core.WeightPublisher:
        copy = _core.ScratchWeights()
        self._layout, self._on_device = {}, {}
        for name, tensor in self._cast(named_tensors):
            copy.add(tensors.to_raw(name, tensor))
            self._layout[name] = len(self._layout), tensors.describe(tensor)
            if not tensors.is_on_host(tensor):
                self._on_device[name] = tensors.bits(tensor).clone()
        if not self._layout:
            raise BadInput("there are no tensors to publish")
        return _core.WeightPublisher(self._bucket, copy.tensors(), self._options)

    def _write(self, native: _core.WeightPublisher, name: str, tensor: torch.Tensor) -> None:
        index, expected = self._layout.get(name, (-1, "absent"))
        if tensors.describe(tensor) != expected:
            raise BadInput(f"tensor {name} is {tensors.describe(tensor)}, but was {expected} when first published")
        # Taken out meanwhile, so that an interruption cannot leave it different from the copy on the host.
        previous = self._on_device.pop(name, None)
        current = tensors.bits(tensor)
        if previous is None or previous.device != current.device:
            native.write(index, tensors.host_bytes(current))
            previous = None if tensors.is_on_host(tensor) else current.clone()
        else:
            positions = (current != previous).nonzero().flatten()
            values = current[positions]
            native.write_at(index, positions.cpu().numpy(), tensors.host_bytes(values))
            previous[positions] = values
        if previous is not None:
            self._on_device[name] = previous


def _flush_dropped(native: _core.WeightPublisher) -> None:
    # The garbage collector may have interrupted the very upload that a flush waits for.
    if _core.is_call_thread():
        threading.Thread(target=native.flush, daemon=False).start()
    else:
        native.flush()
