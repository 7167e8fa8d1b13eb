"""The base of a store that is written in Python."""

from collections.abc import Iterable, Iterator

from noria import _core
from noria.store.calls import fields, serve


class Bucket(_core.PythonBucket):
    """A subclass gives the four methods below. The core calls them from many threads at once.

    The core checks keys, sorts listings, and repeats for `patience_s` a call that raises `Retryable`, `ConnectionError`
    or `TimeoutError`. `BadInput` or `PermissionError` says that only the user can mend the fault. Messages are shown,
    so they must hold no secret.

    Args:
        url: For messages.
        poll_interval_s: The pause between a follower's looks for a new version. It may be set again at any time.
        parallelism: How many objects are worth moving at once.
    """

    def __init__(self, url: str, *, poll_interval_s: float = 1, parallelism: int = 8, patience_s: float = 120) -> None:
        super().__init__(url, poll_interval_s, parallelism, patience_s)

    def upload(self, key: str, pieces: Iterator[bytes]) -> bool:
        """Creates the object whole or not at all. If the key is taken, it changes nothing and returns False."""
        raise NotImplementedError

    def download(self, key: str, start: int) -> Iterable[bytes]:
        """The object's bytes from `start` on. Raises `NotFound` or `FileNotFoundError` if there is none."""
        raise NotImplementedError

    def listing(self, folder: str) -> Iterable[str]:
        """The keys at any depth under the folder, in any order. Other keys may be among them."""
        raise NotImplementedError

    def delete(self, key: str) -> None:
        """A missing object is not an error."""
        raise NotImplementedError

    def _serve(self, call: _core.Call) -> None:
        serve(call, self._answer)

    def _answer(self, request: list[str], sent: Iterator[bytes]) -> Iterable[bytes]:
        match request:
            case "upload", key:
                return fields(["created" if self.upload(key, sent) else "taken"])
            case "download", key, start:
                return self.download(key, int(start))
            case "listing", folder:
                return fields(self.listing(folder))
            case "delete", key:
                self.delete(key)
        return []
