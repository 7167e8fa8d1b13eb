"""A Hugging Face bucket through `huggingface_hub`, for users with a token and no keys for the S3 gateway."""

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from huggingface_hub import HfApi, get_session, get_token
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    are_progress_bars_disabled,
    build_hf_headers,
    disable_progress_bars,
    enable_progress_bars,
    hf_raise_for_status,
)

from noria import _core
from noria._core import BadInput, Error, NotFound, Retryable
from noria.store.calls import RetryAfter
from noria.store.python_bucket import Bucket

_TIMEOUT_S = 60
_PATIENCE_S = 120
_POLL_INTERVAL_S = 5
_IN_MEMORY_BYTES = 32 << 20
_MAX_REDIRECTS = 5
_SOURCE = "the credentials in HF_TOKEN or the saved login"


class HubBucket(Bucket):
    def __init__(self, url: str) -> None:
        place = _core.BucketUrl.parse(url)
        super().__init__(place.url, poll_interval_s=_POLL_INTERVAL_S, patience_s=_PATIENCE_S)
        self._id, self._prefix = f"{place.owner}/{place.bucket}", place.prefix
        self._api = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
        self._api_url = f"{self._api.endpoint}/api/buckets/{self._id}"

    def upload(self, key: str, pieces: Iterator[bytes]) -> bool:
        """The Hub has no conditional write, so this looks first, and is atomic only within this process."""
        with _spooled(pieces) as content, _uploads.alone(f"{self.url}/{key}"), self._signed_in("write") as token:
            with contextlib.suppress(NotFound), self._object(key, "bytes=0-0", token):
                return False
            try:
                self._api.batch_bucket_files(self._id, add=[(content, self._prefix + key)], token=token)
            except HfHubHTTPError:
                raise
            except Exception:
                # Xet's errors carry no status, so the Hub is asked whether it was the one that refused.
                with self._get(f"{self._api_url}/xet-write-token", token) as response:
                    hf_raise_for_status(response)
                raise
            return True

    def download(self, key: str, start: int) -> Iterator[bytes]:
        with self._signed_in("read") as token, self._object(key, f"bytes={start}-", token) as response:
            # There are no bytes from there on.
            if response.status_code == 416:
                return
            unwanted = 0 if response.status_code == 206 else start
            for piece in response.iter_raw():
                yield piece[unwanted:]
                unwanted = max(0, unwanted - len(piece))

    def listing(self, folder: str) -> Iterator[str]:
        """Not by `list_bucket_tree`, which waits forever for a silent connection, and hides the quota."""
        page = f"{self._api_url}/tree/{quote(self._prefix + folder, safe='')}?recursive=true"
        with self._signed_in("read") as token:
            while page:
                with self._get(page, token) as response:
                    if response.status_code == 404:
                        # It may be only the folder that is missing.
                        self._api.bucket_info(self._id, token=token)
                        return
                    hf_raise_for_status(response)
                    response.read()
                if quota := _core.Quota.parse(response.headers.get("RateLimit", "")):
                    self.poll_interval_s = max(_POLL_INTERVAL_S, quota.poll_interval_s)
                paths = (entry["path"] for entry in response.json() if entry["type"] == "file")
                yield from (path.removeprefix(self._prefix) for path in paths)
                page = response.links.get("next", {}).get("url", "")

    def delete(self, key: str) -> None:
        with self._signed_in("write") as token:
            self._api.batch_bucket_files(self._id, delete=[self._prefix + key], token=token)

    @contextlib.contextmanager
    def _object(self, key: str, span: str, token: str | bool) -> Iterator[Any]:
        """By a route whose quota is five times the API's."""
        url = f"{self._api.endpoint}/buckets/{self._id}/resolve/{quote(self._prefix + key, safe='')}"
        with self._get(url, token, {"Range": span, "Accept-Encoding": "identity"}) as response:
            # With the allowance for downloads spent, a run must still find its keys free and write a last checkpoint.
            if response.status_code == 404 or (response.status_code == 402 and key not in self.listing(key)):
                raise NotFound(f"there is no object {self.url}/{key}")
            if response.status_code != 416:
                hf_raise_for_status(response)
            yield response

    @contextlib.contextmanager
    def _get(self, url: str, token: str | bool, headers: dict[str, str] | None = None) -> Iterator[Any]:
        """The answer after any redirects. Only the Hub's own refusals count: another host's are passing faults."""
        session = get_session()
        headers = build_hf_headers(token=token, headers=headers)
        first = request = session.build_request("GET", url, headers=headers, timeout=_TIMEOUT_S)
        for _ in range(_MAX_REDIRECTS + 1):
            with contextlib.closing(session.send(request, stream=True, follow_redirects=False)) as response:
                status = response.status_code
                if request.url.netloc != first.url.netloc and status // 100 in (4, 5) and status != 416:
                    raise Retryable(f"the host that it redirects to answers HTTP {status}")
                if not response.is_success:
                    response.read()
                if status // 100 != 3:
                    yield response
                    return
            # The client leaves the token out of a request to another host.
            if response.next_request is None:
                break
            request = response.next_request
            if first.url.scheme == "https" and request.url.scheme != "https":
                raise Error(f"{self.url} redirects to a host without TLS")
        raise Retryable(f"HTTP {status} leads nowhere")

    @contextlib.contextmanager
    def _signed_in(self, purpose: str) -> Iterator[str | bool]:
        """Gives the present token, which the library renews before a login expires, and names what goes wrong."""
        token: str | bool = get_token() or False
        if _limit_wait not in (hooks := get_session().event_hooks["request"]):
            hooks.append(_limit_wait)
        try:
            yield token
        except Error:
            raise
        except HfHubHTTPError as error:
            if error.response.status_code == 401 and token != (get_token() or False):
                raise Retryable("the token has been replaced") from None
            raise self._refusal(error, purpose) from None
        except OfflineModeIsEnabled:
            raise BadInput(f"{self.url} is out of reach, since HF_HUB_OFFLINE is set") from None
        except Exception as error:
            # The network's and Xet's errors are not quoted, since they can hold a signed URL.
            cause = getattr(error, "strerror", None) or "the transfer failed"
            raise Retryable(f"{type(error).__name__}: {cause}") from None

    def _refusal(self, error: HfHubHTTPError, purpose: str) -> Error:
        status, headers = error.response.status_code, error.response.headers
        cause = f"HTTP {status}: {' '.join((error.server_message or 'the Hub refused').split())[:300]}"
        if status == 401:
            return BadInput(f"{self.url} does not accept {_SOURCE} ({cause})")
        if status == 402 or (status in (400, 403) and "storage" in cause.lower()):
            limit = "storage" if "storage" in cause.lower() else "allowance for downloads"
            return BadInput(f"cannot {purpose} {self.url}: the account's {limit} is used up ({cause})")
        if status == 403 and purpose == "write":
            return BadInput(f"{self.url} is read-only for {_SOURCE} ({cause})")
        if status == 403:
            return BadInput(f"{_SOURCE} may not read {self.url} ({cause})")
        if status == 404:
            return BadInput(f"the bucket of {self.url} does not exist; create it first ({cause})")
        # A batch can fail inside a 200.
        if status // 100 == 4 and status not in (408, 409, 429):
            return Error(f"cannot {purpose} {self.url}: {cause}")
        quota = _core.Quota.parse(headers.get("RateLimit", ""))
        quota_s = quota.renewed_in_s if quota and quota.remaining == 0 else 0
        return RetryAfter(cause, max(quota_s, _core.retry_after_s(headers.get("Retry-After", ""))))


class _Uploads:
    """Those of this process."""

    def __init__(self) -> None:
        self._urls: set[str] = set()
        self._changed = threading.Condition()
        self._showed_bars = False

    @contextlib.contextmanager
    def alone(self, url: str) -> Iterator[None]:
        """Waits for another upload of this object. The library shows no progress bars while there is any."""
        with self._changed:
            self._changed.wait_for(lambda: url not in self._urls)
            if not self._urls and not are_progress_bars_disabled():
                self._showed_bars = True
                disable_progress_bars()
            self._urls.add(url)
        try:
            yield
        finally:
            with self._changed:
                self._urls.remove(url)
                if not self._urls and self._showed_bars:
                    self._showed_bars = False
                    enable_progress_bars()
                self._changed.notify_all()


_uploads = _Uploads()


@contextlib.contextmanager
def _spooled(pieces: Iterator[bytes]) -> Iterator[bytes | str]:
    """The bytes, or if they are many, the path of a file that has no name and so cannot outlive this process."""
    with tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES) as file:
        for piece in pieces:
            file.write(piece)
        is_large = file.tell() > _IN_MEMORY_BYTES
        file.seek(0)
        yield f"/proc/self/fd/{file.fileno()}" if is_large else file.read()


def _limit_wait(request: Any) -> None:
    """The library's own calls take no timeout, and its session is shared with the user's."""
    if request.url.path.startswith("/api/buckets/") and request.extensions["timeout"]["read"] is None:
        request.extensions["timeout"] = dict.fromkeys(request.extensions["timeout"], _TIMEOUT_S)
