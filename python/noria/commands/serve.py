import contextlib
import enum
import os
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

from noria import _core
from noria.commands.listening import announce_and_wait
from noria.fleet.engines import choose_engine, highest_rank, why_not_vllm
from noria.machine.cards import find_cards
from noria.machine.devices import choose_device
from noria.store.buckets import open_bucket
from noria.store.hub import ModelFiles, is_adapter, open_model, was_trained_in_4bit

_DEFAULT = _core.ServeOptions()
# vLLM's own limit.
_VLLM_RANK = 16


class Engine(enum.StrEnum):
    auto = enum.auto()
    builtin = enum.auto()
    transformers = enum.auto()
    vllm = enum.auto()


def _limit(meaning: str, default: object) -> object:
    """Left out, it is each engine's own default."""
    return typer.Option(help=meaning, show_default=f"{default}, or vLLM's own")


def serve(
    model: Annotated[str, typer.Argument(help="A model's or an adapter's Hub id or folder.")],
    vllm_flags: Annotated[list[str] | None, typer.Argument(help="After --, more flags for vLLM.")] = None,
    engine: Annotated[
        Engine | None,
        typer.Option(
            help="vllm runs an unpatched `vllm serve`. auto does on a GPU, where it is installed.",
            show_default="builtin where it can, else transformers",
        ),
    ] = None,
    bucket: Annotated[str, typer.Option(metavar="URL", help="Follow the versions in this bucket.")] = _DEFAULT.bucket,
    host: str = _DEFAULT.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = _DEFAULT.port,
    served_model_name: Annotated[str | None, typer.Option(help="The base model's name, if not MODEL.")] = None,
    tokenizer: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="The tokenizer's folder, if not the model's.")
    ] = None,
    load_in_4bit: Annotated[bool, typer.Option("--load-in-4bit", help="Quantize the base to NF4.")] = False,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the code in the model's repository.")
    ] = False,
    device: Annotated[
        str, typer.Option(help="A torch device; auto is a GPU if there is one. vLLM heeds only cuda:N.")
    ] = "auto",
    threads: Annotated[int | None, typer.Option(min=1, help="By default, every core.")] = None,
    kv_cache_gib: Annotated[
        float | None, _limit("The KV cache's size.", "a third of the free memory, on a GPU what its share leaves")
    ] = None,
    colocated_replicas: Annotated[
        int, typer.Option(min=1, help="How many replicas on this machine's CPU divide that third.")
    ] = _DEFAULT.colocated_replicas,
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
    lora_target_module: Annotated[
        list[str] | None, typer.Option(help="A module that adapters will target, for the choice of engine. Repeat it.")
    ] = None,
    bf16: Annotated[bool | None, typer.Option(help="Multiply in bf16; by default on a GPU. Not for vLLM.")] = None,
    return_sampling_mask: Annotated[
        bool,
        typer.Option(
            "--return-sampling-mask", help="For a run with top_p, top_k or min_p. Only vLLM needs to be told."
        ),
    ] = False,
    stock: Annotated[
        bool, typer.Option("--stock", help="vLLM without Noria's follower and worker. It takes adapters by path.")
    ] = False,
) -> None:
    """Serve a model on vLLM's completion and adapter routes. If NORIA_API_KEY is set, requests must carry it.

    Example: noria serve HuggingFaceTB/SmolLM2-135M-Instruct --bucket runs/quickstart/bucket
    """
    if vllm_flags and engine is not Engine.vllm:
        raise _core.BadInput(f"unexpected argument {vllm_flags[0]}: only --engine vllm takes more flags")
    if stock and (bucket or engine is not Engine.vllm):
        raise _core.BadInput("--stock goes with --engine vllm, and without --bucket")
    if gpu_memory_utilization is not None and not 0 < gpu_memory_utilization <= 1:
        raise _core.BadInput(f"--gpu-memory-utilization must be above 0 and at most 1, not {gpu_memory_utilization}")
    free_port = _check_address(host, port)
    followed = open_bucket(bucket) if bucket else None

    on_vllm = engine is Engine.vllm or (engine is Engine.auto and _prefers_vllm(device, bf16))
    # Any other name is left to vLLM, which knows more places than the Hub.
    files = open_model(model, trust_remote_code) if on_vllm and (load_in_4bit or _names_an_adapter(model)) else None
    load_in_4bit = load_in_4bit or bool(files and not bucket and was_trained_in_4bit(files.adapter))
    obstacle = files and why_not_vllm(files.folder, load_in_4bit)
    if obstacle and engine is Engine.vllm:
        raise _core.BadInput(f"vLLM cannot serve {model}: {obstacle}; try the transformers engine")
    if on_vllm and not obstacle:
        from noria.vllm.command import become_vllm, share_that_is_free, supported_rank

        extra = [*(["--trust-remote-code"] if trust_remote_code else []), *(vllm_flags or [])]
        if return_sampling_mask:
            extra = ["--return-sampling-mask", "--enable-scale-out", *extra]
        if files and files.adapter:
            if not bucket:
                extra = [f"--lora-modules={served_model_name or model}={files.adapter}", *extra]
                served_model_name, max_loras = None, max_loras or 1
            model, served_model_name = str(files.folder), served_model_name or files.name
            tokenizer = tokenizer or files.tokenizer
            max_lora_rank = max(max_lora_rank or _VLLM_RANK, highest_rank(files.adapter))
        flags = {
            "tokenizer": tokenizer,
            "quantization": "bitsandbytes" if load_in_4bit else None,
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
        if engine is Engine.auto:
            print("using the vllm engine", file=sys.stderr, flush=True)
        become_vllm(model, flags, extra, bucket, device, threads, stock)

    def choose(found: ModelFiles) -> tuple[str, str]:
        targets = lora_target_module or []
        return choose_engine(
            engine or "auto",
            found,
            targets,
            device=device,
            load_in_4bit=load_in_4bit,
            trust_remote_code=trust_remote_code,
        )

    files = open_model(model, trust_remote_code, check=lambda folder: choose(ModelFiles(model, folder)))
    load_in_4bit = load_in_4bit or (not bucket and was_trained_in_4bit(files.adapter))
    chosen, explained = choose(files)

    options = _core.ServeOptions()
    # A run that starts from an adapter publishes it.
    options.adapter = str(files.adapter) if files.adapter and not bucket else ""
    options.served_model_name = served_model_name or (model if options.adapter else files.name)
    options.model.device, options.model.bf16 = device, bf16
    options.host, options.port, options.api_key = host, port, os.environ.get("NORIA_API_KEY", "").strip()
    limits = {
        "kv_cache_gib": kv_cache_gib,
        "colocated_replicas": colocated_replicas,
        "gpu_memory_utilization": gpu_memory_utilization,
        "max_model_len": max_model_len,
        "max_num_seqs": max_num_seqs,
        "max_num_batched_tokens": max_num_batched_tokens,
        "max_loras": max_loras or (1 if engine is Engine.auto else 0),
        "max_lora_rank": max_lora_rank and max(max_lora_rank, highest_rank(files.adapter)),
    }
    for name, value in limits.items():
        if value is not None:
            setattr(options, name, value)

    from noria.engine import Replica, use_threads
    from noria.replica.text import text_codec

    use_threads(threads)
    options.model.device = choose_device(device)
    text, runner = text_codec(tokenizer or files.tokenizer, trust_remote_code), None
    if chosen == "transformers":
        from noria.replica.runner import TransformersRunner

        runner = TransformersRunner(
            files.folder, options, load_in_4bit=load_in_4bit, trust_remote_code=trust_remote_code
        )
        explained += f", with {runner.method}"
    with contextlib.closing(Replica(files.folder, options, text, followed, runner)) as replica:
        print(f"using {explained}", file=sys.stderr, flush=True)
        announce_and_wait(replica.url)


def _prefers_vllm(device: str, bf16: bool | None) -> bool:
    from noria.vllm.installation import has_vllm_for_a_gpu, suits_vllm

    return suits_vllm(device, bf16) and bool(find_cards([])) and has_vllm_for_a_gpu()


def _names_an_adapter(model: str) -> bool:
    try:
        return is_adapter(model)
    except _core.BadInput:
        return False


def _check_address(host: str, port: int) -> int:
    """Returns the port, or a free one for 0. The server would fail too, but only after the download and the load."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        with socket.create_server(address, family=family) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise _core.BadInput(f"cannot listen on {host}:{port}: {error.strerror}") from None
