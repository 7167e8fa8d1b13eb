from collections.abc import Iterator
from typing import Any
from unittest import mock

import trl
from trl.trainer import async_grpo_trainer

from noria.sync.shards import is_sharded
from noria.trl.transfer import WeightTransfer


class _Nothing:
    """No tensor is one, so TRL gathers none while this stands for DTensor."""


class AsyncGRPOTrainer(trl.AsyncGRPOTrainer):  # type: ignore[misc]
    """TRL's trainer with a `weight_transfer` argument. It needs no vLLM here, and generation goes on during a sync."""

    def __init__(self, *args: Any, weight_transfer: WeightTransfer, **kwargs: Any) -> None:
        weight_transfer._pauses_generation = False
        # TRL keeps it on the main process alone.
        self._own_transfer = weight_transfer
        # TRL's constructor always makes its NCCL client, which refuses to exist without vLLM.
        with mock.patch.object(async_grpo_trainer, "WeightTransferClient", return_value=weight_transfer):
            super().__init__(*args, **kwargs)

    def _init_lora_sync(self, _model: object) -> bool:
        """An adapter is merged into the weights that are sent."""
        return False

    def _streaming_iter(self) -> Iterator[tuple[str, Any]]:
        """TRL sends these on the main process, and only iterates on the others. Under FSDP2 each sends its own part."""
        if not any(map(is_sharded, self.model.parameters())):
            whole: Iterator[tuple[str, Any]] = super()._streaming_iter()
            return whole
        if self.accelerator.is_main_process:
            return self._without_gathering()
        self._own_transfer._send_own_shards(self._without_gathering())
        return iter(())

    def _without_gathering(self) -> Iterator[tuple[str, Any]]:
        named_tensors = super()._streaming_iter()
        while True:
            with mock.patch.object(async_grpo_trainer, "DTensor", _Nothing):
                named = next(named_tensors, None)
            if named is None:
                return
            yield named

    def _sync_weight_merged(self, t0: float) -> Any:
        """Tells the rollout worker the new version after the replicas have it, where TRL tells it before."""
        worker: Any = self.rollout_worker  # type: ignore[has-type]
        self.rollout_worker = None
        try:
            marks = super()._sync_weight_merged(t0)
        finally:
            self.rollout_worker = worker
        if worker:
            worker.update_model_version(self.model_version)
        return marks
