"""What torchrun tells its processes through their environment."""

import os


def has_ranks() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"


def ranks() -> int:
    return int(os.environ["WORLD_SIZE"]) if has_ranks() else 1


def rank() -> int:
    return int(os.environ["RANK"]) if has_ranks() else 0


def local_rank() -> int:
    return int(os.environ["LOCAL_RANK"])


def local_ranks() -> int:
    """How many are on this machine."""
    return int(os.environ["LOCAL_WORLD_SIZE"]) if has_ranks() else 1


def on_one_machine() -> bool:
    return os.environ["LOCAL_WORLD_SIZE"] == os.environ["WORLD_SIZE"]


def sets(variable: str) -> bool:
    """A child that inherited these would take itself for a rank."""
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
    return variable in names or variable.startswith("TORCHELASTIC_")
