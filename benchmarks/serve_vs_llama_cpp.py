"""Generated tokens per second of `noria serve` beside llama.cpp's server, on 32 rollouts in groups of 8 with logprobs.

Each group is one request for 8 completions, so both servers know that they share a prompt. Every round has new prompts.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from workloads import GROUP_SIZE, GROUPS, HAS_BF16, MODEL, SAMPLES, WORKLOADS, in_fresh_process, record

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/python"))
from ports import free_port
from waiting import wait_until

WORKLOAD = WORKLOADS["short"]
WEIGHTS = ("f16", "bf16", "f32")
# Without flash attention it is half as fast.
LLAMA_CPP_FLAGS = {
    "shared cache": ["--kv-unified", "--flash-attn", "on"],
    "a cache a slot": ["--no-kv-unified", "--flash-attn", "on"],
}
# For each completion, the logprob of each of its tokens.
Ask = Callable[[str, list[int], float], list[list[float]]]


def post(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)


def _body(prompt: list[int], temperature: float) -> dict[str, Any]:
    lengths = {"n": GROUP_SIZE, "max_tokens": WORKLOAD.completion_tokens, "ignore_eos": True}
    return {"prompt": prompt, "temperature": temperature, **lengths}


def ask_noria(url: str, prompt: list[int], temperature: float) -> list[list[float]]:
    reply = post(f"{url}/v1/completions", _body(prompt, temperature) | {"logprobs": 0, "return_token_ids": True})
    return [choice["logprobs"]["token_logprobs"] for choice in reply["choices"]]


def ask_llama_cpp(url: str, prompt: list[int], temperature: float) -> list[list[float]]:
    sampling = {"n_probs": 1, "samplers": ["temperature"], "return_tokens": True, "n_cmpl": GROUP_SIZE}
    reply = post(f"{url}/completion", _body(prompt, temperature) | sampling)
    return [[token["logprob"] for token in choice["completion_probabilities"]] for choice in reply]


@contextmanager
def server(*command: object) -> Iterator[str]:
    port = free_port()
    url = f"http://127.0.0.1:{port}"

    def is_up() -> bool:
        assert process.poll() is None, f"this ended early: {process.args}"
        with suppress(OSError), urllib.request.urlopen(f"{url}/health"):
            return True
        return False

    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(is_up, 300, 0.1)
            yield url
        finally:
            process.kill()


def measure(label: str, url: str, ask: Ask, rounds: int) -> tuple[float, float]:
    """The median rate after a round to warm up, and the logprob of one greedy token."""
    rng, rates = random.Random(0), []
    for _ in range(rounds + 1):
        prompts = [rng.choices(range(100, 5000), k=WORKLOAD.prompt_tokens) for _ in range(GROUPS)]
        start = time.perf_counter()
        with ThreadPoolExecutor(GROUPS) as pool:
            groups = list(pool.map(lambda prompt: ask(url, prompt, 1.0), prompts))
        rates.append(SAMPLES * WORKLOAD.completion_tokens / (time.perf_counter() - start))
        assert [len(tokens) for group in groups for tokens in group] == [WORKLOAD.completion_tokens] * SAMPLES
    print(f"  {label:<50}{statistics.median(rates[1:]):6.0f} tokens/s", flush=True)
    return statistics.median(rates[1:]), ask(url, list(range(1000, 1020)), 0.0)[0][0]


def check_logprob(label: str, logprob: float, in_fp32: float) -> None:
    if not abs(logprob - in_fp32) < 0.1:
        sys.exit(f"{label} gives the logprob {logprob}, where Noria in fp32 gives {in_fp32}")


def convert(folder: Path, file: Path, dtype: str) -> None:
    from to_gguf import write_gguf

    write_gguf(folder, file, dtype)


def main() -> None:
    from noria.store.hub import model_folder

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-server", default="build/llama-native/bin/llama-server")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    folder, threads = model_folder(MODEL), len(os.sched_getaffinity(0))
    with server(sys.executable, "-m", "noria", "serve", folder, "--device=cpu") as url:
        ours, our_logprob = measure("Noria", url, ask_noria, arguments.rounds)
    rates = {"noria": ours}
    if HAS_BF16:
        with server(sys.executable, "-m", "noria", "serve", folder, "--device=cpu", "--bf16") as url:
            rates["noria, bf16"], logprob = measure("Noria, bf16", url, ask_noria, arguments.rounds)
        check_logprob("Noria, bf16", logprob, our_logprob)

    theirs: dict[tuple[str, str], float] = {}
    with tempfile.TemporaryDirectory() as scratch:

        def try_llama_cpp(dtype: str, setting: str) -> None:
            sizes = ["--parallel", SAMPLES, "--ctx-size", SAMPLES * 128, "--threads", threads, "--cache-ram", 0]
            command = [arguments.llama_server, "--model", f"{scratch}/{dtype}.gguf", "--offline", *sizes]
            with server(*command, *LLAMA_CPP_FLAGS[setting]) as url:
                label = f"llama.cpp, {dtype}, {setting}"
                theirs[dtype, setting], logprob = measure(label, url, ask_llama_cpp, arguments.rounds)
            check_logprob(label, logprob, our_logprob)

        first, *others = LLAMA_CPP_FLAGS
        for dtype in WEIGHTS:
            in_fresh_process(convert, folder, Path(scratch, f"{dtype}.gguf"), dtype)
            try_llama_cpp(dtype, first)
        best_dtype, _ = max(theirs, key=theirs.__getitem__)
        for setting in others:
            try_llama_cpp(best_dtype, setting)
    ours = max(rates.values())
    rates |= {"llama.cpp, " + ", ".join(key): rate for key, rate in theirs.items()}
    record({"serve_vs_llama_cpp": ours / max(theirs.values())}, serve_tokens_per_s=rates)


if __name__ == "__main__":
    main()
