"""Asynchronous GRPO on machines that share only a bucket and HTTP."""

from noria._core import BadInput, Corrupt, Error, NotFound, Retryable
from noria.api import train
from noria.store.python_bucket import Bucket
from noria.sync import Follower, Publisher

__all__ = ["BadInput", "Bucket", "Corrupt", "Error", "Follower", "NotFound", "Publisher", "Retryable", "train"]
