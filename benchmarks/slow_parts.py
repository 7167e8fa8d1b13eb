"""Real parts of a run, made slow by waiting, so that a small machine can play a slow fleet or a slow bucket."""

import asyncio
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import aiohttp
from aiohttp import web


class Throttle:
    """A proxy that lets `slots` completions run at once, each for at least `seconds`, and reports its own queue."""

    def __init__(self, upstream: str, slots: int, seconds: float) -> None:
        self._upstream, self._seconds = upstream, seconds
        self.up = True  # If not, it answers as a replica that is still starting.
        self._slots = asyncio.Semaphore(slots)
        self._load = {"running": 0, "waiting": 0}
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._start())
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()

    def close(self) -> None:
        for cleanup in (self._runner.cleanup(), self._session.close()):
            asyncio.run_coroutine_threadsafe(cleanup, self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    async def _start(self) -> None:
        self._session = aiohttp.ClientSession(self._upstream, connector=aiohttp.TCPConnector(limit=0))
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        if not self.up:
            return web.Response(status=503)
        if request.path == "/v1/completions":
            with self._counted("waiting"):
                await self._slots.acquire()
            try:
                with self._counted("running"):
                    return (await asyncio.gather(self._forward(request), asyncio.sleep(self._seconds)))[0]
            finally:
                self._slots.release()
        response = await self._forward(request)
        if request.path == "/metrics":
            lines = [line for line in response.text.splitlines() if "num_requests_" not in line]
            response.text = "\n".join([*lines, *(f"vllm:num_requests_{k} {n}" for k, n in self._load.items()), ""])
        return response

    async def _forward(self, request: web.BaseRequest) -> web.Response:
        body, headers = await request.read(), {"Content-Type": "application/json"}
        async with self._session.request(request.method, request.path_qs, data=body, headers=headers) as reply:
            return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)

    @contextmanager
    def _counted(self, state: str) -> Iterator[None]:
        self._load[state] += 1
        try:
            yield
        finally:
            self._load[state] -= 1


class LateMirror:
    """A copy of a bucket, in which each manifest shows `seconds` after it was written, as on a slow mount."""

    def __init__(self, bucket: Path, mirror: Path, seconds: float) -> None:
        self._bucket, self._mirror, self._seconds = bucket, mirror, seconds
        mirror.mkdir(parents=True)
        for name in ("objects", "run.json", "trainers"):
            (mirror / name).symlink_to(bucket / name)
        (mirror / "manifests").mkdir()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._copy)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _copy(self) -> None:
        copied: set[Path] = set()
        while not self._closed.wait(0.02):
            for manifest in sorted(set(self._bucket.glob("manifests/[0-9]*.json")) - copied):
                with suppress(FileNotFoundError):
                    if time.time() - manifest.stat().st_mtime >= self._seconds:
                        Path(shutil.copy(manifest, self._mirror)).rename(self._mirror / "manifests" / manifest.name)
                        copied.add(manifest)
