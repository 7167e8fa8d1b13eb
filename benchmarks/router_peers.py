"""The aiohttp servers of the router benchmark: `forward PORT URL...` and `hold PORT`."""

import asyncio
import itertools
import resource
import sys

import aiohttp
from aiohttp import web


def forwarding_proxy(upstreams):
    """Takes the replicas in turn, and does not look at the body."""
    turn = itertools.cycle(upstreams)
    session = None

    async def open_session(_app):
        nonlocal session
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            yield

    async def forward(request):
        url, headers = next(turn) + request.path_qs, {"content-type": request.content_type}
        async with session.request(request.method, url, data=await request.read(), headers=headers) as reply:
            return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)

    app = web.Application()
    app.cleanup_ctx.append(open_session)
    app.router.add_route("*", "/{path:.*}", forward)
    return app


def holding_replica():
    """Answers no completion before GET /release."""
    released = asyncio.Event()

    async def answer(request):
        if request.path == "/release":
            released.set()
        if request.method == "POST":
            await request.read()
            await released.wait()
        return web.json_response({"data": [{"id": "base"}]})

    app = web.Application()
    app.router.add_route("*", "/{path:.*}", answer)
    return app


if __name__ == "__main__":
    role, port, *urls = sys.argv[1:]
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    application = forwarding_proxy(urls) if role == "forward" else holding_replica()
    web.run_app(application, host="127.0.0.1", port=int(port), access_log=None, print=None, backlog=4096)
