"""From the flags of `noria serve` to `vllm serve`."""

import os
from collections.abc import Mapping, Sequence
from typing import NoReturn

from noria._core import BadInput, ServeOptions, available_cores
from noria.machine.cards import find_cards
from noria.machine.devices import card_index
from noria.vllm.installation import find_vllm

BUCKET_VARIABLE = "NORIA_BUCKET"
# Where the line goes that says the server is listening.
ANNOUNCE_VARIABLE = "NORIA_ANNOUNCE_FD"

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def supported_rank(rank: int) -> int:
    """vLLM takes only certain limits."""
    return next((limit for limit in _RANKS if limit >= rank), rank)


def share_that_is_free(wanted: float | None, device: str) -> float | None:
    """vLLM refuses to start unless its share is free, even where it is given the size of its cache. Left to itself it
    may take the whole card, and leave no room to write new weights."""
    index = card_index(device) or 0
    cards = find_cards([index]) if device != "cpu" else []
    if index >= len(cards):
        return wanted
    return cards[index].share(cards[index].usable(wanted or ServeOptions().gpu_memory_utilization))


def become_vllm(
    model: str,
    flags: Mapping[str, object],
    extra: Sequence[str],
    bucket: str,
    device: str,
    threads: int | None,
    stock: bool = False,
) -> NoReturn:
    """Replaces this process. `flags` are vLLM's, and those that are None are left out."""
    program = find_vllm()
    if not program:
        raise BadInput("--engine vllm needs the vllm command on PATH; see docs/vllm.md")
    arguments = [
        *("--middleware", "noria.vllm.gate.Gate" if stock else "noria.vllm.Middleware"),
        *(() if stock else ("--worker-extension-cls", "noria.vllm.WorkerExtension")),
        *("--logprobs-mode", "processed_logprobs"),
        *("--generation-config", "vllm"),
        *(["--enable-lora"] if flags.get("max-loras") else []),
        *(f"--{name}={value}" for name, value in flags.items() if value is not None),
    ]
    environment = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", **os.environ}
    environment[BUCKET_VARIABLE] = bucket
    if threads:
        environment["OMP_NUM_THREADS"] = str(threads)
    elif available_cores() < len(os.sched_getaffinity(0)):
        environment.setdefault("OMP_NUM_THREADS", str(available_cores()))
    if (index := card_index(device)) is not None:
        environment["CUDA_VISIBLE_DEVICES"] = _visible_device(index)

    # vLLM logs to standard output, which is for that one line alone.
    announce = os.dup(1)
    os.set_inheritable(announce, True)
    os.dup2(2, 1)
    os.execve(program, [program, "serve", model, *arguments, *extra], environment | {ANNOUNCE_VARIABLE: str(announce)})


def _visible_device(index: int) -> str:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        return str(index) if visible is None else visible.split(",")[index]
    except IndexError:
        raise BadInput(f"there is no device cuda:{index}") from None
