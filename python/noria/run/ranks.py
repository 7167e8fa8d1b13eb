"""The processes of one trainer under torchrun. Rank 0 is the run, and the others only share its arithmetic."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

from noria import _core, engine
from noria.config.options import trainer_options
from noria.config.settings import Config
from noria.machine import torchrun
from noria.machine.devices import card_index, choose_device
from noria.store.hub import model_folder

# isort: split
# After the engine, which sets what torch reads as it loads.
import torch
import torch.distributed as dist


@contextlib.contextmanager
def leading_trainer(config: Config, folder: Path) -> Iterator[engine.Trainer]:
    """Rank 0's trainer, or the only one. The other ranks learn how the block ended."""
    if not torchrun.has_ranks():
        yield engine.Trainer(folder, trainer_options(config))
        return
    with _group(config) as group:
        _from_leader(config, group)
        trainer = _join(config, folder, _gpu(config), group)
        failure = None
        try:
            yield trainer
        except BaseException as error:
            failure = str(error) if isinstance(error, Exception) else "it was stopped"
            raise
        finally:
            with contextlib.suppress(_core.Error):
                trainer.dismiss()
                _from_leader(failure, group)


def assist(own: Config, on_joined: Callable[[], object] | None = None) -> None:
    """What every other rank does. It takes rank 0's settings, except where the model lies and the device."""
    engine.use_threads(own.threads)
    folder = model_folder(own.model)
    with _group(own) as group:
        trainer = _join(_from_leader(None, group), folder, _gpu(own), group)
        if on_joined:
            on_joined()
        trainer.assist()
        if (failure := _from_leader(None, group)) is not None:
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


def _join(config: Config, folder: Path, gpu: torch.device | None, group: dist.ProcessGroup) -> engine.Trainer:
    hashes = _from_each(_core.weights_hash(folder), group)
    if others := [rank for rank, found in enumerate(hashes) if found != hashes[0]]:
        raise _core.BadInput(f"ranks 0 and {others[0]} have different weights as {config.model}")
    options = trainer_options(config)
    if gpu:
        options.model.device = str(gpu)
    return engine.Trainer(folder, options, process_group=group.group_name)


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
