"""What runs before vLLM's routes: the key, the nudge, and the fields about versions that docs/router.md specifies."""

import asyncio
import functools
import os
from typing import Any

import pydantic

from noria.vllm import asgi
from noria.vllm.asgi import Message, Receive, Refusal, Send
from noria.vllm.command import ANNOUNCE_VARIABLE, BUCKET_VARIABLE
from noria.vllm.following import Following
from noria.vllm.gate import Gate

_MAX_VERSION = 9_999_999_999
# These take a cache_salt.
_SALTED = {"/v1/completions", "/v1/chat/completions", "/inference/v1/generate"}
# These compute nothing. Any route that is in neither set may use the prefix cache without a salt.
_CONTROLS = {
    *("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/tokenize", "/detokenize"),
    *("/reset_prefix_cache", "/abort_requests", "/collective_rpc", "/ping"),
}


class Middleware:
    def __init__(self, app: asgi.App) -> None:
        self._app = app
        self._gate = Gate(self._serve)

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._live(scope, receive, send)
        return await self._gate(scope, receive, send)

    async def _serve(self, scope: Message, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        try:
            await self._route(scope.get("method"), path, scope, receive, send)
        except Refusal as refusal:
            await asgi.reply(send, refusal.status, refusal.body)

    async def _live(self, scope: Message, receive: Receive, send: Send) -> None:
        state = scope["app"].state
        try:
            self._following = Following(state, os.environ.get(BUCKET_VARIABLE, ""))
            await self._following.start()
        except Exception as error:
            # The server would take an exception to mean that there is nothing to start, and go on.
            return await send({"type": "lifespan.startup.failed", "message": f"noria: error: {error}"})
        announcing = asyncio.create_task(_announce(state.args.host, state.args.port))

        async def close_first() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                announcing.cancel()
                await self._following.close()
            return message

        await self._app(scope, close_first, send)

    async def _route(self, method: str | None, path: str, scope: Message, receive: Receive, send: Send) -> None:
        match method, path:
            case "GET", "/v1/models":
                await self._app(scope, receive, asgi.editing(send, self._add_versions))
            case "GET", "/server_info" if b"config_format=json" in scope["query_string"]:
                await asgi.reply(send, 200, self._server_info(scope["app"].state.vllm_config))
            case "POST", "/pause" | "/resume":
                async with self._following.pause_lock:
                    await self._app(scope, receive, send)
            case "POST", "/noria/nudge":
                self._following.nudge(_version_field((await asgi.peek_fields(receive))[0], "version", None))
                await asgi.reply(send, 200, {})
            case "POST", _:
                await self._generate(path, scope, receive, send)
            case _:
                await self._app(scope, receive, send)

    def _server_info(self, config: object) -> dict[str, Any]:
        """vLLM's own route also lists the machine's packages, which takes seconds, and fails where there is no pip."""
        settings = pydantic.TypeAdapter(type(config)).dump_python(config, mode="json", fallback=str)
        own = {"follower": self._following.status(), "last_update": self._following.last_update}
        return {"vllm_config": settings, "vllm_env": {}, "system_env": {}, **own}

    def _add_versions(self, listing: dict[str, Any]) -> None:
        adapters = self._following.adapters
        listing["data"] = [card for card in listing["data"] if not adapters.is_retiring(card["id"])]
        for card in listing["data"]:
            version = adapters.version_of(card["id"]) if card.get("parent") else self._following.base_version
            if version is not None:
                card["version"] = version

    async def _generate(self, path: str, scope: Message, receive: Receive, send: Send) -> None:
        fields, receive = await asgi.peek_fields(receive)
        model, adapters = str(fields.get("model") or ""), self._following.adapters
        served = scope["app"].state.openai_serving_models
        if model == "latest" and not served.is_base_model(model) and model not in served.lora_requests:
            if not adapters.newest() and (status := self._following.status()) and not status["name"]:
                raise Refusal(503, "ServiceUnavailableError", "this replica has no version of its run yet")
            model = adapters.newest() or served.model_name()
            fields = fields | {"model": model}
            receive = asgi.replace_body(scope, receive, fields)
        if adapters.is_retiring(model):
            raise Refusal(404, "NotFoundError", f"The model `{model}` does not exist.")
        is_base = not model or served.is_base_model(model)
        version = self._following.base_version if is_base else adapters.version_of(model)
        least = _version_field(fields, "min_version", 0)
        if version is not None and version < least:
            raise Refusal(
                404, "NotFoundError", f"The model `{model}` is at version {version}, below min_version {least}."
            )
        if version is not None and fields.get("return_token_ids"):
            send = asgi.editing(send, functools.partial(_add_token_versions, version))
        if path in _SALTED:
            # vLLM refuses a body that is no object, and a salt that is no text.
            if fields and isinstance(own := fields.get("cache_salt"), str | None) and own != "":
                salted = fields | {"cache_salt": self._following.cache_salt(own or "")}
                receive = asgi.replace_body(scope, receive, salted)
        elif path not in _CONTROLS:
            self._following.has_unsalted_requests = True
        with adapters.using(model):
            await self._app(scope, receive, send)


def _version_field(fields: dict[str, Any], name: str, default: int | None) -> int:
    version = default if fields.get(name) is None else fields[name]
    if type(version) is not int or not 0 <= version <= _MAX_VERSION:
        raise Refusal(400, "BadRequestError", f"{name} must be an integer from 0 to {_MAX_VERSION}")
    return version


def _add_token_versions(version: int, reply: dict[str, Any]) -> None:
    """vLLM does not tell where in a completion the weights changed, so each token gets the oldest that it can have."""
    for choice in reply.get("choices", []):
        if choice.get("token_ids"):
            choice["token_versions"] = [version] * len(choice["token_ids"])


async def _announce(host: str, port: int) -> None:
    if ANNOUNCE_VARIABLE not in os.environ:
        return
    # The server listens only once its start-up is complete.
    while True:
        try:
            (await asyncio.open_connection(host, port))[1].close()
            break
        except OSError:
            await asyncio.sleep(0.02)
    with open(int(os.environ[ANNOUNCE_VARIABLE]), "w") as output:
        print(f"listening on http://{f'[{host}]' if ':' in host else host}:{port}", file=output)
