"""Whether a server's settings suit a run. Each complaint says what to change."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from noria._core import BucketUrl
from noria.config.settings import Config
from noria.fleet.engines import why_not_vllm
from noria.store.hub import ModelFiles
from noria.vllm.command import supported_rank

Json = Mapping[str, Any]

VERSION_NAME = re.compile(r"v\d+-[0-9a-f]{12}")
# As /server_info names the method.
_FOUR_BITS = "bitsandbytes"
_PLAIN_CACHES = ("auto", "bfloat16", "float16", "float32")


def objects_folder(config: Config) -> Path | None:
    """Where a server that mounts the bucket finds its adapters, or None if it cannot be mounted."""
    url = config.bucket_url
    if "://" in url and not url.startswith("file://"):
        return Path(config.bucket_mount, BucketUrl.parse(url).prefix, "objects") if config.bucket_mount else None
    return Path(url2pathname(urlsplit(url).path) if "://" in url else url).absolute() / "objects"


def complaints(config: Config, files: ModelFiles, models: Sequence[Json], info: Json) -> list[str]:
    """`models` is the data of /v1/models, and `info` the answer to /server_info?config_format=json."""
    settings = info["vllm_config"]
    found = [*_about_the_model(config, files, models, settings), *_about_adapters(config, settings)]
    found += _about_precision(config, files, settings)
    found += _about_candidates(config, info)
    # Only Noria's own engines name themselves.
    if "engine" not in info and (obstacle := why_not_vllm(files.folder, config.load_in_4bit)):
        found.append(f"{obstacle}: start it with `noria serve --engine transformers --load-in-4bit`")
    if not info.get("follower"):
        found += _about_loading_by_path(config, models, info)
    return found


def _about_the_model(config: Config, files: ModelFiles, models: Sequence[Json], settings: Json) -> Iterator[str]:
    model = settings["model_config"]
    names = [card["id"] for card in models if not card.get("parent")]
    # For a run that starts from an adapter, a server may go by the base's name.
    if not {*map(_as_folder, [config.model, files.name])} & {*map(_as_folder, [*names, model["model"]])}:
        yield (
            f"it serves {names[0]}, not {config.model}: start it with that model, or with "
            f"--served-model-name {config.model} if it is the same one"
        )
    # At temperature 1 the rollout's requests leave the distribution as it is.
    usable = ["processed_logprobs", *(["raw_logprobs"] if config.temperature == 1 else [])]
    if model["logprobs_mode"] not in usable:
        yield f"its {model['logprobs_mode']} would bias the importance ratios: add --logprobs-mode processed_logprobs"
    if model["max_model_len"] <= config.max_completion_length:
        yield (
            f"its context of {model['max_model_len']} tokens cannot hold a prompt and max_completion_length "
            f"({config.max_completion_length}): raise --max-model-len"
        )
    cap = (model.get("override_generation_config") or {}).get("max_new_tokens")
    if cap is not None and cap < config.max_completion_length:
        yield f"it would cut every answer at {cap} tokens: take max_new_tokens out of --override-generation-config"
    if (size := settings["parallel_config"]["data_parallel_size"]) > 1:
        yield f"a version would reach only one of its {size} engines: use --data-parallel-size 1, and a URL for each"


def _about_candidates(config: Config, info: Json) -> Iterator[str]:
    returns_them, is_vllm = info["vllm_config"]["model_config"].get("return_sampling_mask"), "engine" not in info
    if config.truncates and not returns_them:
        cure = "add --return-sampling-mask --enable-scale-out" if is_vllm else "upgrade its Noria"
        yield f"it does not return the candidates of each token, which top_p, top_k and min_p need: {cure}"
    if returns_them and is_vllm and not config.truncates:
        yield "it refuses requests without top_k: start it without --return-sampling-mask, or set top_k"


def _about_precision(config: Config, files: ModelFiles, settings: Json) -> Iterator[str]:
    """Such a server samples from another policy than the trainer's, and the clip then drops part of the gradient."""
    otherwise = "or set allow_quantized_replicas = true"
    method = settings["model_config"].get("quantization")
    in_4bit = config.load_in_4bit or _is_stored_in_4bit(files.folder)
    if in_4bit and method != _FOUR_BITS:
        yield "the run trains on a 4-bit base, and it serves another: start it with `noria serve --load-in-4bit`"
    if config.allow_quantized_replicas:
        return
    if method and not in_4bit:
        flag = "--load-in-4bit" if method == _FOUR_BITS else "--quantization"
        yield f"its weights are quantized ({method}): start it without {flag}, {otherwise}"
    if (kind := settings.get("cache_config", {}).get("cache_dtype", "auto")) not in _PLAIN_CACHES:
        yield f"its KV cache is quantized ({kind}): use --kv-cache-dtype auto, {otherwise}"


def _is_stored_in_4bit(folder: Path) -> bool:
    stored = json.loads((folder / "config.json").read_bytes()).get("quantization_config")
    return bool(stored) and stored.get("quant_method", _FOUR_BITS) == _FOUR_BITS


def _as_folder(name: str) -> Path:
    return Path(name).resolve()


def _about_adapters(config: Config, settings: Json) -> Iterator[str]:
    if not config.use_peft:
        return
    lora, slots = settings["lora_config"], config.adapter_slots
    rank = f"--max-lora-rank {supported_rank(config.lora_r)}"
    if not lora:
        yield f"it takes no adapters: add --enable-lora {rank} --max-loras {slots}"
        return
    if lora["max_lora_rank"] < config.lora_r:
        yield f"it takes ranks up to {lora['max_lora_rank']}, and lora_r is {config.lora_r}: use {rank}"
    if lora["max_loras"] < slots:
        yield (
            f"it holds {lora['max_loras']} adapters, and max_staleness = {config.max_staleness} needs {slots}: "
            f"use --max-loras {slots}"
        )


def _about_loading_by_path(config: Config, models: Sequence[Json], info: Json) -> Iterator[str]:
    folder = objects_folder(config)
    if not config.use_peft or folder is None:
        what = "adapters that are not in a folder" if config.use_peft else "full weights"
        cure = f"start it with `noria serve --bucket {config.bucket_url}`"
        yield f"it follows no bucket, which {what} need: {cure}" + (", or set bucket_mount" if config.use_peft else "")
        return
    if not info["vllm_env"].get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", True):
        yield "it neither follows a bucket nor loads adapters: set VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 for it"
    if 0 < config.keep_versions < config.adapter_slots:
        yield f"it may read an adapter again after it is pruned: set keep_versions = {config.adapter_slots} or more"
    foreign = [c["id"] for c in models if VERSION_NAME.fullmatch(c["id"]) and folder not in Path(c["root"]).parents]
    if foreign:
        yield f"it holds {foreign[0]}, an adapter of another run: end that run, or restart the server"
