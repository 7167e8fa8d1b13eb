"""Starting the servers that generate, and giving their completions a workload's lengths."""

import http.client
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import urllib.request
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from workloads import GROUP_SIZE, RANK, Workload

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/python"))
from ports import free_port
from waiting import wait_until

KV_CACHE_GIB = 2.0


@contextmanager
def server(*command: object, environment: dict[str, str] | None = None) -> Iterator[str]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def is_up() -> bool:
        assert process.poll() is None, f"{process.args} ended early:\n{Path(log.name).read_text()[-3000:]}"
        with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
            return True
        return False

    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    variables = os.environ | (environment or {})
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(arguments, stdout=log, stderr=log, env=variables, start_new_session=True) as process,
    ):
        try:
            wait_until(is_up, 900, 0.1)
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def noria_server(model: Path, bf16: bool, *flags: str) -> AbstractContextManager[str]:
    precision = "--bf16" if bf16 else "--no-bf16"
    return server(sys.executable, "-m", "noria", "serve", model, "--device=cpu", precision, *flags)


@contextmanager
def replica(model: Path, workload: Workload, bf16: bool, *flags: str) -> Iterator[str]:
    """Noria's, for either trainer. Its context is tight, since TRL plans as if every sample filled it."""
    context = workload.prompt_tokens + workload.completion_tokens
    sizes = f"--kv-cache-gib={KV_CACHE_GIB}", f"--max-lora-rank={RANK}", f"--max-model-len={context}"
    with (
        noria_server(model, bf16, *sizes, *flags) as url,
        _with_lengths(url, workload) if workload.is_uneven else nullcontext(url) as front,
    ):
        yield front


@contextmanager
def _with_lengths(url: str, workload: Workload) -> Iterator[str]:
    """A proxy that ends each prompt's completions at the workload's lengths, as if the model had."""
    counts: dict[tuple[int, ...], Iterator[int]] = defaultdict(itertools.count)
    lock = threading.Lock()

    def shortened(body: bytes) -> bytes:
        request = json.loads(body)
        if request.get("max_tokens") == workload.completion_tokens:
            with lock:
                request["max_tokens"] = workload.lengths[next(counts[tuple(request["prompt"])]) % GROUP_SIZE]
        return json.dumps(request).encode()

    class Handler(BaseHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def forward(self) -> None:
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            generates = self.path == "/v1/completions"
            headers = {name: value for name, value in self.headers.items() if name.lower() != "content-length"}
            upstream = http.client.HTTPConnection(url.removeprefix("http://"))
            upstream.request(self.command, self.path, shortened(body) if generates else body, headers)
            with upstream.getresponse() as reply:
                text = reply.read().replace(b'"finish_reason":"length"', b'"finish_reason":"stop"')
            upstream.close()
            self.send_response_only(reply.status)
            self.send_header("Content-Type", reply.getheader("Content-Type", "text/plain"))
            self.send_header("Content-Length", str(len(text)))
            self.end_headers()
            self.wfile.write(text)

        def handle(self) -> None:
            # A trainer that has finished hangs up.
            with suppress(ConnectionError):
                super().handle()

        do_GET = do_POST = forward

    class Proxy(ThreadingHTTPServer):
        request_queue_size = 1024

    with Proxy(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_port}"
        finally:
            proxy.shutdown()
