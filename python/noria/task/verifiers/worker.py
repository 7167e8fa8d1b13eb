"""`python worker.py` holds a verifiers environment. That Python may lack Noria, so this file imports nothing of it.

Each line of input and output is a JSON object. The first of the input is the settings, and the first of the output
answers it, with the tasks if `most_tasks` asks for them, and otherwise with `{}`. Then each `{id, task, access}` plays
an episode and gets `{id, reward}` or `{id, error}`, and `{id}` alone cancels it. The end of the input ends them all.
"""

import asyncio
import contextlib
import json
import os
import secrets
import sys
import threading
import traceback
from collections.abc import AsyncIterator
from typing import Any

Json = dict[str, Any]
_ROUTE = "/inference/v1/generate"
_MOST_BYTES = 64 << 20


class Relay:
    """One address for all episodes, because verifiers keeps a client for each address until it ends."""

    def __init__(self) -> None:
        # For each open trace: the trace, and its episode's address and key.
        self.traces: dict[str, tuple[Any, Json]] = {}

    @contextlib.asynccontextmanager
    async def serving(self) -> AsyncIterator[str]:
        import aiohttp
        from aiohttp import web

        app, secret = web.Application(client_max_size=_MOST_BYTES), secrets.token_hex(16)
        app.router.add_post(f"/{secret}{_ROUTE}", self._pass_on)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        unlimited = {"connector": aiohttp.TCPConnector(limit=0), "timeout": aiohttp.ClientTimeout()}
        try:
            async with aiohttp.ClientSession(**unlimited) as self._session:
                await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
                yield f"http://127.0.0.1:{runner.addresses[0][1]}/{secret}/v1"
        finally:
            await runner.cleanup()

    async def _pass_on(self, request: Any) -> Any:
        from aiohttp import web

        trace, access = self.traces.get(request.headers.get("X-Session-ID", ""), (None, {}))
        if trace is None or not trace.agent.trainable:
            cause = "only the agent in training may use the run's model; give the others a model and a client"
            return web.json_response({"error": {"message": cause}}, status=400)
        url, body = access["base_url"].removesuffix("/v1") + _ROUTE, await request.read()
        headers = {"Authorization": f"Bearer {access['api_key']}", "Content-Type": "application/json"}
        async with self._session.post(url, data=body, headers=headers) as reply:
            return web.Response(status=reply.status, body=await reply.read(), content_type="application/json")


class Worker:
    def __init__(self, settings: Json, output: Any) -> None:
        from verifiers.v1.configs.agent import agent_config_fields
        from verifiers.v1.utils.loaders import load_environment, resolve_env_config

        self._settings, self._output = settings, output
        config = resolve_env_config(settings["env"])
        for seat in agent_config_fields(config).values():
            if seat.client is None and seat.max_turns is None:
                seat.max_turns = settings.get("max_turns")
        self._env, self._relay = load_environment(config), Relay()
        self._playing: dict[int, asyncio.Task[None]] = {}

    def tasks(self, most: int) -> list[Json]:
        return [task.data.model_dump(mode="json") for task in self._env.taskset.take(most)]

    async def serve(self) -> None:
        from verifiers.v1.clients import ModelContext
        from verifiers.v1.configs.client import TrainClientConfig
        from verifiers.v1.types import SamplingConfig

        async with self._relay.serving() as url, self._env.serving():
            # With any other name than verifiers' own for the key, it looks for no credentials.
            client = TrainClientConfig(base_url=url, api_key_var="NORIA_NO_KEY", **self._settings["client"])
            self._context = ModelContext("policy", client, SamplingConfig(**self._settings["sampling"]))
            send(self._output, {})
            async for request in _requests():
                if "task" in request:
                    self._playing[request["id"]] = asyncio.create_task(self._answer(request))
                elif playing := self._playing.pop(request["id"], None):
                    playing.cancel()
            others = list(self._playing.values())
            for playing in others:
                playing.cancel()
            await asyncio.gather(*others, return_exceptions=True)

    async def _answer(self, request: Json) -> None:
        try:
            result: Json = {"reward": await self._play(request["task"], request["access"])}
        except Exception as error:
            result = {"error": str(error) or repr(error)}
        self._playing.pop(request["id"], None)
        send(self._output, {"id": request["id"]} | result)

    async def _play(self, data: Json, access: Json) -> float:
        kind, traces, seen = self._env.taskset.task_type(), self._relay.traces, []

        def watch(trace: Any) -> None:
            traces[trace.id] = trace, access
            seen.append(trace)

        task = kind(kind.data_type().model_validate(data), self._env.config.taskset.task)
        try:
            episode = await self._env.run_slot(self._env.slots(task)[0], self._context, on_trace=watch)
        finally:
            for trace in seen:
                del traces[trace.id]
        if not episode.ok:
            errors = [*episode.errors, *(error for trace in episode.traces for error in trace.errors)]
            raise RuntimeError(f"{errors[-1].type}: {errors[-1].message}" if errors else "the episode has failed")
        # A retry's first attempt is in the episode's tokens too, and would be trained with the reward of the second.
        trained = [
            trace for trace in seen if trace.agent.trainable and trace.agent.config.client == self._context.client
        ]
        if len(trained) != 1:
            raise RuntimeError(f"an episode has one reward, so it must train one run of one agent, not {len(trained)}")
        return float(trained[0].reward)


async def _requests() -> AsyncIterator[Json]:
    loop, lines = asyncio.get_running_loop(), asyncio.Queue[str]()

    def read() -> None:
        for line in _INPUT:
            loop.call_soon_threadsafe(lines.put_nowait, line)
        loop.call_soon_threadsafe(lines.put_nowait, "")

    threading.Thread(target=read, daemon=True).start()
    while (line := await lines.get()).endswith("\n"):
        yield json.loads(line)


def send(output: Any, message: Json) -> None:
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(message), file=output, flush=True)


if __name__ == "__main__":
    # The environment and its processes get neither pipe.
    _INPUT, _output = open(os.dup(0)), open(os.dup(1), "w")  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    _settings = json.loads(_INPUT.readline())
    try:
        _worker = Worker(_settings, _output)
        if "most_tasks" in _settings:
            send(_output, {"tasks": _worker.tasks(_settings["most_tasks"])})
        else:
            asyncio.run(_worker.serve())
    except Exception as _error:
        send(_output, {"error": " ".join("".join(traceback.format_exception_only(_error)).split())})
        sys.exit(1)
