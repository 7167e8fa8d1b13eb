"""From a bucket's URL to the core's bucket."""

from noria import _core


def open_bucket(url: str) -> _core.Bucket:
    return _core.open_bucket(url)
