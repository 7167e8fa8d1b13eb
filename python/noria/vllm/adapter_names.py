"""An adapter for the text half of a multimodal model, under the names that vLLM looks for.

transformers may load that half alone, as `model.layers`. vLLM loads the whole, finds a layer by its name in the
checkpoint, and ignores without a word the tensors of an adapter that name none.
"""

import re
from pathlib import Path

_TEXT_ALONE = "base_model.model.model."


def name_as_in_checkpoint(weights: Path, base: Path) -> None:
    """Rewrites an adapter's weights file, if it needs that."""
    from safetensors import safe_open
    from safetensors.torch import load, save_file

    halves = set()
    for shard in base.glob("*.safetensors"):
        with safe_open(shard, "pt") as stored:
            matches = map(re.compile(r"((?:model\.)?language_model\.(?:model\.)?)layers\.").match, stored.keys())
            halves |= {match[1] for match in matches if match}
    tensors = load(weights.read_bytes())
    if len(halves) == 1 and not any("language_model" in name for name in tensors):
        prefix = f"base_model.model.{halves.pop()}"
        save_file({name.replace(_TEXT_ALONE, prefix, 1): values for name, values in tensors.items()}, weights)
