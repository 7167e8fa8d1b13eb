"""The server's side of `WorkerExtension`. For the server's event loop."""

import asyncio
import os
import time
from typing import Any

from noria._core import BadInput, Error
from noria.vllm.worker import process_identity

# Each look costs the engine a moment, so they grow rarer as a job goes on.
_SHORTEST_WAIT_S, _LONGEST_WAIT_S, _SHARE_OF_TIME_SO_FAR = 0.005, 0.25, 0.1


class Workers:
    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.are_local = False

    async def attach(self) -> None:
        server = os.getpid(), process_identity(os.getpid())
        self.are_local = all(await self._engine.collective_rpc("noria_attach", args=server))

    async def run(self, job: str, *arguments: Any) -> list[Any]:
        """Each worker's result of a method of `Receiver`, while they go on serving. It raises once all have ended."""
        started = time.monotonic()
        await self._engine.collective_rpc("noria_begin", args=(job, *arguments))
        while None in (outcomes := await self._engine.collective_rpc("noria_outcome")):
            wait_s = _SHARE_OF_TIME_SO_FAR * (time.monotonic() - started)
            await asyncio.sleep(min(max(wait_s, _SHORTEST_WAIT_S), _LONGEST_WAIT_S))
        for rank, outcome in enumerate(outcomes):
            if "error" in outcome:
                raise (BadInput if outcome["incompatible"] else Error)(f"worker {rank}: {outcome['error']}")
        return [outcome["result"] for outcome in outcomes]

    async def write(self) -> list[dict[str, Any]]:
        """What they have prepared. Returns what each has written, and in what time."""
        return list(await self._engine.collective_rpc("noria_write"))
