"""Control calls to a router or a replica. Rollouts do not pass through here."""

import http.client
import json
import os
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from noria._core import Error, Retryable, RouterOptions

_MAX_REPLY_BYTES = 16 << 20
_MAX_QUOTED = 300


def router_options_with_secrets() -> RouterOptions:
    options = RouterOptions()
    options.api_key, options.upstream_token, options.hf_token = (
        os.environ.get(name, "").strip() for name in ("NORIA_API_KEY", "NORIA_UPSTREAM_TOKEN", "HF_TOKEN")
    )
    return options


def upstream_token(url: str) -> str | None:
    """The bearer token that `noria route --upstream URL` sends to that replica."""
    return router_options_with_secrets().token_for(url) or None


@dataclass(frozen=True)
class Reply:
    url: str
    status: int
    text: str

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

    def get(self, path: str) -> Reply:
        return self._call("GET", path, None)

    def post(self, path: str, **body: object) -> Reply:
        return self._call("POST", path, json.dumps(body))

    def delete(self, path: str, **body: object) -> Reply:
        return self._call("DELETE", path, json.dumps(body))

    def _call(self, method: str, path: str, body: str | None) -> Reply:
        url, parts = self.url.rstrip("/") + path, urlsplit(self.url)
        headers = {"Content-Type": "application/json"}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token.strip()}"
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
