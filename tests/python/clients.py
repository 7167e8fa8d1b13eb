"""Starting Noria's servers and talking to them."""

import contextlib
import http.client
import json
import subprocess
import sys
import urllib.parse

from backends import choose_backend
from noria.replica.text import text_codec

from noria import _core, engine

NORIA = [sys.executable, "-m", "noria"]


class Client:
    def __init__(self, url, key=None):
        self.url = url
        self.headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})

    def send(self, method, path, body=None):
        """Returns the open connection, with the reply unread."""
        connection = http.client.HTTPConnection(urllib.parse.urlsplit(self.url).netloc, timeout=120)
        text = body if isinstance(body, str | None) else json.dumps(body)
        connection.request(method, path, text, self.headers)
        return connection

    @staticmethod
    def receive(connection):
        with contextlib.closing(connection):
            reply = connection.getresponse()
            text = reply.read().decode()
            return reply.status, json.loads(text) if "json" in reply.getheader("content-type", "") else text

    def post(self, path, body=None):
        return self.receive(self.send("POST", path, body))

    def get(self, path):
        status, body = self.receive(self.send("GET", path))
        assert status == 200, body
        return body

    def begin(self, prompt, **fields):
        body = {"prompt": prompt, "return_token_ids": True, "logprobs": 0, "ignore_eos": True} | fields
        return self.send("POST", "/v1/completions", body)

    def finish(self, connection):
        status, body = self.receive(connection)
        assert status == 200, body
        return body

    def choice(self, prompt, **fields):
        return self.finish(self.begin(prompt, **fields))["choices"][0]

    def load(self, name, path, **fields):
        return self.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path), **fields})

    def versions(self):
        return {card["version"]: card["id"] for card in self.get("/v1/models")["data"] if "version" in card}

    def metric(self, name):
        return float(next(line for line in self.get("/metrics").splitlines() if line.startswith(name)).split()[-1])


@contextlib.contextmanager
def replica(folder, backend="vector", text=False, bf16=False, load_in_4bit=False, **settings):
    """In this process, which spares each test the time that torch takes to load. One backend is "transformers"."""
    options = _core.ServeOptions()
    options.served_model_name, options.port = "base", 0
    on_transformers = backend == "transformers"
    choose_backend(options.model, "vector" if on_transformers else backend, bf16)
    for key, value in settings.items():
        setattr(options, key, value)
    runner = None
    if on_transformers:
        from noria.replica.runner import TransformersRunner

        runner = TransformersRunner(folder, options, load_in_4bit=load_in_4bit)
    codec = text_codec(folder) if text else engine.TextCodec()
    with contextlib.closing(engine.Replica(folder, options, codec, runner=runner)) as server:
        client = Client(server.url, options.api_key)
        client.runner = runner
        yield client


@contextlib.contextmanager
def routed(folder, **settings):
    """A router, and as its `replicas` two that have a tokenizer."""
    with (
        replica(folder, text=True, **settings) as one,
        replica(folder, text=True, **settings) as two,
        server_process("route", "--upstream", one.url, "--upstream", two.url) as router,
    ):
        router.replicas = [one, two]
        yield router


@contextlib.contextmanager
def server_process(*arguments, port=0):
    command = [*NORIA, *map(str, arguments), f"--port={port}"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            client = Client(process.stdout.readline().split()[-1])
            client.process = process
            yield client
        finally:
            process.kill()
