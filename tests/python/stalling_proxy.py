"""Stands before a real replica, counts the samples that pass, and never answers chosen ones."""

import asyncio
import json
import threading

import aiohttp
from aiohttp import web


class StallingProxy:
    def __init__(self, upstream):
        self._upstream, self._loop, self._next_stall = upstream, asyncio.new_event_loop(), None
        # Of sampling requests. Evaluations are greedy, and are not counted.
        self.requests = self.tokens = 0
        self.stalled, self.hung_up_on = [], set()

    def stall_after(self, requests):
        self._next_stall = self.requests + requests

    def __enter__(self):
        self._loop.run_until_complete(self._start())
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.run_until_complete(self._runner.cleanup())
        self._loop.run_until_complete(self._session.close())
        self._loop.close()

    async def _start(self):
        self._session = aiohttp.ClientSession()
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"

    async def _handle(self, request):
        body = await request.read()
        samples = request.path == "/v1/completions" and json.loads(body)["temperature"] > 0
        self.requests += samples
        if samples and self.requests == self._next_stall:
            self.stalled.append(number := self.requests)
            try:
                await asyncio.Event().wait()
            finally:
                if self._thread.is_alive():
                    self.hung_up_on.add(number)
        headers = {"Content-Type": request.content_type}
        async with self._session.request(
            request.method, self._upstream + request.path_qs, data=body, headers=headers
        ) as reply:
            answer = await reply.read()
        if samples and reply.ok:
            self.tokens += len(json.loads(answer)["choices"][0]["token_ids"])
        return web.Response(status=reply.status, body=answer, content_type=reply.content_type)
