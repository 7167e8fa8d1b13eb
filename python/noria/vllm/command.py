"""From the flags of `noria serve` to `vllm serve`."""

import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from noria._core import BadInput

BUCKET_VARIABLE = "NORIA_BUCKET"
# Where the line goes that says the server is listening.
ANNOUNCE_VARIABLE = "NORIA_ANNOUNCE_FD"

_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)


def supported_rank(rank: int) -> int:
    """vLLM takes only certain limits."""
    return next((limit for limit in _RANKS if limit >= rank), rank)


def become_vllm(
    model: str, flags: Mapping[str, object], extra: Sequence[str], bucket: str, device: str, threads: int | None
) -> NoReturn:
    """Replaces this process. `flags` are vLLM's, and those that are None are left out."""
    # vLLM pins its own torch, so it may be in another environment than this command.
    program = shutil.which("vllm", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))
    if not program:
        raise BadInput("--engine vllm needs the vllm command on PATH; see docs/vllm.md")
    arguments = [
        *("--middleware", "noria.vllm.Middleware"),
        *("--worker-extension-cls", "noria.vllm.WorkerExtension"),
        *("--logprobs-mode", "processed_logprobs"),
        *("--generation-config", "vllm"),
        *(["--enable-lora"] if flags.get("max-loras") else []),
        *(f"--{name}={value}" for name, value in flags.items() if value is not None),
    ]
    environment = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", **os.environ}
    environment[BUCKET_VARIABLE] = bucket
    if threads:
        environment["OMP_NUM_THREADS"] = str(threads)
    if device.startswith("cuda:"):
        environment["CUDA_VISIBLE_DEVICES"] = _visible_device(device)

    # vLLM logs to standard output, which is for that one line alone.
    announce = os.dup(1)
    os.set_inheritable(announce, True)
    os.dup2(2, 1)
    os.execve(program, [program, "serve", model, *arguments, *extra], environment | {ANNOUNCE_VARIABLE: str(announce)})


def _visible_device(device: str) -> str:
    index, visible = device.removeprefix("cuda:"), os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        return str(int(index)) if visible is None else visible.split(",")[int(index)]
    except (ValueError, IndexError):
        raise BadInput(f"there is no device {device}") from None
