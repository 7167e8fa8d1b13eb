"""Which engine can serve a model."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from noria._core import BadInput
from noria.models.description import describe
from noria.models.native import why_not_native, why_slow_on
from noria.store.hub import ADAPTER_CONFIG, ModelFiles


def choose_engine(
    wanted: str, files: ModelFiles, targets: Sequence[str], *, device: str, load_in_4bit: bool, trust_remote_code: bool
) -> tuple[str, str]:
    """`builtin` or `transformers`, and the same for the user, with the reason. The weights are not needed yet.

    `targets` are the target modules of adapters to come. Raises BadInput if the `wanted` engine cannot serve them all.
    """
    obstacle = None if wanted == "transformers" else why_not_native(files, load_in_4bit, targets)
    if wanted == "auto":
        obstacle = obstacle or why_slow_on(device, files)
    if wanted != "transformers" and not obstacle:
        return "builtin", "the builtin engine"
    if wanted == "builtin":
        raise BadInput(f"the builtin engine cannot serve {files.name}: {obstacle}; try the transformers engine")
    describe(files.folder, trust_remote_code)
    return "transformers", "the transformers engine" + (f" (the builtin one cannot: {obstacle})" if obstacle else "")


def why_not_vllm(folder: Path, load_in_4bit: bool) -> str | None:
    """Why it would sample from other weights than those that are trained, or None."""
    if load_in_4bit and _has_experts(json.loads((folder / "config.json").read_bytes())):
        return "in 4-bit it quantizes a model's experts too, which transformers does not"
    return None


def _has_experts(config: dict[str, Any]) -> bool:
    counts = (value for key, value in config.items() if key.endswith("_experts"))
    parts = (value for value in config.values() if isinstance(value, dict))
    return any(isinstance(count, int) and count > 1 for count in counts) or any(map(_has_experts, parts))


def highest_rank(adapter: Path | None) -> int:
    """Among the layers of a PEFT folder, or 0."""
    if not adapter:
        return 0
    options = json.loads((adapter / ADAPTER_CONFIG).read_bytes())
    return int(max([options.get("r") or 0, *(options.get("rank_pattern") or {}).values()]))
