"""What a replica needs behind a gateway: its key, and a heartbeat for long answers. docs/router.md specifies both."""

import asyncio
import hmac
import os

from noria.vllm import asgi
from noria.vllm.asgi import Message, Receive, Send

_FASTEST_BEAT_MS = 10
_LATE_HEADERS = [
    (b"content-type", b"application/x-noria-late"),
    (b"cache-control", b"no-store, no-transform"),
    (b"x-accel-buffering", b"no"),
]


class Gate:
    """ASGI middleware that knows nothing of vLLM, and so suits any release of it."""

    def __init__(self, app: asgi.App) -> None:
        self._app = app
        self._key = os.environ.get("NORIA_API_KEY", "").strip().encode()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        if self._key and path not in ("/health", "/ping") and not self._has_key(scope):
            if scope["type"] == "http":
                await asgi.reply(send, 401, {"error": "Unauthorized"})
            return None
        asked = asgi.header(scope, b"x-noria-heartbeat-ms")
        if scope.get("method") != "POST" or not asked.isdigit() or len(asked) > 9:
            return await self._app(scope, receive, send)
        heartbeat = _Heartbeat(send, max(int(asked), _FASTEST_BEAT_MS) / 1000)
        try:
            await self._app(scope, receive, heartbeat.send)
        finally:
            heartbeat.task.cancel()

    def _has_key(self, scope: Message) -> bool:
        scheme, _, token = asgi.header(scope, b"authorization").partition(b" ")
        offered = [token if scheme.lower() == b"bearer" else b"", asgi.header(scope, b"x-noria-key")]
        return any(hmac.compare_digest(key.strip(), self._key) for key in offered)


class _Heartbeat:
    def __init__(self, send: Send, interval_s: float) -> None:
        self._send, self._is_late = send, False
        self._sending = asyncio.Lock()
        self.task = asyncio.create_task(self._beat(interval_s))

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            async with self._sending:
                self.task.cancel()
            if self._is_late:
                message = _piece(b"%d %s\n" % (message["status"], asgi.header(message, b"content-type")))
        await self._send(message)

    async def _beat(self, interval_s: float) -> None:
        while True:
            await asyncio.sleep(interval_s)
            async with self._sending:
                if not self._is_late:
                    self._is_late = True
                    await self._send({"type": "http.response.start", "status": 200, "headers": _LATE_HEADERS})
                await self._send(_piece(b"\n"))


def _piece(body: bytes) -> Message:
    return {"type": "http.response.body", "body": body, "more_body": True}
