"""Generated tokens a second of `noria serve` beside llama.cpp's server and vLLM's, on 32 rollouts with logprobs.

Each group of 8 is one request, so every server knows that they share a prompt. Every round has new prompts. A side
that is left out keeps its earlier figures.
"""

import argparse
import functools
import json
import os
import random
import statistics
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import workloads
from servers import noria_server, server
from workloads import GROUP_SIZE, HAS_BF16, MODEL, WORKLOADS, Workload, in_fresh_process, record, recorded_sides

# By new tokens: the workload, and its timed rounds.
CASES = {24: (WORKLOADS["short"], 3), 256: (WORKLOADS["long_completion"], 1)}
# A setting is the weights' type and any of these, such as "f16,shared".
LLAMA_CPP_OPTIONS = {
    "shared": ["--kv-unified"],
    "separate": ["--no-kv-unified"],
    "flash": ["--flash-attn", "on"],
    "plain": ["--flash-attn", "off"],
}
# A shared cache is the faster for short completions, and separate ones for long.
LLAMA_CPP_SETTINGS = [f"{'bf16' if HAS_BF16 else 'f16'},{cache},flash" for cache in ("shared", "separate")]
VLLM = Path("build/interop/bin/vllm")
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    # It would otherwise keep a core for its front end.
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    # Without bytecode each of its processes takes a minute to start.
    "PYTHONDONTWRITEBYTECODE": "",
}
SIDES = ("noria", "llama_cpp", "vllm")
# From a URL and a request's common fields to each completion's logprobs.
Ask = Callable[[str, dict[str, Any]], list[list[float]]]
Servers = Iterator[tuple[str, AbstractContextManager[str]]]


def post(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        return json.load(reply)


def ask_openai(url: str, body: dict[str, Any]) -> list[list[float]]:
    reply = post(f"{url}/v1/completions", body | {"logprobs": 0, "return_token_ids": True})
    return [choice["logprobs"]["token_logprobs"] for choice in reply["choices"]]


def ask_llama_cpp(url: str, body: dict[str, Any]) -> list[list[float]]:
    sampling = {"n_probs": 1, "samplers": ["temperature"], "return_tokens": True, "n_cmpl": body["n"]}
    reply = post(f"{url}/completion", body | sampling)
    choices = reply if body["n"] > 1 else [reply]
    return [[token["logprob"] for token in choice["completion_probabilities"]] for choice in choices]


def one_round(url: str, ask: Ask, workload: Workload, tokens: int, rng: random.Random) -> float:
    common = {"n": GROUP_SIZE, "max_tokens": tokens, "temperature": 1.0, "ignore_eos": True}
    bodies = [
        common | {"prompt": rng.choices(range(100, 5000), k=workload.prompt_tokens)} for _ in range(workload.groups)
    ]
    start = time.perf_counter()
    with ThreadPoolExecutor(workload.groups) as pool:
        groups = list(pool.map(functools.partial(ask, url), bodies))
    rate = workload.samples * tokens / (time.perf_counter() - start)
    assert [len(logprobs) for group in groups for logprobs in group] == [tokens] * workload.samples
    return rate


def measure(url: str, ask: Ask, cases: dict[int, tuple[Workload, int]]) -> dict[int, dict[str, float]]:
    """For each case the median rate, after a short round to warm up, and the logprob of one greedy token."""
    rng, found = random.Random(0), {}
    ((logprob,),) = ask(url, {"prompt": list(range(1000, 1020)), "n": 1, "max_tokens": 1, "temperature": 0.0})
    for key, (workload, rounds) in cases.items():
        one_round(url, ask, workload, 3, rng)
        rates = [one_round(url, ask, workload, workload.completion_tokens, rng) for _ in range(rounds)]
        found[key] = {"tokens_per_s": statistics.median(rates), "logprob": logprob}
    return found


def noria_servers(folder: Path) -> Servers:
    yield "fp32", noria_server(folder, False)
    if HAS_BF16:
        yield "bf16", noria_server(folder, True)


def _convert(folder: Path, file: Path, dtype: str) -> None:
    from to_gguf import write_gguf

    write_gguf(folder, file, dtype)


def llama_cpp_servers(folder: Path, program: str, settings: list[str]) -> Servers:
    workload = WORKLOADS["long_completion"]
    context = workload.samples * (workload.prompt_tokens + workload.completion_tokens + 1)
    sizes = ["--parallel", workload.samples, "--ctx-size", context, "--threads", len(os.sched_getaffinity(0))]
    with tempfile.TemporaryDirectory() as scratch:
        for setting in settings:
            dtype, *options = setting.split(",")
            if not (file := Path(scratch, f"{dtype}.gguf")).exists():
                in_fresh_process(_convert, folder, file, dtype)
            flags = [flag for option in options for flag in LLAMA_CPP_OPTIONS[option]]
            yield setting, server(program, "--model", file, "--offline", "--cache-ram", 0, *sizes, *flags)


def vllm_servers(folder: Path, compiled: bool) -> Servers:
    dtype = "bfloat16" if HAS_BF16 else "float32"
    sizes = [f"--kv-cache-memory-bytes={2 << 30}", "--max-model-len=512", "--max-num-seqs=32"]
    flags = [f"--dtype={dtype}", "--generation-config=vllm", *sizes, *([] if compiled else ["--enforce-eager"])]
    yield (
        f"{dtype},{'compiled' if compiled else 'eager'}",
        server(VLLM, "serve", folder, *flags, environment=VLLM_ENVIRONMENT),
    )


def ratios(tokens: int, sides: dict[str, Any]) -> dict[str, float]:
    if "noria" not in sides:
        return {}
    expected, best = sides["noria"]["fp32"]["logprob"], {}
    for side in filter(sides.get, SIDES):
        for setting, figures in sides[side].items():
            if not abs(figures["logprob"] - expected) < 0.1:
                sys.exit(f"{side} with {setting} gives the logprob {figures['logprob']}, and Noria in fp32 {expected}")
        best[side] = max(figures["tokens_per_s"] for figures in sides[side].values())
    return {f"serve_vs_{side}_{tokens}": best["noria"] / rate for side, rate in best.items() if side != "noria"}


def record_all(sides: dict[int, dict[str, Any]]) -> None:
    for tokens, each in sides.items():
        record(ratios(tokens, each), **{f"serve_{tokens}": each})
    found = [workloads.recorded()["ratios"].get(f"serve_vs_llama_cpp_{tokens}") for tokens in CASES]
    if all(found):
        record({"serve_vs_llama_cpp": min(found)})


def main() -> None:
    from noria.store.hub import model_folder

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", type=int, choices=CASES, default=list(CASES), help="New tokens")
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES if VLLM.exists() else SIDES[:2])
    parser.add_argument("--rounds", type=int)
    parser.add_argument("--llama-server", default="build/llama-native/bin/llama-server")
    example = f"Such as f16 or f32,{','.join(LLAMA_CPP_OPTIONS)}"
    parser.add_argument("--llama-cpp", nargs="+", metavar="SETTING", default=LLAMA_CPP_SETTINGS, help=example)
    parser.add_argument("--vllm-eager", action="store_true", help="Saves the minutes in which vLLM compiles the model")
    parser.add_argument("--small", action="store_true", help="Tiny lengths, to try the script")
    arguments = parser.parse_args()
    if arguments.small:
        workloads.RESULTS = workloads.RESULTS.with_stem("bench-small")
    cases = {
        tokens: (workload.shrunk() if arguments.small else workload, arguments.rounds or rounds)
        for tokens, (workload, rounds) in CASES.items()
        if tokens in arguments.only
    }
    folder = model_folder(MODEL)
    servers = {
        "noria": (noria_servers(folder), ask_openai),
        "llama_cpp": (llama_cpp_servers(folder, arguments.llama_server, arguments.llama_cpp), ask_llama_cpp),
        "vllm": (vllm_servers(folder, not arguments.vllm_eager), ask_openai),
    }
    sides = {tokens: recorded_sides(f"serve_{tokens}", workload) for tokens, (workload, _) in cases.items()}
    for side in arguments.sides:
        (settings, ask), start = servers[side], time.monotonic()
        for each in sides.values():
            each[side] = {}
        for setting, starting in settings:
            with starting as url:
                for tokens, figures in measure(url, ask, cases).items():
                    sides[tokens][side][setting] = figures | {"at": time.strftime("%F %T")}
                    print(
                        f"  {side:<10}{setting:<22}{tokens:4} new: {figures['tokens_per_s']:5.0f} tokens/s", flush=True
                    )
        print(f"  {side} took {time.monotonic() - start:.0f} s", flush=True)
        record_all(sides)


if __name__ == "__main__":
    main()
