"""How a run's replicas spread the model over their workers, as far as its config says."""

import json
import re
from pathlib import Path

from noria.config.settings import Config
from noria.sync.serving_split import serving_split
from noria.sync.shards import ServingSplit

# vLLM takes underscores for dashes, and the last of a repeated flag.
_TENSOR_PARALLEL = re.compile(r"(?<!\S)(?:--tensor[-_]parallel[-_]size|-tp)[= ]([1-9][0-9]*)(?!\S)")
_EXPERT_PARALLEL = re.compile(r"(?<!\S)(?:--enable[-_]expert[-_]parallel|-ep)(?!\S)")


def serving_split_of(config: Config, model_folder: Path) -> ServingSplit | None:
    flags = " ".join(config.launch.replica_args)
    workers = config.replica_tensor_parallel_size or int([1, *_TENSOR_PARALLEL.findall(flags)][-1])
    by_experts = config.replica_expert_parallel
    if by_experts is None:
        by_experts = bool(_EXPERT_PARALLEL.search(flags))
    if workers == 1:
        return None
    return serving_split(json.loads((model_folder / "config.json").read_bytes()), workers, by_experts)
