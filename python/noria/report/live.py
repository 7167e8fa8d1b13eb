"""Serving the report during a run, to this machine only."""

import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from noria._core import Error
from noria.report.page import content, page
from noria.report.run_log import RunLog


def serve(read: Callable[[], RunLog], port: int) -> None:
    """Until Ctrl-C."""
    reading = threading.Lock()

    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            # Another site can point its own name at this address, and would then be allowed to read the page.
            if self.headers.get("Host", "").split(":")[0] not in ("127.0.0.1", "localhost"):
                return self.send_error(HTTPStatus.FORBIDDEN)
            if self.path not in ("/", "/content"):
                return self.send_error(HTTPStatus.NOT_FOUND)
            try:
                with reading:
                    log = read()
                body = page(log, live=True) if self.path == "/" else content(log)
            except (Error, OSError) as error:
                return self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, explain=str(error))
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", "text/html; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *arguments: object) -> None:
            """The page asks every few seconds, which is not worth a line."""

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        print(f"serving the report on http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
