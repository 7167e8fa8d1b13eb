"""The CUDA cards of this machine, as the driver shows them under CUDA_VISIBLE_DEVICES.

It needs the standard library alone, so that a job can run this file before anything is installed.
"""

import ctypes
import json
import math
import subprocess
import sys
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

# The driver's context for one process, and some room for error.
_PROCESS_BYTES = 1 << 30
_DRIVER = "libcuda.so.1"
_PATIENCE_S = 120


@dataclass(frozen=True)
class Card:
    """In bytes."""

    free: int
    total: int

    def usable(self, share: float, processes: int = 1) -> float:
        """What that many new processes can take together, within a share of the card."""
        return min(share * self.total, self.free - processes * _PROCESS_BYTES)

    def share(self, size: float) -> float:
        """Rounded down, but above 0, so that a server that lacks memory gets as far as to say so."""
        return max(math.floor(size / self.total * 1000 + 1e-6), 1) / 1000 if self.total else 0.001


def find_cards(measured: Iterable[int] = range(64)) -> list[Card]:
    """By index. Only the `measured` show any free memory: that takes a context on the card, which takes some of it.

    It asks a process of its own, so that nothing stays taken.
    """
    command = [sys.executable, "-I", "-S", __file__, *map(str, measured)]
    try:
        probe = subprocess.run(command, capture_output=True, timeout=_PATIENCE_S)
        return [Card(*card) for card in json.loads(probe.stdout)]
    except (subprocess.TimeoutExpired, ValueError):
        return []


def _ask_the_driver(measured: Container[int]) -> Iterator[tuple[int, int]]:
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return
    # Each call returns 0 for success.
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return
    for index in range(count.value):
        device, context, free, total = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
        # A card that is full, or is another process's alone, gives no context and has nothing free.
        if index in measured and driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device) == 0:
            driver.cuCtxSetCurrent(context)
            driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
            driver.cuDevicePrimaryCtxRelease_v2(device)
        yield free.value, total.value


if __name__ == "__main__":
    print(json.dumps(list(_ask_the_driver(set(map(int, sys.argv[1:]))))))
