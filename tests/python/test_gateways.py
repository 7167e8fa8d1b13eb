"""Replicas behind a gateway like that of Hugging Face Jobs, which takes the token, errs, and cuts idle requests."""

import asyncio
import contextlib
import json
from datetime import timedelta
from unittest import mock

import aiohttp
import pytest
from aiohttp import web
from clients import Client, replica
from noria.config.file import make_config
from noria.fleet.fleet import Fleet
from noria.store.hub import open_model
from noria.vllm import asgi
from noria.vllm.gate import Gate
from runs import settings
from stand_ins import Response, Server
from waiting import wait_until

from noria import _core

TOKEN, KEY = "for-the-gateway", "for-the-replica"


@contextlib.asynccontextmanager
async def serving(handler):
    runner = web.ServerRunner(web.Server(handler, access_log=None))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@contextlib.contextmanager
def router_before(url, **changes):
    options = _core.RouterOptions()
    for name, value in ({"upstreams": [url], "port": 0} | changes).items():
        setattr(options, name, value)
    router = _core.Router(options)
    try:
        yield router.url
    finally:
        router.stop()


def as_handler(app):
    async def handle(request):
        response = web.StreamResponse()

        async def send(message):
            if message["type"] == "http.response.start":
                response.set_status(message["status"])
                response.headers.update({name.decode(): value.decode() for name, value in message["headers"]})
                await response.prepare(request)
            else:
                await response.write(message["body"])

        headers = [(name.lower(), value) for name, value in request.raw_headers]
        await app({"type": "http", "method": request.method, "path": request.path, "headers": headers}, None, send)
        return response

    return handle


async def ask_through_a_gateway(server, status):
    """The answer comes only once three pieces have passed the gateway, so it never would on an idle connection."""
    pieces = []

    async def model(scope, _, send):
        if scope["method"] == "GET":
            return await asgi.reply(send, 200, {"data": [{"id": "base", "parent": None}]})
        async with asyncio.timeout(60):
            while len(pieces) < 3:
                await asyncio.sleep(0.01)
        return await asgi.reply(send, status, {"text": "\nlate"})

    async def gateway(request):
        headers = {name: value for name, value in request.headers.items() if name.lower().startswith("x-")}
        if request.headers.get("Authorization") != f"Bearer {TOKEN}":
            return web.Response(status=401)
        async with session.request(
            request.method, inner + request.path, data=await request.read(), headers=headers
        ) as reply:
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            async for piece in reply.content.iter_any():
                pieces.extend([piece] * (request.method == "POST"))
                await response.write(piece)
            return response

    async with contextlib.AsyncExitStack() as stack:
        session = await stack.enter_async_context(aiohttp.ClientSession())
        inner = await stack.enter_async_context(serving(as_handler(Gate(model) if server == "vllm" else model)))
        if server == "builtin":
            # The router has the built-in replica's server, and can be made to wait.
            inner = stack.enter_context(router_before(inner, api_key=KEY))
        outer = await stack.enter_async_context(serving(gateway))
        async with session.get(f"{outer}/v1/models", headers={"Authorization": f"Bearer {TOKEN}"}) as without_key:
            assert without_key.status == 401
        credentials = {"upstream_token": TOKEN, "upstream_key": KEY}
        url = stack.enter_context(router_before(outer, heartbeat_interval=timedelta(milliseconds=10), **credentials))
        async with session.post(f"{url}/v1/completions", json={"prompt": [1]}) as reply:
            return reply.status, await reply.json()


@pytest.mark.parametrize("status", [200, 400])
@pytest.mark.parametrize("server", ["builtin", "vllm"])
def test_a_replica_has_a_key_of_its_own_and_keeps_a_long_request_from_idling(server, status, monkeypatch):
    monkeypatch.setenv("NORIA_API_KEY", KEY)
    assert asyncio.run(ask_through_a_gateway(server, status)) == (status, {"text": "\nlate"})


def test_denials_by_the_gateway_end_no_run(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("NORIA_UPSTREAM_TOKEN", TOKEN)
    monkeypatch.setenv("NORIA_UPSTREAM_KEY", KEY)
    monkeypatch.setattr("noria.fleet.calls._PAUSES_AFTER_DENIAL_S", [0, 0])

    def forward(request):
        client = Client(server.url)
        client.headers["X-Noria-Key"] = request.headers["X-Noria-Key"]
        status, body = client.receive(client.send(request.method, request.target, request.body.decode() or None))
        return Response(status, json.dumps(body).encode(), {"Content-Type": "application/json"})

    def complete():
        return Client(fleet.url, fleet.key).post("/v1/completions", {"prompt": [5]})[0]

    with replica(tiny, served_model_name=str(tiny), api_key=KEY) as server, Server(forward) as gateway:
        gateway.intercept(lambda request: request.path == "/server_info", Response(403))
        gateway.intercept(lambda request: request.path == "/v1/completions", Response(401))
        with Fleet(make_config(settings(tiny, tmp_path, replicas=[gateway.url])), open_model(str(tiny))) as fleet:
            assert complete() == 200

            # Longer denials, of a replica that has to pass the checks again.
            denying = True
            gateway.intercept(lambda request: denying and request.path == "/server_info", Response(401), times=1e9)
            with mock.patch("noria.fleet.remote._expect_health", side_effect=_core.Error("cut off")):
                wait_until(lambda: "going on without a replica" in caplog.text)
            gateway.requests.clear()
            wait_until(lambda: sum(request.path == "/server_info" for request in gateway.requests) > 3)
            assert fleet.failure() is None
            denying = False
            wait_until(lambda: complete() == 200)
