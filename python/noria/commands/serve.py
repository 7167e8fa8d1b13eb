import json
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from noria import _core
from noria.commands.listening import announce_and_wait
from noria.hub import model_folder

if TYPE_CHECKING:
    from noria.engine import TextCodec

_DEFAULT = _core.ServeOptions()


def serve(
    model: Annotated[str, typer.Argument(help="A Hub id or a folder.")],
    bucket: Annotated[str, typer.Option(metavar="URL", help="Follow the versions in this bucket.")] = _DEFAULT.bucket,
    host: str = _DEFAULT.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free port.")] = _DEFAULT.port,
    served_model_name: Annotated[str | None, typer.Option(help="The base model's name, if not MODEL.")] = None,
    device: Annotated[str, typer.Option(help="A torch device.")] = _DEFAULT.model.device,
    threads: Annotated[int | None, typer.Option(min=1, help="By default, every core.")] = None,
    kv_cache_gib: Annotated[float, typer.Option(help="The KV cache's size.")] = _DEFAULT.kv_cache_gib,
    max_model_len: Annotated[int, typer.Option(min=0, help="0 is all that fits.")] = _DEFAULT.max_model_len,
    max_num_seqs: Annotated[int, typer.Option(help="Completions in one step.")] = _DEFAULT.max_num_seqs,
    max_num_batched_tokens: Annotated[int, typer.Option(help="Tokens in one step.")] = _DEFAULT.max_num_batched_tokens,
    max_loras: Annotated[int, typer.Option(help="Adapters kept in memory.")] = _DEFAULT.max_loras,
    max_lora_rank: int = _DEFAULT.max_lora_rank,
) -> None:
    """Serve a model on vLLM's completion and adapter routes.

    Example: noria serve HuggingFaceTB/SmolLM2-135M-Instruct --bucket runs/quickstart/bucket
    """
    options = _core.ServeOptions()
    options.served_model_name, options.model.device = served_model_name or model, device
    options.bucket, options.host, options.port = bucket, host, port
    options.kv_cache_gib, options.max_model_len = kv_cache_gib, max_model_len
    options.max_num_seqs, options.max_num_batched_tokens = max_num_seqs, max_num_batched_tokens
    options.max_loras, options.max_lora_rank = max_loras, max_lora_rank
    _check_address(host, port)

    from noria import engine

    folder = model_folder(model, engine.read_model_config)
    engine.use_threads(threads)
    replica = engine.Replica(folder, options, _text_codec(folder))
    try:
        announce_and_wait(replica.url)
    finally:
        replica.close()


def _check_address(host: str, port: int) -> None:
    """The server would find out too, but only after the download and the load."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise _core.BadInput(f"cannot listen on {host}:{port}: {error.strerror}") from None


def _text_codec(folder: Path) -> "TextCodec":
    """Through `tokenizers` alone, which loads many times faster than transformers."""
    from tokenizers import Tokenizer

    from noria.engine import TextCodec

    codec = TextCodec()
    if not (folder / "tokenizer.json").exists():
        return codec
    settings = folder / "tokenizer_config.json"
    try:
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        eos = json.loads(settings.read_bytes()).get("eos_token") if settings.exists() else None
    except Exception as error:
        raise _core.BadInput(f"cannot load the tokenizer in {folder}: {error}") from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    codec.encode = lambda text: tokenizer.encode(text).ids
    codec.decode = tokenizer.decode
    eos_token = tokenizer.token_to_id(eos["content"] if isinstance(eos, dict) else eos) if eos else None
    codec.eos_tokens = [] if eos_token is None else [eos_token]
    return codec
