"""A Hugging Face bucket through `huggingface_hub`, for users with a token and no keys for the S3 gateway.

It answers the few S3 requests that the core makes, on a Unix socket, so that retries, ranges and parts exist only
there. It is a process of its own: the core's threads never wait for the GIL, and a call that sleeps through a rate
limit can be abandoned.
"""

import os
import shutil
import signal
import socket
import socketserver
import sys
import threading
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, unquote, urlsplit
from xml.etree import ElementTree

from huggingface_hub import HfApi, get_session, get_token
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

_TIMEOUT_S = 60
_PACING_HEADERS = "RateLimit", "Retry-After"


def _element(tag: str, *children: ElementTree.Element, **texts: str) -> ElementTree.Element:
    element = ElementTree.Element(tag)
    element.extend(children)
    for name, text in texts.items():
        ElementTree.SubElement(element, name).text = text
    return element


class _Relay(socketserver.ThreadingUnixStreamServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket, folder: Path, part_bytes: int) -> None:
        super().__init__("", _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.folder, self.part_bytes = folder, part_bytes
        self.api = HfApi(token=get_token() or False)
        # What the Hub last said about the quota of API calls, which is the one that polling uses up.
        self.quota: dict[str, str] = {}
        self.creating: set[str] = set()
        self.created = threading.Condition()

    def session(self) -> Any:
        """The library's own, which it replaces after a connection error, and which by default waits forever."""
        session = get_session()
        session.timeout = _TIMEOUT_S
        if self._note_quota not in session.event_hooks["response"]:
            session.event_hooks["response"].append(self._note_quota)
        return session

    def _note_quota(self, response: Any) -> None:
        if response.headers.get("RateLimit", "").startswith('"api"'):
            self.quota = {"RateLimit": response.headers["RateLimit"]}

    def handle_error(self, *_: object) -> None:
        """The core has hung up, or finds the connection closed and tries again."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server: _Relay

    def _serve(self) -> None:
        url = urlsplit(self.path)
        _, namespace, name, *key = unquote(url.path).split("/")
        self.bucket, self.key = f"{namespace}/{name}", "/".join(key)
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.body = self.rfile.read(size := int(self.headers.get("Content-Length", 0)))
        self.session, self.answering = self.server.session(), False
        try:
            if len(self.body) == size:
                self._dispatch()
        except HfHubHTTPError as error:
            status = error.response.status_code
            code = {401: "Unauthorized", 403: "AccessDenied", 404: "NotFound"}.get(status, "HubError")
            pacing = {name: error.response.headers[name] for name in _PACING_HEADERS if name in error.response.headers}
            # A batch can fail inside a 200.
            self._refuse(status if status >= 400 else 503, code, error.server_message or "the Hub refused", pacing)
        except Exception as error:
            if self.answering:
                raise
            # The network's and Xet's errors are not quoted, since they can hold a signed URL.
            self._refuse(503, type(error).__name__, getattr(error, "strerror", None) or "the transfer failed", {})

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _dispatch(self) -> None:
        if "uploadId" in self.query:
            self._continue_upload(self.server.folder / uuid.UUID(self.query["uploadId"]).hex)
        elif self.command == "POST":
            (self.server.folder / (upload := uuid.uuid4().hex)).touch()
            self._reply(200, _element("InitiateMultipartUploadResult", UploadId=upload))
        elif "uploads" in self.query:
            self._reply(200, _element("ListMultipartUploadsResult"))
        elif "list-type" in self.query:
            self._list()
        elif self.command == "PUT":
            self._create(self.body)
        elif self.command == "DELETE":
            self.server.api.batch_bucket_files(self.bucket, delete=[self.key])
            self._reply(200)
        elif self.command == "HEAD":
            self._reply(200 if self._exists() else 404)
        else:
            self._download()

    def _continue_upload(self, file: Path) -> None:
        if not file.exists():
            self._refuse(404, "NoSuchUpload", "it has ended", {})
        elif self.command == "PUT":
            with file.open("r+b") as parts:
                parts.seek((int(self.query["partNumber"]) - 1) * self.server.part_bytes)
                parts.write(self.body)
            self._reply(200)
        else:
            self._create(file) if self.command == "POST" else self._reply(200)
            file.unlink(missing_ok=True)

    def _create(self, content: bytes | Path) -> None:
        """The Hub has no conditional write, so this looks first, and is atomic only within this process."""
        relay = self.server
        with relay.created:
            relay.created.wait_for(lambda: self.key not in relay.creating)
            relay.creating.add(self.key)
        try:
            if not (taken := self._exists()):
                relay.api.batch_bucket_files(self.bucket, add=[(content, self.key)])
        except HfHubHTTPError:
            raise
        except Exception:
            # Xet's errors carry no status, so the Hub is asked whether it was the one that refused.
            url = f"{relay.api.endpoint}/api/buckets/{self.bucket}/xet-write-token"
            hf_raise_for_status(self.session.get(url, headers=build_hf_headers(token=relay.api.token)))
            raise
        finally:
            with relay.created:
                relay.creating.remove(self.key)
                relay.created.notify_all()
        self._reply(412 if taken else 200, _element("Result"))

    def _list(self) -> None:
        prefix, paths = self.query["prefix"], []
        try:
            entries = self.server.api.list_bucket_tree(self.bucket, prefix.rstrip("/"), recursive=True)
            paths = [entry.path for entry in entries if entry.type == "file"]
        except HfHubHTTPError as error:
            if error.response.status_code != 404:
                raise
            self.server.api.bucket_info(self.bucket)  # It may be only the folder that is missing.
        contents = (_element("Contents", Key=path) for path in paths if path > self.query.get("start-after", ""))
        self._reply(200, _element("ListBucketResult", *contents), self.server.quota)

    def _resolve(self, method: str, **headers: str) -> Any:
        """This route has a quota five times the API's. The client drops the token on a redirect to another host."""
        url = f"{self.server.api.endpoint}/buckets/{self.bucket}/resolve/{quote(self.key, safe='')}"
        headers |= build_hf_headers(token=self.server.api.token) | {"Accept-Encoding": "identity"}
        return self.session.stream(method, url, headers=headers, follow_redirects=method == "GET")

    def _exists(self) -> bool:
        with self._resolve("HEAD") as response:
            if response.status_code >= 400 and response.status_code != 404:
                hf_raise_for_status(response)
            return bool(response.status_code != 404)

    def _download(self) -> None:
        with self._resolve("GET", Range=self.headers["Range"]) as response:
            if response.status_code >= 400:
                response.read()
                hf_raise_for_status(response)
            names = "Content-Length", "Content-Range", "ETag"
            headers = {name: response.headers[name] for name in names if name in response.headers}
            self._begin(response.status_code, headers if names[0] in headers else headers | {"Connection": "close"})
            for piece in response.iter_raw():
                self.wfile.write(piece)

    def _refuse(self, status: int, code: str, message: str, headers: dict[str, str]) -> None:
        self._reply(status, _element("Error", Code=code, Message=message), headers)

    def _reply(
        self, status: int, document: ElementTree.Element | None = None, headers: dict[str, str] | None = None
    ) -> None:
        body = b"" if document is None or self.command == "HEAD" else ElementTree.tostring(document)
        self._begin(status, {**(headers or {}), "Content-Length": str(len(body))})
        self.wfile.write(body)

    def _begin(self, status: int, headers: dict[str, str]) -> None:
        self.answering = True
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


def _main(descriptor: str, folder: str, part_bytes: str) -> None:
    # A scheduler signals every process of a job, and the trainer then still has a checkpoint to write.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    relay = _Relay(socket.socket(fileno=int(descriptor)), Path(folder), int(part_bytes))
    threading.Thread(target=relay.serve_forever, daemon=True).start()
    sys.stdin.read()
    with suppress(OSError):
        shutil.rmtree(folder)
    os._exit(0)


if __name__ == "__main__":
    _main(*sys.argv[1:])
