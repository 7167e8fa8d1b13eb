"""How much of a device's memory is free, and how much this process has used."""

import re
import resource
from dataclasses import dataclass
from pathlib import Path

import torch


@dataclass(frozen=True)
class Memory:
    """In bytes."""

    peak: float
    free: float
    total: float


def memory_of(device: torch.device) -> Memory:
    if device.type != "cpu":
        accelerator = torch.get_device_module(device)
        free, total = accelerator.mem_get_info(device)
        cached = accelerator.memory_reserved(device) - accelerator.memory_allocated(device)
        return Memory(accelerator.max_memory_allocated(device), free + cached, total)
    free, total = (1024 * _figure("/proc/meminfo", key) for key in ("MemAvailable:", "MemTotal:"))
    # Without a limit the file is absent or says "max".
    if limit := _figure("/sys/fs/cgroup/memory.max", ""):
        free, total = min(free, limit - _figure("/sys/fs/cgroup/memory.stat", "anon ")), min(total, limit)
    return Memory(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, free, total)


def _figure(file: str, key: str) -> int:
    found = re.search(rf"^{key} *(\d+)", Path(file).read_text(), re.MULTILINE) if Path(file).exists() else None
    return int(found[1]) if found else 0
