"""The teacher of a distilling run: a replica that the run starts, or a server that is already running."""

import asyncio
import math
import os
import secrets
import time
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

from noria._core import BadInput, Error, Retryable
from noria.config.settings import Config
from noria.config.urls import teacher_address
from noria.fleet.calls import Endpoint, Reply
from noria.fleet.local import cards_for, start_timeout_s
from noria.fleet.placement import place_replicas
from noria.fleet.process import ServerProcess
from noria.fleet.vocabulary import check_tokenization, check_vocabulary
from noria.models.description import describe
from noria.store.hub import ModelFiles, open_model

_OWN_NAME = "teacher"
_PAUSE_S = 0.25
# Their reply stays far below the largest that an Endpoint reads.
_REQUEST_TOKENS = 32_768


def open_teacher_files(config: Config, tokenizer: Any) -> ModelFiles | None:
    """None for a URL. Raises BadInput, before any weights are downloaded, if its vocabulary is not the tokenizer's."""
    name, trust = config.teacher_model or "", config.trust_remote_code
    if "://" in name:
        return None

    def check(folder: Path) -> None:
        describe(folder, trust)
        check_vocabulary(tokenizer, folder, trust)

    try:
        return open_model(name, trust, check)
    except BadInput as error:
        raise BadInput(f"teacher_model {name} cannot be used: {error}") from None


class Teacher:
    """Use it as a context manager, from one thread: its replica dies with the thread that started it."""

    # The longest prompt and completion that it can score, if it says so.
    context: int | None

    def __init__(self, config: Config, files: ModelFiles | None, tokenizer: Any, ranks: int) -> None:
        """`ranks` of the trainer are on this machine, and have loaded their weights."""
        self._config, self._files, self._tokenizer, self._ranks = config, files, tokenizer, ranks
        self._process: ServerProcess | None = None

    def __enter__(self) -> Self:
        with ExitStack() as started:
            if self._files:
                key, name = secrets.token_hex(32), _OWN_NAME
                url = self._start(self._files, key, started)
            else:
                key = os.environ.get("NORIA_TEACHER_TOKEN", "").strip()
                url, name = teacher_address(self._config.teacher_model or "")
            self._endpoint = Endpoint(url, key, self._config.reward_timeout)
            self._choose_model(name)
            if not self._files:
                check_tokenization(self._tokenizer, self._tokens_read, url)
            self._resources = started.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def failure(self) -> str | None:
        """Why its replica stays dead, if it does. Call it often: it starts that again."""
        return self._process.tend() if self._process else None

    async def logprobs(self, sequences: list[list[int]], first: int) -> list[list[float]]:
        """Of each sequence's tokens from that place on, at temperature 1. It waits while its own replica restarts."""
        size = max(1, _REQUEST_TOKENS // max(map(len, sequences)))
        found: list[list[float]] = []
        while len(found) < len(sequences):
            try:
                found += await asyncio.to_thread(self._score, sequences[len(found) :][:size], first)
            except Retryable:
                if not self._process or self.failure():
                    raise
                await asyncio.sleep(_PAUSE_S)
        return found

    def _start(self, files: ModelFiles, key: str, started: ExitStack) -> str:
        config, engine = self._config, self._config.replica_engine
        weight_bytes = sum(file.stat().st_size for file in files.folder.glob("model*.safetensors"))
        (place,) = place_replicas(1, config.device, self._ranks, cards_for(config.device, self._ranks), weight_bytes)
        beside = config.replicas if isinstance(config.replicas, int) else 0
        arguments = [
            "serve",
            str(files.adapter or files.folder),
            f"--served-model-name={_OWN_NAME}",
            f"--device={place.device}",
            *{True: ["--bf16"], False: ["--no-bf16"], None: []}[config.bf16],
            *([f"--threads={config.threads}"] if config.threads else []),
            # The teacher may be of a family that the builtin engine lacks.
            *([f"--engine={engine}"] if engine in ("transformers", "vllm") else []),
            *(["--trust-remote-code"] if config.trust_remote_code else []),
            f"--gpu-memory-utilization={place.share}" if place.share else f"--colocated-replicas={beside + 1}",
            *([f"--kv-cache-gib={config.kv_cache_gib}"] if config.kv_cache_gib else []),
        ]
        log, timeout_s = config.output_dir / "logs/teacher.log", start_timeout_s(config, engine)
        process = ServerProcess("the teacher", lambda: arguments, log, timeout_s, {"NORIA_API_KEY": key})
        self._process = started.enter_context(closing(process))
        return process.wait_for_url(time.monotonic() + timeout_s)

    def _choose_model(self, name: str) -> None:
        url, cards = self._endpoint.url, self._wait_for_models()
        names = [card["id"] for card in cards]
        if name not in names and (name or len(names) != 1):
            raise BadInput(f'the teacher at {url} serves {names}; name one, as in teacher_model = "{url}#NAME"')
        self._name = name or names[0]
        # An adapter's card has none. The request generates one token.
        limits = [limit for card in cards if isinstance(limit := card.get("max_model_len"), int)]
        self.context = min(limits) - 1 if limits else None

    def _wait_for_models(self) -> list[dict[str, Any]]:
        endpoint, deadline = self._endpoint, time.monotonic() + self._config.server_timeout
        while True:
            try:
                reply = Endpoint(endpoint.url, endpoint.token, self._config.server_timeout).get("/v1/models")
                if reply.status in (401, 403):
                    raise BadInput(f"the teacher at {endpoint.url} wants its key: put that in NORIA_TEACHER_TOKEN")
                return [card | {"id": str(card["id"])} for card in self._read(reply)["data"]]
            except Retryable as error:
                if time.monotonic() > deadline:
                    raise Error(f"the teacher did not answer within server_timeout: {error}") from None
                time.sleep(_PAUSE_S)
            except (LookupError, TypeError):
                raise BadInput(f"the teacher at {endpoint.url} does not list its models as vLLM does") from None

    def _tokens_read(self, texts: list[str]) -> list[list[int]]:
        """But for the first of each text."""
        return [[int(next(iter(place))) for place in places[1:]] for places in self._ask(texts, 1)]

    def _score(self, sequences: list[list[int]], first: int) -> list[list[float]]:
        try:
            found = [
                [
                    float(place[str(token)]["logprob"])
                    for token, place in zip(tokens[first:], places[first:], strict=True)
                ]
                for tokens, places in zip(sequences, self._ask(sequences, first), strict=True)
            ]
        except (LookupError, TypeError, ValueError):
            raise Error("the teacher's prompt_logprobs are not those of the tokens that it was sent") from None
        if not all(math.isfinite(value) for values in found for value in values):
            raise Error("the teacher's prompt_logprobs are not finite")
        return found

    def _ask(self, prompts: list[Any], first: int) -> list[list[Any]]:
        # vLLM passes over prompt_logprobs_from, and scores every token.
        fields = {"prompt_logprobs": 0, "prompt_logprobs_from": first, "return_tokens_as_token_ids": True}
        reply = self._endpoint.post("/v1/completions", model=self._name, prompt=prompts, max_tokens=1, **fields)
        try:
            choices = sorted(self._read(reply)["choices"], key=lambda choice: choice["index"])
            return [list(choice["prompt_logprobs"]) for choice in choices]
        except (LookupError, TypeError):
            raise Error(f"the teacher at {self._endpoint.url} gave no prompt_logprobs") from None

    def _read(self, reply: Reply) -> Any:
        """An error quotes the reply, and a server may quote the key."""
        key = self._endpoint.token
        text = reply.text.replace(key, "***") if key and reply.status != 200 else reply.text
        return Reply(reply.url, reply.status, text).json()
