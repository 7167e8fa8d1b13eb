"""Which of a model's tensors become FP8, and the config that says so to transformers and vLLM."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from noria._core import BadInput
from noria.sync.serving_split import OTHER_TOWER
from noria.sync.shards import Shard

BLOCK = 128

# By name, since a publisher sees no modules. `q_a_proj` is left out: vLLM fuses it with one that blocks do not tile.
_PROJECTIONS = "(q|k|v|o|qkv|q_b|kv_b|out|gate|up|down|gate_up)_proj|in_proj_(qkv|z|qkvz)|w[123]"
_LINEAR = re.compile(rf"(.*\.)?layers\.\d+\.(.*\.)?({_PROJECTIONS})\.weight")
_STACKED_EXPERTS = re.compile(r"(.*\.)?layers\.\d+\.(.*\.)?experts\.(gate_up|up|down)_proj")
# vLLM runs each of these groups as one layer, which has one precision.
_FUSED = re.compile(r"(?<=\.)[qkv]_proj$|(?<=\.)in_proj_(qkv|z)$")


def is_converted(name: str, shape: Sequence[int]) -> bool:
    """Whole blocks must tile it, because transformers misreads a partial one."""
    pattern = {2: _LINEAR, 3: _STACKED_EXPERTS}.get(len(shape))
    if pattern is None or not pattern.fullmatch(name) or OTHER_TOWER.search(name):
        return False
    block_rows = 2 * BLOCK if "gate_up_proj" in name else BLOCK
    return 0 not in shape and shape[-2] % block_rows == 0 and shape[-1] % BLOCK == 0


def tensor_names(folder: Path) -> set[str]:
    from safetensors import safe_open

    names: set[str] = set()
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            names.update(file.keys())
    return names


def as_single_experts(shards: Iterable[tuple[str, Shard]], in_base: Collection[str]) -> Iterator[tuple[str, Shard]]:
    """Stacked experts, cut apart under the base's names. Where transformers widens FP8, it drops a stack's scales."""
    for name, shard in shards:
        if len(shard.shape) != 3 or not is_converted(name, shard.shape):
            yield name, shard
            continue
        experts, _, stack = name.rpartition(".")
        kinds = stack.removesuffix("_proj").split("_")
        if f"{experts}.0.{kinds[0]}_proj.weight" not in in_base:
            raise BadInput(f"FP8 needs each expert of {name} as a tensor of its own, under the name that servers load")
        (first, top, left), rows = shard.offset, shard.shape[1] // len(kinds)
        for place, kind in enumerate(kinds):
            start, end = max(top, place * rows), min(top + shard.local.shape[1], (place + 1) * rows)
            for expert, values in enumerate(shard.local if start < end else (), first):
                part = Shard(values[start - top : end - top], (rows, shard.shape[2]), (start - place * rows, left))
                yield f"{experts}.{expert}.{kind}_proj.weight", part


def scale_name(name: str) -> str:
    return f"{name}_scale_inv"


def modules_left(shapes: dict[str, tuple[int, ...]]) -> list[str]:
    """The modules whose matrices keep their dtype. Raises BadInput if no server could load what that leaves."""
    converted = {_module(name) for name, shape in shapes.items() if is_converted(name, shape)}
    matrices = {name: shape for name, shape in shapes.items() if len(shape) >= 2 and not name.endswith("bias")}
    left = {_module(name) for name, shape in matrices.items() if not is_converted(name, shape)}
    if not converted:
        raise BadInput(f"FP8 would convert no tensor: it needs linear layers whose sides are multiples of {BLOCK}")
    groups = {_FUSED.sub("", module): module for module in converted}
    for module in sorted(left):
        if partner := groups.get(_FUSED.sub("", module)):
            raise BadInput(f"FP8 cannot convert {partner} without all of {module}, which blocks of {BLOCK} do not tile")
    # A loader takes a listed module's children as listed too, and vLLM looks for a layer's experts as a whole.
    parents = {module.rsplit(".", depth)[0] for module in converted for depth in range(1, module.count(".") + 1)}
    experts = {match[0] for module in left if (match := re.match(r".*\.experts(?=\.)", module))}
    return sorted((left | experts | {"lm_head"}) - parents)


def write_base(base_folder: Path, left: Collection[str], folder: Path) -> None:
    """Fills `folder` with links to the base's files, but for a config.json that says that the weights are FP8."""
    for file in base_folder.iterdir():
        if file.name != "config.json":
            (folder / file.name).symlink_to(file.absolute())
    try:
        config = json.loads((base_folder / "config.json").read_text())
    except (OSError, ValueError) as error:
        raise BadInput(f"FP8 needs the config.json of {base_folder}: {error}") from None
    config["quantization_config"] = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": list(left),
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _module(name: str) -> str:
    return name.rpartition(".")[0] or name
