"""Asynchronous GRPO on machines that share only a bucket and HTTP."""

import importlib
from typing import TYPE_CHECKING, Any

from noria._core import BadInput, Corrupt, Error, NotFound, Retryable
from noria.api import train
from noria.store.python_bucket import Bucket
from noria.sync import Cut, Follower, Publisher, Shard

if TYPE_CHECKING:
    from noria.grpo.config import GRPOConfig
    from noria.grpo.trainer import GRPOTrainer

__all__ = [
    "BadInput",
    "Bucket",
    "Corrupt",
    "Cut",
    "Error",
    "Follower",
    "GRPOConfig",
    "GRPOTrainer",
    "NotFound",
    "Publisher",
    "Retryable",
    "Shard",
    "train",
]
# These import transformers, which takes seconds.
_LAZY = {"GRPOConfig": "noria.grpo.config", "GRPOTrainer": "noria.grpo.trainer"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'noria' has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name]), name)
