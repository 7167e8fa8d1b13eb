"""The device under test, and the most that it can compute and read in a second."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch

from noria import _core
from noria.machine.devices import choose_device

# By the name that the driver reports: dense bf16 TFLOP/s with fp32 sums, and GB/s of memory bandwidth.
_DATASHEETS = {
    "NVIDIA A10": (125, 600),
    "NVIDIA A10G": (70, 600),
    "NVIDIA A100 80GB PCIe": (312, 1935),
    "NVIDIA A100-PCIE-40GB": (312, 1555),
    "NVIDIA A100-SXM4-40GB": (312, 1555),
    "NVIDIA A100-SXM4-80GB": (312, 2039),
    "NVIDIA GeForce RTX 4090": (165, 1008),
    "NVIDIA H100 80GB HBM3": (989, 3350),
    "NVIDIA H100 NVL": (835, 3900),
    "NVIDIA H100 PCIe": (756, 2000),
    "NVIDIA H200": (989, 4800),
    "NVIDIA L4": (121, 300),
    "NVIDIA L40S": (362, 864),
}


@dataclass(frozen=True)
class Peak:
    per_s: float
    # "datasheet", "measured" or "given".
    source: str


@dataclass(frozen=True)
class Device:
    name: str
    bf16: bool
    # The other two run a GPU's kernels on the CPU.
    cpu_kernels: _core.CpuKernels = _core.CpuKernels.vector

    @classmethod
    def choose(cls, name: str | None = None, bf16: bool | None = None) -> Self:
        """By default the GPU if there is one, with the arithmetic that a run would use there."""
        name = choose_device(name or "auto")
        try:
            kind = torch.ones(1, device=name).device.type
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise _core.BadInput(f'device "{name}" is not usable: {cause}') from None
        if kind not in ("cpu", "cuda"):
            raise _core.BadInput(f'device "{name}" cannot be checked, only cpu and cuda')
        return cls(name, kind != "cpu" if bf16 is None else bf16)

    @property
    def is_cpu(self) -> bool:
        return bool(torch.device(self.name).type == "cpu")

    @property
    def hardware(self) -> str:
        return f"{_core.available_cores()} CPU cores" if self.is_cpu else torch.cuda.get_device_name(self.name)

    @property
    def kv_itemsize(self) -> int:
        return 2 if self.bf16 and (self.cpu_kernels != _core.CpuKernels.vector or not self.is_cpu) else 4

    def configure(self, options: _core.ModelOptions) -> None:
        options.device, options.bf16, options.cpu_kernels = self.name, self.bf16, self.cpu_kernels

    def seconds(self, work: Callable[[], object]) -> float:
        """Until the device has finished too."""
        self._wait()
        start = time.perf_counter()
        work()
        self._wait()
        return time.perf_counter() - start

    def release_memory(self) -> None:
        gc.collect()
        if not self.is_cpu:
            torch.cuda.empty_cache()

    def peak_flops(self) -> Peak:
        if self.bf16 and self.hardware in _DATASHEETS:
            return Peak(_DATASHEETS[self.hardware][0] * 1e12, "datasheet")
        return Peak(self.product_flops(), "measured")

    def peak_bytes(self) -> Peak:
        if self.hardware in _DATASHEETS:
            return Peak(_DATASHEETS[self.hardware][1] * 1e9, "datasheet")
        return Peak(self.copy_bytes(), "measured")

    def product_flops(self) -> float:
        """The rate of a large matrix product in PyTorch."""
        bf16 = self.bf16 and (not self.is_cpu or torch.cpu._is_avx512_bf16_supported())
        size = 1536 if self.is_cpu else 8192
        a, b, out = torch.randn(3, size, size, device=self.name, dtype=torch.bfloat16 if bf16 else torch.float32)
        return 2 * size**3 / self._best_seconds(lambda: torch.mm(a, b.T, out=out))

    def copy_bytes(self) -> float:
        """The rate of a copy that is too large for any cache, counting the bytes read and those written."""
        source = torch.ones(2**26 if self.is_cpu else 2**28, device=self.name)
        target: Any = torch.empty_like(source)
        return float(2 * source.nbytes / self._best_seconds(lambda: target.copy_(source)))

    def _best_seconds(self, work: Callable[[], object]) -> float:
        return min(self.seconds(work) for _ in range(6))

    def _wait(self) -> None:
        if not self.is_cpu:
            torch.cuda.synchronize(self.name)
