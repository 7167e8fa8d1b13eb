"""A server with stock vLLM's routes and no model, for tests that need many replicas, quick restarts or TLS.

An adapter's weights are the text of the file at its path, and each completion says which weights served it.
`python stand_in_replica.py PORT` runs one as a process.
"""

import asyncio
import contextlib
import sys
from pathlib import Path

import prometheus_client
from aiohttp import web


def error(status, message):
    return web.json_response({"error": {"message": message, "code": status}}, status=status)


class StandIn:
    def __init__(self, token=None):
        self.token = token
        self.adapters = {}
        self.prompts = set()
        self.posts = []
        self.resumed = asyncio.Event()
        self.resumed.set()
        self.registry = prometheus_client.CollectorRegistry()
        self.url = None

    @contextlib.asynccontextmanager
    async def serving(self, port=0, prefix="", tls=None, keepalive_timeout=5):
        app = web.Application()
        app.router.add_route("*", prefix + "/{path:.*}", self.handle)
        runner = web.AppRunner(app, access_log=None, keepalive_timeout=keepalive_timeout)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", port, ssl_context=tls, backlog=1024).start()
            self.url = f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}{prefix}"
            yield self
        finally:
            await runner.cleanup()

    async def handle(self, request):
        path = request.match_info["path"]
        if request.headers.get("authorization") != (self.token and f"Bearer {self.token}"):
            return web.json_response({"error": "Unauthorized"}, status=401)
        if request.method == "POST":
            self.posts.append(path)
        body = await request.json() if request.can_read_body else {}
        match path:
            case "v1/completions":
                return await self.complete(request, body)
            case "v1/models":
                adapters = [{"id": name, "parent": "base"} for name in self.adapters]
                return web.json_response({"data": [{"id": "base", "parent": None}, *adapters]})
            case "metrics":
                return web.Response(body=prometheus_client.generate_latest(self.registry))
            case "posts":
                return web.json_response(self.posts)
            case "v1/load_lora_adapter":
                if body["lora_name"] in self.adapters:
                    return error(400, "The lora adapter has already been loaded.")
                if not Path(body["lora_path"]).exists():
                    return error(404, f"Loading lora failed: No adapter found for {body['lora_path']}")
                self.adapters[body["lora_name"]] = Path(body["lora_path"]).read_text()
            case "v1/unload_lora_adapter":
                if self.adapters.pop(body["lora_name"], None) is None:
                    return error(404, "The lora adapter cannot be found.")
            case "pause":
                self.resumed.clear()
            case "resume":
                self.resumed.set()
        return web.Response()

    async def complete(self, request, body):
        model = body.get("model", "base")
        if model != "base" and model not in self.adapters:
            return error(404, f"The model `{model}` does not exist.")
        if body.get("stream"):
            stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
            await stream.prepare(request)
            for token in body["prompt"]:
                await stream.write(f"data: {token}\n\n".encode())
            return stream
        prompt = (model, str(body["prompt"]))
        answer = {"weights": self.adapters.get(model, "base"), "cached": prompt in self.prompts}
        self.prompts.add(prompt)
        await asyncio.sleep(body.get("seconds", 0))
        await self.resumed.wait()
        return web.json_response(answer)


async def main():
    async with StandIn().serving(int(sys.argv[1])) as replica:
        print(replica.url, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(main())
