"""`noria route` as a process, and the rollout's bindings through it."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from clients import NORIA, Client, server_process
from noria._core import Ask, Error, Rollout, RolloutOptions
from ports import free_port

ROUTE = [*NORIA, "route"]


class EchoReplica(BaseHTTPRequestHandler):
    """Serves version 0 alone, and completes each prompt with itself."""

    def do_GET(self) -> None:
        self.reply({"data": [{"id": "base"}]})

    def do_POST(self) -> None:
        prompt = json.loads(self.rfile.read(int(self.headers["content-length"])))["prompt"]
        logprobs = {"token_logprobs": [-1.0] * len(prompt)}
        self.reply({"choices": [{"token_ids": prompt, "logprobs": logprobs, "finish_reason": "stop"}]})

    def reply(self, body: object) -> None:
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


@pytest.fixture
def upstream() -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), EchoReplica) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def running_router(upstream: str) -> AbstractContextManager[Client]:
    return server_process("route", "--upstream", upstream)


def rollout_on(url: str) -> Rollout:
    options = RolloutOptions()
    options.url, options.num_generations, options.request_timeout = url, 3, 60.0
    return Rollout(options)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_prints_one_line_and_exits_cleanly_on_a_signal(upstream: str, number: signal.Signals) -> None:
    with running_router(upstream) as router:
        assert router.url.startswith("http://127.0.0.1:")
        router.process.send_signal(number)
        assert router.process.stdout.read() == ""
        assert router.process.wait() == 0


def test_takes_its_replicas_and_port_from_the_environment(upstream: str) -> None:
    port = free_port()
    environment = os.environ | {"UPSTREAM_URLS": upstream, "PROXY_PORT": str(port)}
    with subprocess.Popen(ROUTE, env=environment, stdout=subprocess.PIPE, text=True) as child:
        line = child.stdout.readline()
        child.terminate()
    assert line == f"listening on http://127.0.0.1:{port}\n"


@pytest.mark.parametrize(
    ("name", "value"), [("UPSTREAM_URLS", " , "), ("PROXY_IMBALANCE", "1.5"), ("PROXY_LORA_RETRY_S", "soon")]
)
def test_a_bad_variable_is_bad_usage(upstream: str, name: str, value: str) -> None:
    environment = os.environ | {"UPSTREAM_URLS": upstream, name: value}
    result = subprocess.run(ROUTE, env=environment, capture_output=True, text=True)
    assert result.returncode == 2
    assert name in result.stderr


def test_a_busy_port_is_bad_usage(upstream: str) -> None:
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = subprocess.run([*ROUTE, "--upstream", upstream, "--port", port], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert f"127.0.0.1:{port}" in result.stderr


def test_refuses_a_bad_url_without_loading_torch() -> None:
    command = [sys.executable, "-X", "importtime", *ROUTE[1:], "--upstream", "ftp://127.0.0.1:1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert "is not a URL of the form" in result.stderr
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert "torch" not in imported


def test_a_group_goes_through_the_router_into_a_batch(upstream: str) -> None:
    with running_router(upstream) as router:
        rollout = rollout_on(router.url)
        rollout.add_prompt(5, [1, 2])
        group = rollout.take_unscored(60.0)
        assert (group.prompt_id, group.completions) == (5, [[1, 2]] * 3)
        assert rollout.next_batch(0.0) is None
        rollout.score(group.id, [1.0, float("nan"), 0.0], {"exact": [1.0, 1.0, 1.0]})
        batch = rollout.next_batch(60.0)
        assert [sample.advantage for sample in batch.groups[0].samples] == pytest.approx([1, -1])
        assert batch.metrics["rewards/exact"] == 1
        assert [answer.tokens for answer in rollout.generate([Ask([3], 8), Ask([4], 8)], 0, 0.0)] == [[3], [4]]
        assert (rollout.ledger().trained, rollout.ledger().no_signal) == (4, 2)
        rollout.fail("the reward raised")
        with pytest.raises(Error, match="the reward raised"):
            rollout.take_unscored(60.0)


def test_ctrl_c_interrupts_an_evaluation(upstream: str) -> None:
    rollout = rollout_on(upstream)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
        rollout.generate([Ask([1], 8)], 1, 0.0)
    assert not rollout.stopped()
