"""Starting a real vLLM on the CPU, and telling whether two servers have the same weights."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import conftest  # noqa: F401 (it turns telemetry off)
import pytest
import torch
from clients import Client
from families import make_family
from ports import free_port
from waiting import wait_until

BIN = Path(__file__).parents[2] / "build/interop/bin"
SMALL = ["--kv-cache-memory-bytes=200000000", "--enforce-eager", "--max-num-seqs=64", "--host=127.0.0.1"]
# More than one block of the CPU's prefix cache.
PROMPT = [3 + i * 7 % 250 for i in range(300)]
ENVIRONMENT = {
    "PATH": f"{BIN}:{os.environ['PATH']}",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "PASSIVE",
    "TORCH_COMPILE_DISABLE": "1",
    # Without bytecode each of vLLM's processes takes a minute to start.
    "PYTHONDONTWRITEBYTECODE": "",
}
# vLLM's CPU kernels take only some sizes. Half of 96 is none of them, so those experts are also padded.
SIZES = {
    "qwen3_moe": {"head_dim": 32, "moe_intermediate_size": 96},
    "mixtral": {"head_dim": 32, "intermediate_size": 128, "num_key_value_heads": 1},
    "granitemoe": {"intermediate_size": 256},
    "phi3": {"intermediate_size": 128},
    "deepseek_v3": {"moe_intermediate_size": 64, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "q_lora_rank": 32}
    | {"qk_nope_head_dim": 128, "v_head_dim": 128, "topk_method": "noaux_tc", "scoring_func": "sigmoid"},
}


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def tiny_family(folder, family):
    return make_family(folder, family, torch.bfloat16, hidden_size=128, vocab_size=320, **SIZES[family])


@contextlib.contextmanager
def _process(log, program, *arguments, **environment):
    command, variables = [BIN / program, *map(str, arguments), *SMALL], os.environ | environment
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output, env=variables, start_new_session=True) as process,
    ):
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def vllm(log, *command, key=None, **environment):
    port = free_port()
    with _process(log, *command[:3], f"--port={port}", *command[3:], **environment) as process:
        server = Client(f"http://127.0.0.1:{port}", key)
        server.process = process

        def is_up():
            assert process.poll() is None, log.read_text()[-5000:]
            with contextlib.suppress(OSError):
                return server.get("/v1/models")

        wait_until(is_up, 900, pause_s=0.5)
        yield server


def headless(log, model, *flags):
    """A further node of a server."""
    return _process(log, "vllm", "serve", model, "--headless", *flags)


def follower(folder, model, *flags, **options):
    command = ["noria", "serve", model, "--engine=vllm", f"--bucket={folder / 'bucket'}", *flags]
    return vllm(folder / "follower.log", *command, **options)


def nudge_every_tensor(tensors, step):
    """A hundredth of each, and its first and last element."""
    generator = torch.Generator().manual_seed(step)
    for tensor in tensors:
        flat = tensor.data.view(-1)
        chosen = torch.rand(len(flat), generator=generator) < 0.01
        chosen[[0, -1]] = True
        flat[chosen] += 0.25 * torch.randn(int(chosen.sum()), generator=generator).to(flat.dtype)


def fingerprint(server):
    """Exact comparisons need the same arithmetic, so nothing may come from the cache."""
    choice = server.choice(PROMPT, temperature=0, logprobs=5, prompt_logprobs=1, cache_salt="fresh")
    return choice["token_ids"], choice["logprobs"], choice["prompt_logprobs"]


def server_info(server):
    return server.get("/server_info?config_format=json")


def written(server):
    """The values that each worker wrote for the last version, or None if it loaded every weight."""
    return [worker["changes"] for worker in server_info(server)["last_update"]["workers"]]
