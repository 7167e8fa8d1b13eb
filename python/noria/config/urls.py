"""The URLs that a config may hold."""

from contextlib import suppress
from urllib.parse import urlsplit


def replica_url(url: str) -> str:
    """As the router takes it. The ValueError does not quote the URL, which may hold a secret."""
    if "@" in url:
        raise ValueError("a URL in replicas must hold no password; put the key in NORIA_UPSTREAM_TOKEN")
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.query:
            # OpenAI clients are given the /v1 too.
            return url.strip().rstrip("/").removesuffix("/v1")
    raise ValueError("replicas must hold URLs with no query, such as http://10.0.0.5:8000")


def teacher_address(text: str) -> tuple[str, str]:
    """The server, and the name of its model after a `#`, if there is one. It fails as `replica_url` does."""
    url, _, name = text.partition("#")
    try:
        return replica_url(url), name
    except ValueError:
        raise ValueError(
            "teacher_model must be a model, or a URL with no password or query, such as http://10.0.0.5:8000; "
            "put the key in NORIA_TEACHER_TOKEN"
        ) from None
