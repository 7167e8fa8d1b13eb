"""A TCP proxy on loopback that makes a server seem far away."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable


class DelayProxy:
    """Adds half of `round_trip_s` each way, and a whole one to a new connection. It does not limit the bandwidth.

    `on_request` sees what clients send, as it arrives and before the delay, and `on_answer` what they get.
    """

    def __init__(
        self,
        port: int,
        round_trip_s: float,
        on_request: Callable[[bytes], None] = lambda _: None,
        on_answer: Callable[[bytes], None] = lambda _: None,
    ) -> None:
        self._port, self._round_trip_s, self._on_request, self._on_answer = port, round_trip_s, on_request, on_answer
        self._loop = asyncio.new_event_loop()
        server = self._loop.run_until_complete(asyncio.start_server(self._serve, "127.0.0.1", 0, limit=1 << 20))
        self.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    async def _serve(self, client_in: asyncio.StreamReader, client_out: asyncio.StreamWriter) -> None:
        connected_at = time.monotonic() + self._round_trip_s
        with contextlib.suppress(OSError), contextlib.closing(client_out):
            server_in, server_out = await asyncio.open_connection("127.0.0.1", self._port, limit=1 << 20)
            await asyncio.gather(
                self._carry(client_in, server_out, connected_at, self._on_request),
                self._carry(server_in, client_out, 0, self._on_answer),
            )

    async def _carry(
        self, source: asyncio.StreamReader, sink: asyncio.StreamWriter, start: float, watch: Callable[[bytes], None]
    ) -> None:
        with contextlib.suppress(OSError):
            while piece := await source.read(1 << 20):
                watch(piece)
                due = max(time.monotonic(), start) + self._round_trip_s / 2
                # Timers that are due at the same instant fire in no set order.
                start = due - self._round_trip_s / 2 + 1e-6
                self._loop.call_at(due, lambda piece=piece: sink.is_closing() or sink.write(piece))
        self._loop.call_at(max(time.monotonic(), start) + self._round_trip_s / 2, sink.close)
