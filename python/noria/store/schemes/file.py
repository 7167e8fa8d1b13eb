"""Folders, by their path or a file:// URL."""

from noria import _core
from noria._core import BadInput


def open_bucket(url: str) -> _core.Bucket:
    if not (path := url.removeprefix("file://")):
        raise BadInput("the bucket's path is empty")
    return _core.open_folder(path)
