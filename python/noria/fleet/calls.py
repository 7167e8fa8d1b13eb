"""Control calls to a router or a replica. Rollouts do not pass through here."""

import http.client
import json
import os
import time
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from noria._core import Error, Retryable, RouterOptions

_MAX_REPLY_BYTES = 16 << 20
_MAX_QUOTED = 300
_PAUSES_AFTER_DENIAL_S = (0.5, 1, 2)


def router_options_with_secrets() -> RouterOptions:
    options = RouterOptions()
    names = "NORIA_API_KEY", "NORIA_UPSTREAM_TOKEN", "NORIA_UPSTREAM_KEY", "HF_TOKEN"
    secrets = (os.environ.get(name, "").strip() for name in names)
    options.api_key, options.upstream_token, options.upstream_key, options.hf_token = secrets
    return options


@dataclass(frozen=True)
class Reply:
    url: str
    status: int
    text: str

    @property
    def is_denial(self) -> bool:
        return self.status in (401, 403)

    @property
    def is_gateways_denial(self) -> bool:
        """A gateway's may pass. vLLM and Noria refuse a key with these very words, and mean it."""
        return self.is_denial and "".join(self.text.split()) != '{"error":"Unauthorized"}'

    def expect_success(self) -> None:
        if self.status != 200:
            kind = Retryable if self.status in (429, 502, 503, 504) else Error
            raise kind(f"{self.url} answered {self.status}: {' '.join(self.text.split())[:_MAX_QUOTED]}")

    def json(self) -> Any:
        self.expect_success()
        try:
            return json.loads(self.text)
        except (ValueError, RecursionError):
            raise Error(f"{self.url} did not answer with JSON") from None


@dataclass(frozen=True, repr=False)
class Endpoint:
    """Its calls raise Retryable if no answer comes. They follow no redirect, so the token goes nowhere else."""

    url: str
    token: str | None = None
    timeout_s: float = 60
    # The server's own, where a gateway takes the token.
    key: str | None = None

    def get(self, path: str) -> Reply:
        return self._call("GET", path, None)

    def post(self, path: str, **body: object) -> Reply:
        return self._call("POST", path, json.dumps(body))

    def delete(self, path: str, **body: object) -> Reply:
        return self._call("DELETE", path, json.dumps(body))

    def _call(self, method: str, path: str, body: str | None) -> Reply:
        pauses = list(_PAUSES_AFTER_DENIAL_S if self.token else ())
        while (reply := self._send(method, path, body)).is_gateways_denial and pauses:
            time.sleep(pauses.pop(0))
        return reply

    def _send(self, method: str, path: str, body: str | None) -> Reply:
        url, parts = self.url.rstrip("/") + path, urlsplit(self.url)
        headers = {"Content-Type": "application/json"}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token.strip()}"
        if self.key:
            headers["X-Noria-Key"] = self.key
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        try:
            with closing(connect(parts.netloc, timeout=self.timeout_s)) as connection:
                connection.request(method, parts.path.rstrip("/") + path, body, headers)
                reply = connection.getresponse()
                return Reply(url, reply.status, reply.read(_MAX_REPLY_BYTES).decode(errors="replace"))
        except (OSError, http.client.HTTPException) as error:
            raise Retryable(f"no answer from {url}: {error}") from None
        except ValueError:
            # Its text would quote the header.
            raise Error(f"the token for {self.url} is not valid in a header") from None


def upstream(url: str, timeout_s: float = Endpoint.timeout_s) -> Endpoint:
    """With the credentials that `noria route --upstream URL` sends to that replica."""
    options = router_options_with_secrets()
    return Endpoint(url, options.token_for(url) or None, timeout_s, options.upstream_key or None)
