"""Tokens a second in training and decoding, at a size that suits the device."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from noria.check.decoding_speed import decoding
from noria.check.device import Device
from noria.check.random_model import RandomModel, random_model
from noria.check.roles import ADAPTER
from noria.check.shapes import QWEN_0_5B, QWEN_1_5B, SMOLLM_135M, Shape
from noria.check.training_speed import Batch, Training


@dataclass(frozen=True)
class Size:
    shape: Shape
    batch: Batch
    sequences: int
    context: int
    decode_steps: int


_SMALLEST = Size(
    SMOLLM_135M, Batch(micro_batches=1, micro_batch_tokens=512, prompt_tokens=64), 16, context=80, decode_steps=16
)
# By the GiB of a GPU that must be free for bf16.
_GPU_SIZES = {
    20: Size(
        QWEN_1_5B, Batch(micro_batches=4, micro_batch_tokens=4096, prompt_tokens=256), 64, context=1024, decode_steps=64
    ),
    7: Size(
        QWEN_0_5B, Batch(micro_batches=4, micro_batch_tokens=2048, prompt_tokens=256), 32, context=1024, decode_steps=64
    ),
}


def size_for(device: Device) -> Size:
    # In fp32 a GPU is many times slower, and would take minutes over the larger ones.
    if device.is_cpu or not device.bf16:
        return _SMALLEST
    device.release_memory()
    free_gib = torch.cuda.mem_get_info(device.name)[0] / 2**30
    return next((size for gib, size in _GPU_SIZES.items() if free_gib >= gib), _SMALLEST)


def measure_speed(device: Device, scratch: Path) -> dict[str, Any]:
    size = size_for(device)
    model = random_model(scratch, size.shape, device.name)
    training = _training(model, device, size.batch)
    device.release_memory()
    return {"model": size.shape.name, "training": training, "decoding": _decoding(model, device, size)}


def _training(model: RandomModel, device: Device, batch: Batch) -> dict[str, Any]:
    peak, work, training = device.peak_flops(), batch.work_as_trees(), Training(model, device, batch)
    training.step()
    seconds = training.step_seconds(2 if device.is_cpu else 3)
    return {
        "micro_batch_tokens": batch.micro_batch_tokens,
        "tokens_per_s": work.tokens / seconds,
        "mfu": model.shape.training_flops(work) / seconds / peak.per_s,
        "peak_flops_per_s": peak.per_s,
        "peak_source": peak.source,
    }


def _decoding(model: RandomModel, device: Device, size: Size) -> dict[str, Any]:
    peak = device.peak_bytes()
    with decoding(model, device, size.sequences, size.context, size.decode_steps) as decoder:
        decoder.warm_up(ADAPTER, size.sequences)
        seconds = decoder.step_seconds(ADAPTER, size.sequences)
    read = model.shape.decoding_bytes(size.sequences * decoder.context, device.kv_itemsize)
    return {
        "sequences": size.sequences,
        "context_tokens": round(decoder.context),
        "tokens_per_s": size.sequences / seconds,
        "bandwidth_frac": read / seconds / peak.per_s,
        "peak_bytes_per_s": peak.per_s,
        "peak_source": peak.source,
    }
