from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Literal, Self

from noria import _core
from noria._core import BadInput
from noria.store.buckets import open_bucket
from noria.store.hub import model_folder
from noria.sync import tensors
from noria.sync.fp8 import Fp8Quantizer
from noria.sync.fp8_model import as_single_experts, tensor_names
from noria.sync.peers import Peers
from noria.sync.shards import ServingSplit, Shard

if TYPE_CHECKING:
    import torch

_DEFAULTS = _core.WeightPublisherOptions()
_Native = _core.WeightPublisher | _core.ShardPublisher


class Publisher:
    """Publishes a model's weights to a bucket as lossless deltas. Use it from one thread at a time.

    The last version is kept in a scratch file in TMPDIR, to compare the next one with. A tensor on a GPU has a second
    copy there too, so that only its changes cross to the host.

    With DTensors or `Shard`s, every rank makes the same calls, and codes and uploads only what it holds. The ranks talk
    to each other in the first call, and after that meet only in the bucket.

    Args:
        bucket: A folder, or an s3:// or hf:// URL.
        base: The Hub id or folder of the model that training starts from. If the first weights published equal it,
            they are not uploaded. Its config and tokenizer files go into every anchor.
        dtype: Floating-point tensors are cast to this, one at a time. By default they are published as they are.
        keep_versions: The newest versions that pruning keeps. 0 keeps them all.
        anchor_interval: Versions between whole checkpoints. With 0, one comes when replaying would cost more.
        run_id: Give that of an earlier publisher to continue its run. Any other run in the bucket is refused.
        serving_split: From a tensor's name and shape to the `Cut` by which serving workers hold it, or None if all do.
        group: The torch.distributed group of the ranks. By default it is the world, if there are DTensors or `Shard`s.
        quantization: With "fp8", linear layers are published as block FP8; see docs/fp8.md.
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
        serving_split: ServingSplit | None = None,
        group: torch.distributed.ProcessGroup | None = None,
        quantization: Literal["fp8"] | None = None,
    ) -> None:
        if quantization not in (None, "fp8"):
            raise BadInput(f"quantization must be 'fp8' or None, and is {quantization!r}")
        if min(keep_versions, anchor_interval) < 0:
            raise BadInput("keep_versions and anchor_interval must be 0 or more")
        self._bucket = open_bucket(os.fspath(bucket))
        self._dtype = dtype
        self._serving_split = serving_split
        self._group = group
        self._quantizer = Fp8Quantizer() if quantization else None
        self._options = _core.WeightPublisherOptions()
        self._options.run_id = run_id or _core.random_id()
        self._options.keep_versions = keep_versions
        self._options.anchor_interval = anchor_interval
        self._base_folder = None
        if base is not None:
            self._options.base_folder = self._base_folder = model_folder(os.fspath(base))
            self._options.base_model = os.path.abspath(base) if os.path.isdir(base) else os.fspath(base)
        self._base_names = tensor_names(self._base_folder) if quantization and self._base_folder else set()
        self._native: _Native | None = None
        self._layout: dict[str, tuple[int, tensors.Part]] = {}
        self._on_device: dict[str, torch.Tensor] = {}
        self._version = 0

    def publish(self, named_tensors: tensors.NamedTensors, version: int | None = None, step: int | None = None) -> int:
        """Reads the tensors and returns their version, which is then encoded and uploaded in the background.

        The first call gives every tensor of the model, and is version 0 of a new run. A later call may leave out those
        that have not changed. When the bucket is slow, an unsharded version that is still waiting is merged into the
        next one. `version` is by default the next number, and `step` goes into its manifest.
        """
        if step is not None and step < 0:
            raise BadInput(f"the step is {step}, and must be 0 or more")
        held = tensors.Held(named_tensors)
        if self._native is None:
            self._native = self._start(held)
            weakref.finalize(self, _flush_dropped, self._native)
            if self._native.inherited is None and not version:
                return 0
            self._version = self._native.inherited or 0
        else:
            self._native.begin_writes()
            for name, shard in self._converted(held):
                self._write(self._native, name, shard)
        version = self._version + 1 if version is None else version
        self._native.publish(version, step)
        self._version = version
        return version

    @property
    def published(self) -> int | None:
        """The newest version in the bucket. Of several ranks, only the first knows it."""
        return None if self._native is None or self._native.published < 0 else self._native.published

    def flush(self) -> None:
        """Waits until the last version is in the bucket, or raises what went wrong in the background."""
        if self._native is not None:
            self._native.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def _peers(self, held: tensors.Held) -> Peers:
        """Known once `held` has been read."""
        return Peers(self._group, alone=not held.sharded and self._group is None)

    def _converted(self, held: tensors.Held) -> Iterator[tuple[str, Shard]]:
        cast = self._cast(held)
        if self._quantizer is None:
            return cast
        if self._base_folder:
            cast = as_single_experts(cast, self._base_names)
        return self._quantizer.convert(cast, lambda: self._peers(held), is_first=self._native is None)

    def _cast(self, held: tensors.Held) -> Iterator[tuple[str, Shard]]:
        for name, shard in held:
            casts = self._dtype and shard.local.is_floating_point()
            yield name, replace(shard, local=shard.local.to(self._dtype)) if casts else shard

    def _start(self, held: tensors.Held) -> _Native:
        copy = _core.ScratchWeights()
        self._layout, self._on_device = {}, {}
        for name, shard in self._converted(held):
            copy.add(tensors.to_raw(name, shard.local))
            self._layout[name] = len(self._layout), tensors.to_part(name, shard)
            if not tensors.is_on_host(shard.local):
                self._on_device[name] = tensors.bits(shard.local).clone()
        if self._quantizer and self._base_folder:
            with self._quantizer.base_like(self._base_folder) as self._options.base_folder:
                return self._open(copy, held)
        return self._open(copy, held)

    def _open(self, copy: _core.ScratchWeights, held: tensors.Held) -> _Native:
        if held.sharded or self._group is not None or self._serving_split:
            return self._start_sharded(copy, self._peers(held))
        if not self._layout:
            raise BadInput("there are no tensors to publish")
        return _core.WeightPublisher(self._bucket, copy.tensors(), self._options)

    def _start_sharded(self, copy: _core.ScratchWeights, peers: Peers) -> _core.ShardPublisher:
        ranks = peers.gather(lambda: [part for _, part in self._layout.values()])
        shapes = {name: tuple(shape) for parts in ranks for name, _, shape, _ in parts}
        if not shapes:
            raise BadInput("there are no tensors to publish")
        made = []

        def greet() -> str:
            cuts = {}
            for name, shape in shapes.items():
                if cut := self._serving_split and self._serving_split(name, shape):
                    cuts[name] = cut.checked(name, shape)
            made.append(_core.ShardPublisher(self._bucket, ranks, cuts, peers.rank, copy.tensors(), self._options))
            return made[0].greeting()

        greetings = peers.gather(greet)
        made[0].start(greetings)
        return made[0]

    def _write(self, native: _Native, name: str, shard: Shard) -> None:
        index, first = self._layout.get(name, (-1, None))
        if (part := tensors.to_part(name, shard)) != first:
            was = tensors.describe(first) if first else "absent"
            raise BadInput(f"tensor {name} is {tensors.describe(part)}, but was {was} when first published")
        tensor = shard.local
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


def _flush_dropped(native: _Native) -> None:
    # The garbage collector may have interrupted the very upload that a flush waits for.
    if _core.is_call_thread():
        threading.Thread(target=native.flush, daemon=False).start()
    else:
        native.flush()
