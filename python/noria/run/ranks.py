"""The processes of one trainer under torchrun. Rank 0 is the run, and the others only share its arithmetic."""

import contextlib
import os
import signal
import traceback
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, cast

from noria import _core, engine
from noria.config.settings import Config
from noria.learners.choice import Rank, start_learner
from noria.machine import torchrun
from noria.machine.devices import card_index, choose_device
from noria.run import signals
from noria.store.hub import ADAPTER_WEIGHTS, ModelFiles, open_model

# isort: split
# After the engine, which sets what torch reads as it loads.
import torch
import torch.distributed as dist


@contextlib.contextmanager
def leading_trainer(config: Config, model: ModelFiles) -> Iterator[_core.Trainer]:
    """Rank 0's trainer, or the only one. The other ranks learn how the block ended."""
    if not torchrun.has_ranks():
        yield _core.Trainer(start_learner(config, model, config.device), model.folder)
        return
    with _group(config) as group:
        _from_leader(config, group)
        learner = _join(config, model, _gpu(config), group)
        failure = None
        try:
            yield _core.Trainer(learner, model.folder)
        except BaseException as error:
            failure = str(error) if isinstance(error, Exception) else "it was stopped"
            raise
        finally:
            with contextlib.suppress(_core.Error):
                cast(Rank, learner).dismiss()
                _from_leader(failure, group)


def assist(own: Config) -> None:
    """What every other rank does. It takes rank 0's settings, except where the model lies and the device."""
    engine.use_threads(own.threads)
    model = open_model(own.model, own.trust_remote_code)
    with _group(own) as group:
        learner = _join(_from_leader(None, group), model, _gpu(own), group)
        # Rank 0 gets the signal too, and needs this rank's share of the checkpoint.
        with signals.handling(signal.SIG_IGN):
            cast(Rank, learner).assist()
            failure = _from_leader(None, group)
        if failure is not None:
            raise _core.Error(f"rank 0 did not finish: {failure}")


def _gpu(config: Config) -> torch.device | None:
    device = choose_device(config.device)
    if not device.startswith("cuda"):
        return None
    first, count = card_index(device) or 0, torch.cuda.device_count()
    if first + torchrun.local_ranks() > count:
        raise _core.BadInput(
            f"{torchrun.local_ranks()} ranks from cuda:{first} on need a GPU each, and this machine shows {count}: "
            'start fewer, or set device = "cpu"'
        )
    return torch.device("cuda", first + torchrun.local_rank())


@contextlib.contextmanager
def _group(config: Config) -> Iterator[dist.ProcessGroup]:
    if torchrun.on_one_machine():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    timeout, gpu = timedelta(seconds=config.ddp_timeout), _gpu(config)
    with _contact():
        if not dist.is_initialized():
            dist.init_process_group("gloo", timeout=timeout)
        # Orders go over Gloo even between GPUs, because it notices a closed connection at once.
        group = dist.new_group(timeout=timeout, backend="cpu:gloo,cuda:nccl" if gpu else "gloo", device_id=gpu)
    try:
        yield group
    except BaseException:
        # NCCL's teardown waits for the other ranks, which may be waiting for this one.
        if not gpu:
            dist.destroy_process_group(group)
        elif torchrun.rank() > 0:
            traceback.print_exc()
            os._exit(1)
        raise
    dist.destroy_process_group(group)


def _join(config: Config, model: ModelFiles, gpu: torch.device | None, group: dist.ProcessGroup) -> _core.Learner:
    files = [model.folder, *([model.adapter / ADAPTER_WEIGHTS] if model.adapter else [])]
    hashes = _from_each(list(map(_core.weights_hash, files)), group)
    if others := [rank for rank, found in enumerate(hashes) if found != hashes[0]]:
        raise _core.BadInput(f"ranks 0 and {others[0]} have different weights as {config.model}")
    return start_learner(config, model, str(gpu or choose_device(config.device)), group)


def _from_leader(value: Any, group: dist.ProcessGroup) -> Any:
    return _from_each(value, group)[0]


def _from_each(value: Any, group: dist.ProcessGroup) -> list[Any]:
    values: list[Any] = [None] * group.size()
    with _contact():
        dist.all_gather_object(values, value, group)
    return values


@contextlib.contextmanager
def _contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise _core.Error(f"rank {torchrun.rank()} cannot reach the other ranks: {cause}") from None
