"""`trl_ranks.py MODEL URL FOLDER` syncs an FSDP2 model from two CPU ranks, through the sync code of TRL's own trainer.

Accelerate's FSDP needs an accelerator, so the trainer here has only the attributes that this code reads.
"""

import multiprocessing
import sys
import types
import urllib.request
from unittest import mock

import accelerate
import peft
import torch
import transformers
import trl
from noria.trl import AsyncGRPOTrainer, WeightTransfer
from safetensors.torch import save_file
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor


def is_paused(url):
    with urllib.request.urlopen(url + "/is_paused") as reply:
        return b"true" in reply.read()


def transfer_to(bucket, url, base):
    return WeightTransfer(bucket, url, base=base, timeout=120, run_id="one")


def shard(model, layers):
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    for module in [*layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def go_on_without_gathering(stock, base, url, folder):
    """Noria's subclass, with an adapter to merge. It leaves what TRL's own class gathers of the same model."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    lora = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    stock.model = shard(peft.get_peft_model(model, lora), model.model.layers)
    stock.rollout_worker, is_main = None, stock.accelerator.is_main_process
    ours, transfer = object.__new__(AsyncGRPOTrainer), transfer_to(f"{folder}/bucket", url, base)
    vars(ours).update(vars(stock), _own_transfer=transfer, weight_transfer=transfer if is_main else None)
    if is_main:
        transfer.init_weight_transfer()
    for _ in range(2):
        with torch.no_grad():
            for parameter in ours.model.parameters():
                parameter.mul_(1.01)
        with mock.patch.object(DTensor, "full_tensor", None):
            ours._sync_weight_merged(0)
    gathered = {name: tensor.bfloat16() for name, tensor in stock._streaming_iter()}
    if is_main:
        save_file(gathered, f"{folder}/gathered.safetensors")


def run(rank, base, url, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    accelerate.PartialState(cpu=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    shard(model, model.model.layers)

    trainer = object.__new__(trl.AsyncGRPOTrainer)
    trainer.model, trainer.model_version = model, 0
    trainer.accelerator = types.SimpleNamespace(
        is_main_process=rank == 0, wait_for_everyone=torch.distributed.barrier, device="cpu", unwrap_model=lambda m: m
    )
    paused_when_counted = []
    trainer.rollout_worker = types.SimpleNamespace(
        update_model_version=lambda _: paused_when_counted.append(is_paused(url))
    )
    trainer.weight_transfer = transfer_to(f"{folder}/bucket", url, base)
    if rank == 0:
        trainer.weight_transfer.init_weight_transfer()
    for step in range(3):
        with torch.no_grad():
            for parameter in model.parameters():
                parameter.mul_(1 + step / 8)
        trainer._sync_weight_merged(0)
    assert paused_when_counted == [True] * 3 * (rank == 0)
    go_on_without_gathering(trainer, base, url, folder)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    other = multiprocessing.get_context("fork").Process(target=run, args=[1, *sys.argv[1:]], daemon=True)
    other.start()
    run(0, *sys.argv[1:])
    other.join()
    sys.exit(other.exitcode)
