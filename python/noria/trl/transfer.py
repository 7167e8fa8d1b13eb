from __future__ import annotations

import contextlib
import dataclasses
import os
import statistics
import time
from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from noria import _core
from noria._core import Error, Retryable
from noria.fleet.calls import Endpoint
from noria.store.hub import model_folder
from noria.sync import Publisher, tensors
from noria.sync.shards import Shard, as_shard, is_sharded

if TYPE_CHECKING:
    import torch

_POLL_S = 0.05


class WeightTransfer:
    """A `weight_transfer` that publishes deltas. Make it on every rank.

    Args:
        bucket: What the replicas follow.
        server_url: The router, or the only replica, as in `vllm_server_base_url`.
        base: The Hub id or folder of the model that the replicas started with.
        dtype: Floating-point tensors are cast to this. By default each gets the type that it has in the base's files.
        timeout: Seconds that the replicas may take to come up, or to serve a version once it is in the bucket.
        **publishing: `keep_versions`, `anchor_interval`, `run_id` and `serving_split`, as for `noria.Publisher`.
    """

    def __init__(
        self,
        bucket: str | os.PathLike[str],
        server_url: str,
        *,
        base: str | os.PathLike[str],
        dtype: torch.dtype | None = None,
        timeout: float = 1800.0,
        **publishing: Any,
    ) -> None:
        self._bucket, self._base, self._dtype, self._publishing = bucket, base, dtype, publishing
        self._server = Endpoint(server_url, timeout_s=timeout)
        self._publisher: Publisher | None = None
        self._paused = False
        # TRL labels new rollouts with the next version as soon as pause() returns, so none may start before resume().
        self._pauses_generation = True

    def init_weight_transfer(self) -> None:
        self._open()
        deadline = time.monotonic() + self._server.timeout_s
        while True:
            try:
                # An earlier trainer may have died while the replicas were paused.
                self._serve_nothing_before(0)
                return self._server.post("/resume").expect_success()
            except Retryable:
                if time.monotonic() > deadline:
                    raise
                time.sleep(1)

    def pause(self) -> None:
        if self._pauses_generation:
            self._paused = True
            self._server.post("/pause?mode=keep&clear_cache=false").expect_success()

    def send_weights(self, iterator: Iterable[tuple[str, torch.Tensor]]) -> None:
        named_tensors = iter(iterator)
        try:
            if not self._publisher:
                raise Error("init_weight_transfer() comes before send_weights()")
            self._version = self._publisher.publish((name, self._on_host(name, t)) for name, t in named_tensors)
            # A replica says 0 before it has seen any bucket, and TRL counts from 1.
            self._version = self._version or self._publisher.publish(())
        finally:
            # Under FSDP2 a tensor may take a collective, in which the other ranks are waiting for this one.
            deque(named_tensors, maxlen=0)

    def _send_own_shards(self, iterator: Iterable[tuple[str, torch.Tensor]]) -> None:
        """What the other ranks do while the main process sends DTensors. They never talk to the replicas."""
        publisher = self._open()
        self.send_weights(iterator)
        publisher.flush()

    def resume(self) -> None:
        """Returns once every replica that is up serves the weights last sent."""
        assert self._publisher
        self._publisher.flush()
        deadline = time.monotonic() + self._server.timeout_s
        while (cause := self._why_not_served()) is not None:
            if time.monotonic() > deadline:
                raise Retryable(f"version {self._version} was not served within {self._server.timeout_s:g} s: {cause}")
            time.sleep(_POLL_S)
        self._serve_nothing_before(self._version)
        self._resume_generation()

    def destroy(self) -> None:
        self._resume_generation()
        if self._publisher:
            self._publisher.flush()
            with contextlib.suppress(Retryable):
                self._serve_nothing_before(0)

    def _open(self) -> Publisher:
        if not self._publisher:
            files = model_folder(os.fspath(self._base)).glob("model*.safetensors")
            layout = [tensor for file in files for tensor in _core.tensor_layout(file)]
            self._stored = {name: tensors.torch_dtype(dtype) for name, dtype, *_ in layout}
            self._publisher = Publisher(self._bucket, base=self._base, **self._publishing)
        return self._publisher

    def _serve_nothing_before(self, version: int) -> None:
        """TRL's requests name no version, so the router must keep them from a replica that restarts."""
        self._server.post("/noria/nudge", version=version, min_version=version)

    def _on_host(self, name: str, tensor: torch.Tensor) -> torch.Tensor | Shard:
        """Given tensors on a device, the publisher would keep a second copy there."""
        if is_sharded(tensor):
            own = as_shard(name, tensor)
            return dataclasses.replace(own, local=self._on_host(name, own.local))
        if tensor.is_floating_point():
            tensor = tensor.to(self._dtype or self._stored.get(name) or statistics.mode(self._stored.values()))
        return tensor.cpu()

    def _why_not_served(self) -> str | None:
        try:
            self._server.post("/noria/nudge", version=self._version)
            listing = self._server.get("/v1/models").json()
        except Retryable as error:
            return str(error)
        base: dict[str, Any] = next((card for card in listing["data"] if not card.get("parent")), {})
        if base.get("version") != self._version:
            return f"the replicas are at version {base.get('version', 0)}; they need --bucket, and their logs say more"
        if base.get("replicas", 0) < listing.get("replicas", 0):
            return f"only {base['replicas']} of {listing['replicas']} replicas have it; their logs say why"
        return None

    def _resume_generation(self) -> None:
        if self._paused:
            self._paused = False
            self._server.post("/resume").expect_success()
