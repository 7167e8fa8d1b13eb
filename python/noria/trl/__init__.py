"""Full weights from TRL's `AsyncGRPOTrainer` to replicas, as deltas in a bucket. docs/trl.md describes how."""

from noria.trl.trainer import AsyncGRPOTrainer
from noria.trl.transfer import WeightTransfer

__all__ = ["AsyncGRPOTrainer", "WeightTransfer"]
