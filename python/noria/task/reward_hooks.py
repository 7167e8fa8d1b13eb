"""What TRL gives a reward besides the data: `trainer_state`, `log_metric` and `log_extra`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

NAMES = ("trainer_state", "log_metric", "log_extra")
# The doctor, the report and a resume read these.
_OWN_METRICS = re.compile(
    r"step|time|version|format_version|reward|reward_std|frac_zero_std_groups|loss|kl|reference_kl|ratio|entropy|"
    r"grad_norm|learning_rate|prompts|(batch|checkpoint|clip_ratio|completions|eval|perf|replicas|rollout|sample|sync|tokens)/.*"
)


@dataclass(frozen=True)
class TrainerState:
    """The fields of transformers' class that have a meaning here."""

    # Steps that were finished at the time of the call.
    global_step: int = 0
    max_steps: int = 0
    epoch: float = 0.0
    num_train_epochs: int = 0
    # The metrics of the latest steps, each with its `step`.
    log_history: list[dict[str, float]] = field(default_factory=list)
    is_local_process_zero: bool = True
    is_world_process_zero: bool = True


class RewardLog:
    """What one call has logged. It is kept only if the call succeeds."""

    def __init__(self) -> None:
        self.metrics: dict[str, list[float]] = defaultdict(list)
        # Values for each completion.
        self.extras: dict[str, list[Any]] = defaultdict(list)

    def log_metric(self, name: str, value: float) -> None:
        if math.isfinite(number := float(value)):
            self.metrics[f"custom/{name}" if _OWN_METRICS.fullmatch(name) else name].append(number)

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras[str(column)].extend(map(_plain, values))


def _plain(value: Any) -> Any:
    """For a JSON file."""
    value = value.tolist() if hasattr(value, "tolist") else value
    is_plain = value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_plain else str(value)
