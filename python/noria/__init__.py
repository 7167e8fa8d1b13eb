"""Asynchronous GRPO on machines that share only a bucket and HTTP."""

from noria._core import BadInput, Corrupt, Error, NotFound, Retryable
from noria.api import train

__all__ = ["BadInput", "Corrupt", "Error", "NotFound", "Retryable", "train"]
