"""`trl_ranks.py MODEL URL FOLDER` syncs an FSDP2 model from two CPU ranks, through the sync code of TRL's own trainer.

Accelerate's FSDP needs an accelerator, so the trainer here has only the attributes that this code reads.
"""

import multiprocessing
import sys
import types
import urllib.request

import accelerate
import torch
import transformers
import trl
from noria.trl import WeightTransfer
from torch.distributed.fsdp import fully_shard


def is_paused(url):
    with urllib.request.urlopen(url + "/is_paused") as reply:
        return b"true" in reply.read()


def run(rank, base, url, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    accelerate.PartialState(cpu=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)

    trainer = object.__new__(trl.AsyncGRPOTrainer)
    trainer.model, trainer.model_version = model, 0
    trainer.accelerator = types.SimpleNamespace(
        is_main_process=rank == 0, wait_for_everyone=torch.distributed.barrier, device="cpu", unwrap_model=lambda m: m
    )
    paused_when_counted = []
    trainer.rollout_worker = types.SimpleNamespace(
        update_model_version=lambda _: paused_when_counted.append(is_paused(url))
    )
    trainer.weight_transfer = WeightTransfer(f"{folder}/bucket", url, base=base, timeout=120)
    if rank == 0:
        trainer.weight_transfer.init_weight_transfer()
    for step in range(3):
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(1 + step / 8)
        trainer._sync_weight_merged(0)
    assert paused_when_counted == [True] * 3 * (rank == 0)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    other = multiprocessing.get_context("fork").Process(target=run, args=[1, *sys.argv[1:]], daemon=True)
    other.start()
    run(0, *sys.argv[1:])
    other.join()
    sys.exit(other.exitcode)
