"""Asynchronous GRPO on machines that share only a bucket and HTTP."""

from noria._core import BadInput, Corrupt, Error, NotFound, Retryable
from noria.api import train
from noria.sync import Follower, Publisher

__all__ = ["BadInput", "Corrupt", "Error", "Follower", "NotFound", "Publisher", "Retryable", "train"]
