"""What a user's sbatch options ask for, and the cores that go with that."""

import math
import re
from collections.abc import Sequence

CORES_A_GPU = 8


def nodes(options: Sequence[str]) -> int:
    return int(_last(r"(?:--nodes=|-N)(\d+)", options) or 1)


def gpus_a_node(options: Sequence[str]) -> int:
    """0 if they name no GPU."""
    if total := _last(r"(?:--gpus=|-G)(?:.*:)?(\d+)$", options):
        return math.ceil(int(total) / nodes(options))
    each = _last(r"(?:--gpus-per-\w+=(?:.*:)?|--gres=(?:.*,)?gpu:(?:[^,]*:)?)(\d+)(?:,|$)", options)
    return int(each or any(re.match(r"--gres=(.*,)?gpu", option) for option in options))


def partition(options: Sequence[str]) -> str | None:
    return _last(r"(?:--partition=|-p)(.+)", options)


def settle_the_cores(options: Sequence[str]) -> bool:
    return any(option.startswith(("--cpus-per-", "-c", "--exclusive", "--mincpus")) for option in options)


def cores_a_share(node_cores: Sequence[int], shares: int) -> int:
    """The most, up to CORES_A_GPU, with which these nodes can run all of a launch's GPUs or jobs at once."""
    return next((n for n in range(CORES_A_GPU, 0, -1) if sum(cores // n for cores in node_cores) >= shares), 1)


def _last(pattern: str, options: Sequence[str]) -> str | None:
    return next((match[1] for option in reversed(options) if (match := re.match(pattern, option))), None)
