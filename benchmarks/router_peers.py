"""Two servers of the router benchmark: `forward PORT URL...` and `hold PORT`."""

import itertools
import selectors
import socket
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


def receive(peer):
    try:
        return peer.recv(1 << 16)
    except ConnectionResetError:
        return b""


def hold(port):
    """Answers no completion before GET /release. Bare sockets keep it quick enough to pass its health checks."""
    answer = b'HTTP/1.1 200 OK\r\ncontent-length: 26\r\n\r\n{"data": [{"id": "base"}]}'
    listener = socket.create_server(("127.0.0.1", port), backlog=4096)
    ready = selectors.DefaultSelector()
    ready.register(listener, selectors.EVENT_READ)
    held, released = [], False
    while True:
        for key, _ in ready.select():
            peer = key.fileobj
            if peer is listener:
                ready.register(listener.accept()[0], selectors.EVENT_READ)
            elif not (data := receive(peer)):
                ready.unregister(peer)
                peer.close()
            elif data.startswith(b"GET"):
                released |= data.startswith(b"GET /release")
                peer.sendall(answer)
            elif data.endswith(b"}"):
                held.append(peer)
        while released and held:
            held.pop().sendall(answer)


if __name__ == "__main__":
    role, port, *urls = sys.argv[1:]
    if role == "hold":
        hold(int(port))
    web.run_app(forwarding_proxy(urls), host="127.0.0.1", port=int(port), access_log=None, print=None)
