import enum
import os
import socket
from pathlib import Path
from typing import Annotated

import typer

from noria import _core
from noria.commands.listening import announce_and_wait
from noria.machine.cards import find_cards
from noria.machine.devices import choose_device
from noria.store.buckets import open_bucket
from noria.store.hub import model_folder

_DEFAULT = _core.ServeOptions()


class Engine(enum.StrEnum):
    auto = enum.auto()
    builtin = enum.auto()
    vllm = enum.auto()


def _limit(meaning: str, default: object) -> object:
    """Left out, it is each engine's own default."""
    return typer.Option(help=meaning, show_default=f"{default}, or vLLM's own")


def serve(
    model: Annotated[str, typer.Argument(help="A Hub id or a folder.")],
    vllm_flags: Annotated[list[str] | None, typer.Argument(help="After --, more flags for vLLM.")] = None,
    engine: Annotated[
        Engine, typer.Option(help="vllm runs an unpatched `vllm serve`. auto does on a GPU, where it is installed.")
    ] = Engine.builtin,
    bucket: Annotated[str, typer.Option(metavar="URL", help="Follow the versions in this bucket.")] = _DEFAULT.bucket,
    host: str = _DEFAULT.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = _DEFAULT.port,
    served_model_name: Annotated[str | None, typer.Option(help="The base model's name, if not MODEL.")] = None,
    device: Annotated[
        str, typer.Option(help="A torch device; auto is a GPU if there is one. vLLM heeds only cuda:N.")
    ] = "auto",
    threads: Annotated[int | None, typer.Option(min=1, help="By default, every core.")] = None,
    kv_cache_gib: Annotated[float | None, _limit("The KV cache's size.", "1, on a GPU what its share leaves")] = None,
    gpu_memory_utilization: Annotated[
        float | None,
        typer.Option(
            help="Its share of the card, weights included.", show_default=f"{_DEFAULT.gpu_memory_utilization}"
        ),
    ] = None,
    max_model_len: Annotated[int, typer.Option(min=0, help="0 is all that fits.")] = _DEFAULT.max_model_len,
    max_num_seqs: Annotated[int | None, _limit("Completions in one step.", "128, on a GPU 256")] = None,
    max_num_batched_tokens: Annotated[int | None, _limit("Tokens in one step.", "512, on a GPU 4096")] = None,
    max_loras: Annotated[int, typer.Option(help="Adapters kept. 0 turns vLLM's LoRA off.")] = _DEFAULT.max_loras,
    max_lora_rank: Annotated[int | None, _limit("The highest rank of an adapter.", _DEFAULT.max_lora_rank)] = None,
    bf16: Annotated[bool | None, typer.Option(help="Multiply in bf16; by default on a GPU. Not for vLLM.")] = None,
) -> None:
    """Serve a model on vLLM's completion and adapter routes. If NORIA_API_KEY is set, requests must carry it.

    Example: noria serve HuggingFaceTB/SmolLM2-135M-Instruct --bucket runs/quickstart/bucket
    """
    if vllm_flags and engine is not Engine.vllm:
        raise _core.BadInput(f"unexpected argument {vllm_flags[0]}: only --engine vllm takes more flags")
    if gpu_memory_utilization is not None and not 0 < gpu_memory_utilization <= 1:
        raise _core.BadInput(f"--gpu-memory-utilization must be above 0 and at most 1, not {gpu_memory_utilization}")
    free_port = _check_address(host, port)
    followed = open_bucket(bucket) if bucket else None

    if engine is Engine.auto:
        engine = _best_engine(device, bf16)
        max_loras = max_loras if engine is Engine.vllm else max_loras or 1
    if engine is Engine.vllm:
        from noria.vllm.command import become_vllm, share_that_is_free, supported_rank

        flags = {
            "host": host,
            "port": free_port,
            "served-model-name": served_model_name,
            "kv-cache-memory-bytes": kv_cache_gib and int(kv_cache_gib * 2**30),
            "gpu-memory-utilization": share_that_is_free(gpu_memory_utilization, device),
            "max-model-len": max_model_len or -1,
            "max-num-seqs": max_num_seqs,
            "max-num-batched-tokens": max_num_batched_tokens,
            "max-loras": max_loras or None,
            "max-lora-rank": supported_rank(max_lora_rank) if max_loras and max_lora_rank else None,
        }
        become_vllm(model, flags, vllm_flags or [], bucket, device, threads)

    options = _core.ServeOptions()
    options.served_model_name, options.model.device, options.model.bf16 = served_model_name or model, device, bf16
    options.host, options.port, options.api_key = host, port, os.environ.get("NORIA_API_KEY", "").strip()
    limits = {
        "kv_cache_gib": kv_cache_gib,
        "gpu_memory_utilization": gpu_memory_utilization,
        "max_model_len": max_model_len,
        "max_num_seqs": max_num_seqs,
        "max_num_batched_tokens": max_num_batched_tokens,
        "max_loras": max_loras,
        "max_lora_rank": max_lora_rank,
    }
    for name, value in limits.items():
        if value is not None:
            setattr(options, name, value)
    _run_builtin(model, options, followed, threads)


def _best_engine(device: str, bf16: bool | None) -> Engine:
    from noria.vllm.installation import has_vllm_for_a_gpu, suits_vllm

    return Engine.vllm if suits_vllm(device, bf16) and find_cards([]) and has_vllm_for_a_gpu() else Engine.builtin


def _run_builtin(model: str, options: _core.ServeOptions, bucket: _core.Bucket | None, threads: int | None) -> None:
    folder = model_folder(model, check=_check_config)

    from noria import engine
    from noria.replica.text import text_codec

    engine.use_threads(threads)
    options.model.device = choose_device(options.model.device)
    replica = engine.Replica(folder, options, text_codec(folder), bucket)
    try:
        announce_and_wait(replica.url)
    finally:
        replica.close()


def _check_config(folder: Path) -> None:
    from noria import engine

    engine.read_model_config(folder)


def _check_address(host: str, port: int) -> int:
    """Returns the port, or a free one for 0. The server would fail too, but only after the download and the load."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.create_server(address, family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise _core.BadInput(f"cannot listen on {host}:{port}: {error.strerror}") from None
