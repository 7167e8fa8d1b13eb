"""From a bucket's URL to the bucket, by the module of noria.store.schemes that has the scheme's name."""

import importlib
import pkgutil
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from types import ModuleType

from noria import _core
from noria._core import BadInput
from noria.store import schemes


@dataclass(frozen=True)
class Access:
    """What another machine needs to open a bucket."""

    # Environment variables, secrets among them.
    variables: dict[str, str] = field(default_factory=dict, repr=False)
    # The contents of files that hold no secret, by the variable that must name each.
    files: dict[str, bytes] = field(default_factory=dict)
    # In seconds since 1970.
    expires_at: float | None = None


def open_bucket(url: str) -> _core.Bucket:
    """Raises BadInput for wrong credentials, or for a bucket on the network that does not exist."""
    store = _store_of(url)
    opened: Future[_core.Bucket] = Future()

    def attempt() -> None:
        try:
            opened.set_result(store.open_bucket(url))
        except Exception as error:
            opened.set_exception(error)

    # An endpoint that is down is tried for minutes, during which this thread must be free to see Ctrl-C.
    (opener := threading.Thread(target=attempt, daemon=True)).start()
    opener.join()
    return opened.result()


def bucket_access(url: str) -> Access:
    """It does not contact the bucket. The Hub's token is not included."""
    store = _store_of(url)
    return store.access(url) if hasattr(store, "access") else Access()


def _store_of(url: str) -> ModuleType:
    scheme = url.partition("://")[0] if "://" in url else "file"
    known = sorted(module.name for module in pkgutil.iter_modules(schemes.__path__))
    if scheme not in known:
        # Only the scheme is quoted: the rest may hold credentials.
        choices = ", ".join(f"{name}://" for name in known)
        raise BadInput(f"{scheme}:// buckets are not supported; give a folder or one of {choices}")
    return importlib.import_module(f"{schemes.__name__}.{scheme}")
