"""Loopback servers for the bucket tests: a proxy that injects faults, and stand-ins for Hugging Face's services."""

import hashlib
import http.client
import json
import re
import struct
import sys
import threading
import time
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from s3_server import WRITER


@dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes
    port: int
    time: float = field(default_factory=time.monotonic)

    @property
    def path(self) -> str:
        return unquote(urlsplit(self.target).path)

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))


@dataclass
class Response:
    status: int = 200
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)
    # The connection closes after this many bytes of the body, or with -1, before any answer.
    cut_at: int | None = None


def s3_error(status: int, code: str, headers=None) -> Response:
    return Response(status, f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode(), headers or {})


class Server:
    """Answers by `answer`, unless a rule given to `intercept` applies. `requests` has them all, without bodies."""

    def __init__(self, answer=None, tls=None) -> None:
        self.requests: list[Request] = []
        self._rules, self._lock, self._answer = [], threading.Lock(), answer
        owner = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def serve(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                response = owner._handle(Request(self.command, self.path, self.headers, body, self.client_address[1]))
                self.close_connection = response.cut_at is not None
                if response.cut_at == -1:
                    return
                self.send_response_only(response.status)
                for name, value in {**response.headers, "Content-Length": len(response.body)}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else response.body[: response.cut_at])

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve

            def log_message(self, *_):
                pass

        class Listener(ThreadingHTTPServer):
            request_queue_size = 64

            def handle_error(self, *arguments):
                if not isinstance(sys.exception(), OSError):  # Clients hang up on purpose.
                    super().handle_error(*arguments)

        self._server = Listener(("127.0.0.1", 0), Handler)
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)
        self.port = self._server.server_port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()

    def intercept(self, applies, answer, times: float = 1) -> None:
        """`answer` is a response, or a function from the request to one."""
        self._rules.append([applies, answer, times])

    def answer(self, request: Request) -> Response:
        return self._answer(request)

    def _handle(self, request: Request) -> Response:
        with self._lock:
            self.requests.append(Request(request.method, request.target, request.headers, b"", request.port))
            rule = next((rule for rule in self._rules if rule[2] > 0 and rule[0](request)), [None, self.answer, 1])
            rule[2] -= 1
        return rule[1](request) if callable(rule[1]) else rule[1]

    def __enter__(self):
        return self

    def __exit__(self, *_) -> None:
        self._server.shutdown()
        self._server.server_close()


class S3Proxy(Server):
    """Checks each signature with botocore, and passes the request on to the real server under a new one."""

    def __init__(self, s3, tls=None) -> None:
        super().__init__(tls=tls)
        self._s3 = s3
        self.credentials, self.region = Credentials(*WRITER), "us-east-1"

    def answer(self, request: Request) -> Response:
        if not self.is_signed(request):
            return s3_error(403, "SignatureDoesNotMatch")
        bucket, dot, _ = request.headers["Host"].partition(".localhost")
        return self.forward(request, f"/{bucket}{request.target}" if dot else request.target)

    def is_signed(self, request: Request) -> bool:
        claim = re.search(r"Credential=(\w+)/.*SignedHeaders=(\S+), ?Signature=(\w+)", request.headers["Authorization"])
        names = claim[2].split(";")
        copy = AWSRequest(request.method, self.url + request.target, {name: request.headers[name] for name in names})
        copy.context["timestamp"] = request.headers["X-Amz-Date"]
        signer = S3SigV4Auth(self.credentials, "s3", self.region)
        signer.headers_to_sign = lambda request: request.headers
        expected = signer.signature(signer.string_to_sign(copy, signer.canonical_request(copy)), copy)
        return (
            (claim[1], claim[3]) == (self.credentials.access_key, expected)
            and copy.headers.get("x-amz-security-token") == self.credentials.token
            and copy.headers["x-amz-content-sha256"] == hashlib.sha256(request.body).hexdigest()
        )

    def forward(self, request: Request, target: str = "", without: str = "") -> Response:
        target = target or request.target
        names = [name for name in ("Range", "If-None-Match") if name in request.headers and name != without]
        headers = {name: request.headers[name] for name in names}
        signed = AWSRequest(request.method, self._s3.endpoint + target, headers, request.body)
        S3SigV4Auth(Credentials(*WRITER), "s3", "us-east-1").add_auth(signed)
        connection = http.client.HTTPConnection(self._s3.host, self._s3.port)
        try:
            connection.request(request.method, target, request.body, dict(signed.headers))
            answer = connection.getresponse()
            kept = {name: answer.headers[name] for name in ("ETag", "Content-Range") if name in answer.headers}
            return Response(answer.status, answer.read(), kept)
        finally:
            connection.close()


class LaxS3(S3Proxy):
    """A store that ignores conditions and ranges."""

    def forward(self, request: Request, target: str = "", without: str = "") -> Response:
        del request.headers["Range"]
        return super().forward(request, target, "If-None-Match")


class Gateway(S3Proxy):
    """Hugging Face's S3 gateway, as documented: a namespace in the path, and reads redirected to another host."""

    def __init__(self, s3, namespace: str) -> None:
        super().__init__(s3)
        self._namespace = namespace
        self.cdn = Server(lambda request: self.forward(request, request.target.partition("?")[0]))

    def answer(self, request: Request) -> Response:
        if not self.is_signed(request):
            return s3_error(403, "SignatureDoesNotMatch")
        if not request.target.startswith(f"/{self._namespace}/"):
            return s3_error(404, "NoSuchBucket")
        target = request.target.removeprefix(f"/{self._namespace}")
        if request.method in ("GET", "HEAD") and not request.query:
            found = self.forward(Request("HEAD", target, Message(), b"", 0)).status == 200
            location = {"Location": f"{self.cdn.url}{target}?Signature=cdn-secret"}
            return Response(302, headers=location) if found else s3_error(404, "NoSuchKey")
        # Whether it honours a condition on completion is not documented.
        return self.forward(request, target, "If-None-Match" if request.method == "POST" else "")

    def __exit__(self, *_) -> None:
        self.cdn.__exit__()
        super().__exit__()


class Hub(Server):
    """The Hub's routes for one bucket, and enough of Xet's storage service to take uploads from the real client."""

    TOKEN, READ_TOKEN = "hf_writer", "hf_reader"
    _PAGE = 3

    def __init__(self, bucket: str) -> None:
        super().__init__()
        self.bucket, self.files = bucket, {}
        self.quota = '"api";r=1000;t=100'
        self.writers = {self.TOKEN}
        self._chunks, self._terms = {}, {}
        self.cdn, self._xet = Server(self._serve_file), Server(self._serve_xet)

    def environment(self, home, token: str = TOKEN) -> dict[str, str]:
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": token, "HF_HOME": str(home), "HF_HUB_OFFLINE": "0"}

    def answer(self, request: Request) -> Response:
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in (*self.writers, self.READ_TOKEN):
            return self._json({"error": "Invalid credentials in Authorization header"}, 401)
        bucket, route, rest = re.fullmatch(r"(?:/api)?/buckets/([^/]+/[^/]+)/?([^/]*)/?(.*)", request.path).groups()
        if bucket != self.bucket:
            return self._json({"error": "Repository not found"}, 404)
        if route in ("batch", "xet-write-token") and token not in self.writers:
            return self._json({"error": "You have read access but not the required permissions"}, 403)
        if route == "resolve":
            location = {"Location": f"{self.cdn.url}/{quote(rest)}"}
            return Response(302, headers=location) if rest in self.files else self._json({"error": "No entry"}, 404)
        if route == "tree":
            return self._tree(request, rest)
        if route == "xet-write-token":
            return self._json({"casUrl": self._xet.url, "accessToken": "xet", "exp": int(time.time()) + 3600})
        if route == "batch":
            for operation in map(json.loads, request.body.splitlines()):
                self.files.pop(operation["path"], None)
                if operation["type"] == "addFile":
                    self.files[operation["path"]] = self._assemble(operation["xetHash"])
            return self._json({"success": True})
        return self._json(
            {"id": bucket, "private": True, "createdAt": "2026-01-01T00:00:00Z", "size": 0, "totalFiles": 0}
        )

    def _json(self, content, status: int = 200) -> Response:
        return Response(
            status, json.dumps(content).encode(), {"Content-Type": "application/json", "RateLimit": self.quota}
        )

    def _tree(self, request: Request, prefix: str) -> Response:
        paths = [
            path for path in sorted(self.files) if path.startswith(prefix) and path > request.query.get("cursor", "")
        ]
        page = paths[: self._PAGE]
        response = self._json([{"type": "file", "path": path, "size": 1, "xetHash": "0" * 64} for path in page])
        if paths != page:
            response.headers["Link"] = (
                f'<{self.url}{urlsplit(request.target).path}?cursor={quote(page[-1])}>; rel="next"'
            )
        return response

    def _serve_file(self, request: Request) -> Response:
        content = self.files[request.path[1:]]
        first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers["Range"]).groups()
        part = content[int(first) : int(last or len(content)) + 1]
        span = {"Content-Range": f"bytes {first}-{int(first) + len(part) - 1}/{len(content)}"}
        return Response(206, part, span) if part else Response(416)

    def _serve_xet(self, request: Request) -> Response:
        if request.method == "POST" and "/xorbs/" in request.path:
            self._chunks[request.path.rpartition("/")[2]] = self._read_xorb(request.body)
            return self._json({"was_inserted": True})
        if request.method == "POST" and request.path in ("/shards", "/v1/shards"):
            self._read_shard(request.body)
            return self._json({"result": 1})
        return Response(404)

    @staticmethod
    def _read_xorb(xorb: bytes) -> list[bytes]:
        """Each chunk has a zero, its stored size, its compression and its full size. A footer may follow them."""
        import pyarrow

        chunks, at = [], 0
        while xorb[at : at + 1] == b"\0":
            stored, scheme, size = (
                int.from_bytes(xorb[at + a : at + b], "little") for a, b in ((1, 4), (4, 5), (5, 8))
            )
            chunk, at = xorb[at + 8 : at + 8 + stored], at + 8 + stored
            if scheme > 0:
                chunk = pyarrow.decompress(chunk, size, "lz4", asbytes=True)
            if scheme == 2:  # Every fourth byte was grouped first.
                groups, chunk = chunk, bytearray(size)
                for lane in range(4):
                    count = len(range(lane, size, 4))
                    chunk[lane::4], groups = groups[:count], groups[count:]
            chunks.append(bytes(chunk))
        return chunks

    def _read_shard(self, shard: bytes) -> None:
        """After a header come records of 48 bytes: for each file its hash, its runs of chunks, and optional extras."""
        records = [struct.unpack_from("<4Q4I", shard, at) for at in range(48, len(shard) - 47, 48)]
        name = lambda record: "".join(f"{word:016x}" for word in record[:4])  # noqa: E731
        while name(records[0]) != "f" * 64:
            flags, count = records[0][4:6]
            self._terms[name(records[0])] = [(name(run), *run[6:]) for run in records[1 : 1 + count]]
            del records[: 1 + count + count * (flags >> 31) + (flags >> 30 & 1)]

    def _assemble(self, name: str) -> bytes:
        terms = self._terms[name] if name.strip("0") else []
        return b"".join(chunk for xorb, start, end in terms for chunk in self._chunks[xorb][start:end])

    def __exit__(self, *_) -> None:
        self.cdn.__exit__()
        self._xet.__exit__()
        super().__exit__()


class AwsSignIn(Server):
    """AWS's services that give temporary credentials: STS, single sign-on, and the metadata services."""

    def __init__(self, lifetime_s: float = 3600) -> None:
        super().__init__()
        self.lifetime_s, self.issued = lifetime_s, []
        self.on_issue = lambda credentials: None

    def environment(self) -> dict[str, str]:
        return {"AWS_ENDPOINT_URL_STS": self.url, "AWS_ENDPOINT_URL_SSO": self.url}

    def answer(self, request: Request) -> Response:
        if request.path in ("/latest/api/token", "/latest/meta-data/iam/security-credentials/"):
            return Response(200, b"role")
        number, expiry = len(self.issued), time.time() + self.lifetime_s
        keys = Credentials(f"ASIAISSUED{number}", f"issued/secret/{number}", f"issued-token-{number}")
        self.issued.append(keys)
        self.on_issue(keys)
        named = {"AccessKeyId": keys.access_key, "SecretAccessKey": keys.secret_key, "SessionToken": keys.token}
        if request.path == "/federation/credentials":
            named = {name[0].lower() + name[1:]: value for name, value in named.items()}
            return Response(200, json.dumps({"roleCredentials": named | {"expiration": int(expiry * 1000)}}).encode())
        named["Expiration"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(expiry))
        if request.method == "GET":
            return Response(200, json.dumps(named | {"Code": "Success", "Token": keys.token}).encode())
        content = "".join(f"<{name}>{value}</{name}>" for name, value in named.items())
        for tag in "Credentials", "AssumeRoleResult", "AssumeRoleResponse":
            content = f"<{tag}>{content}</{tag}>"
        return Response(200, content.encode())


def save_login(home: Path, token: str, expires_at: float) -> None:
    """As `hf auth login` does after a sign-in through the browser."""
    home.mkdir(exist_ok=True)
    fields = f"hf_token = {token}\nrefresh_token = refresh\nexpires_at = {int(expires_at)}\n"
    (home / "stored_tokens").write_text(f"[login]\n{fields}")
    (home / "token").write_text(token)
