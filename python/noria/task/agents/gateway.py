"""The HTTP server on the loopback address, behind which each episode has a path and a key."""

import contextlib
import hmac
import itertools
import os
import re
import secrets
import socketserver
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.request import getproxies_environment

from noria.task.agents.protocol import MODEL, ApiError, bad_key
from noria.task.agents.routes import Routes, to_wire

_HOST = "127.0.0.1"
_PATH = re.compile(r"/episodes/(\d+)(/[^?]*?)/?(\?.*)?")
_MOST_BYTES = 32 << 20
_PIECE = 1 << 20


class Gateway(socketserver.ThreadingTCPServer):
    daemon_threads = True
    block_on_close = False
    # All of a step's agents may connect at once.
    request_queue_size = 4096

    def __init__(self) -> None:
        super().__init__((_HOST, 0), _Handler)
        self._numbers = itertools.count()
        self._episodes: dict[str, tuple[str, Routes]] = {}
        _exempt_from_proxies()
        threading.Thread(target=self.serve_forever, args=[0.05], name="noria-gateway", daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def admit(self, routes: Routes) -> dict[str, str]:
        """The keywords that lead an agent to these routes."""
        number, key = str(next(self._numbers)), f"sk-{secrets.token_hex(24)}"
        self._episodes[number] = key, routes
        url = f"http://{_HOST}:{self.server_address[1]}/episodes/{number}/v1"
        return {"base_url": url, "api_key": key, "model": MODEL}

    def revoke(self, access: dict[str, str]) -> None:
        self._episodes.pop(access["base_url"].split("/")[-2], None)

    def routes_of(self, number: str, authorization: str) -> Routes:
        key, routes = self._episodes.get(number, ("", None))
        scheme, _, offered = authorization.partition(" ")
        if not routes or scheme.lower() != "bearer" or not hmac.compare_digest(offered.strip().encode(), key.encode()):
            raise bad_key()
        return routes


class _Handler(BaseHTTPRequestHandler):
    server: Gateway
    protocol_version = "HTTP/1.1"
    timeout = 120
    disable_nagle_algorithm = True

    def handle(self) -> None:
        # An agent may hang up, or be killed, at any time.
        with contextlib.suppress(OSError):
            super().handle()

    def do_POST(self) -> None:
        pieces = self._pieces()
        try:
            if not (match := _PATH.fullmatch(self.path)):
                raise ApiError("this is not an episode's address; use the whole of base_url", "unknown_url", 404)
            routes = self.server.routes_of(match[1], self.headers.get("Authorization", ""))
            status, response = 200, routes.serve(self.command, match[2], _joined(pieces))
        except ApiError as error:
            status, response = error.status, error.body()
        except Exception as error:
            status, response = 500, ApiError(f"{type(error).__name__}: {error}", status=500).body()
        # A client that is still sending would see a broken connection in place of the error.
        with contextlib.suppress(ApiError):
            for _ in pieces:
                pass
        media_type, body = to_wire(response)
        self.send_response(status)
        self.send_header("Content-Type", media_type)
        self.send_header("Content-Length", str(len(body)))
        # So an idle agent holds no thread here, and no connection passes from one episode's event loop to another's.
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_DELETE = do_POST

    def log_message(self, *_: Any) -> None:
        """Nothing of a request is logged."""

    def _pieces(self) -> Iterator[bytes]:
        if self.headers.get("Transfer-Encoding", "").lower() != "chunked":
            yield from self._read(self.headers.get("Content-Length", "0"), 10)
            return
        while (size := self.rfile.readline(256).partition(b";")[0].decode("latin-1")).strip("0\r\n"):
            yield from self._read(size, 16)
            self.rfile.readline(2)
        self.rfile.readline(2)

    def _read(self, size: str, base: int) -> Iterator[bytes]:
        try:
            left = int(size, base)
        except ValueError:
            raise ApiError("the length of the request's body is not a number") from None
        while left > 0 and (piece := self.rfile.read(min(left, _PIECE))):
            left -= len(piece)
            yield piece


def _joined(pieces: Iterator[bytes]) -> bytes:
    body = bytearray()
    for piece in pieces:
        body += piece
        if len(body) > _MOST_BYTES:
            raise ApiError(f"a request may have at most {_MOST_BYTES >> 20} MiB", "request_too_large", 413)
    return bytes(body)


def _exempt_from_proxies() -> None:
    """Clients would send their calls, with the key, to the environment's proxy. Each reads one of two spellings."""
    if getproxies_environment().keys() <= {"no"}:
        return
    for name, other in itertools.permutations(("no_proxy", "NO_PROXY")):
        hosts = os.environ.get(name) or os.environ.get(other, "")
        exempt = hosts == "*" or _HOST in map(str.strip, hosts.split(","))
        os.environ[name] = hosts if exempt else f"{hosts},{_HOST}".removeprefix(",")
