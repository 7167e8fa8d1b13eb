"""The bucket's adapters in a vLLM server. For the server's event loop."""

import asyncio
import contextlib
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noria._core import Error

# A cancelled request leaves the engine a moment after it leaves the server.
_ABORT_GRACE_S = 2


@dataclass
class _Adapter:
    version: int
    folder: Path
    engine_id: int


class Adapters:
    """The newest `slots` have names. An older one keeps its files until its last request has ended: vLLM reads an
    evicted adapter again, and its engine dies if it cannot."""

    def __init__(self, models: Any, slots: int) -> None:
        self._models, self._slots = models, slots
        self._named: dict[str, _Adapter] = {}
        self._retiring: dict[str, asyncio.Task[None]] = {}
        self._requests: Counter[str] = Counter()

    def version_of(self, name: str) -> int | None:
        return self._named[name].version if name in self._named else None

    def newest(self) -> str | None:
        return next(reversed(self._named), None)

    def is_retiring(self, name: str) -> bool:
        return name in self._retiring

    @contextlib.contextmanager
    def using(self, name: str) -> Iterator[None]:
        self._requests[name] += 1
        try:
            yield
        finally:
            self._requests -= Counter([name])

    async def add(self, name: str, version: int, folder: Path) -> None:
        from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest

        result = await self._models.load_lora_adapter(LoadLoRAAdapterRequest(lora_name=name, lora_path=str(folder)))
        if not isinstance(result, str):
            raise Error(f"vLLM refused the adapter {name}: {result.error.message}")
        self._named[name] = _Adapter(version, folder, self._models.lora_requests[name].lora_int_id)
        if len(self._named) > self._slots:
            oldest = next(iter(self._named))
            self._retiring[oldest] = asyncio.create_task(self._retire(oldest, self._named.pop(oldest)))

    async def _retire(self, name: str, adapter: _Adapter) -> None:
        from vllm.entrypoints.serve.lora.protocol import UnloadLoRAAdapterRequest

        while self._requests[name]:
            await asyncio.sleep(0.1)
        await self._models.unload_lora_adapter(UnloadLoRAAdapterRequest(lora_name=name))
        await asyncio.sleep(_ABORT_GRACE_S)
        await self._models.engine_client.remove_lora(adapter.engine_id)
        await asyncio.to_thread(shutil.rmtree, adapter.folder, ignore_errors=True)
        del self._retiring[name]
