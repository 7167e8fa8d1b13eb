"""How long vLLM pauses for a version of a mixture of experts, by the changes and the weights that a worker holds.

A real vLLM on the CPU, which `make interop` installs, follows a sharded bucket in a folder. The peer is vLLM's own
`reload_weights` on the same server.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from noria.sync.serving_split import serving_split
from safetensors.torch import save_file
from serve_vs_llama_cpp import VLLM, VLLM_ENVIRONMENT
from servers import server
from workloads import record

import noria

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/python"))
from clients import Client
from tiny import make_tokenizer
from waiting import wait_until

WIDTH, EXPERT_WIDTH, EXPERTS, VOCABULARY = 1024, 512, 32, 1024
# With none, one weight changes, which shows the part of the pause that is fixed.
DENSITIES = (0, 0.001, 0.003, 0.01)
HEADLINE_DENSITY = 0.003
ROUNDS = 5


def make_model(folder: Path, layers: int) -> dict[str, torch.Tensor]:
    """A Qwen3-MoE with 53M weights a layer."""
    config = transformers.Qwen3MoeConfig(
        architectures=["Qwen3MoeForCausalLM"],
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        moe_intermediate_size=EXPERT_WIDTH,
        num_experts=EXPERTS,
        num_experts_per_tok=2,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        max_position_embeddings=128,
        dtype="bfloat16",
    )
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    shapes = {name: weight.shape for name, weight in model.named_parameters() if ".experts." not in name}
    for expert in (f"model.layers.{layer}.mlp.experts.{index}" for layer in range(layers) for index in range(EXPERTS)):
        shapes |= {f"{expert}.{name}_proj.weight": (EXPERT_WIDTH, WIDTH) for name in ("gate", "up")}
        shapes[f"{expert}.down_proj.weight"] = (WIDTH, EXPERT_WIDTH)
    weights = {name: (0.02 * torch.randn(shape)).bfloat16() for name, shape in shapes.items()}
    config.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    save_file(weights, folder / "model.safetensors")
    return weights


def change(weights: dict[str, torch.Tensor], density: float) -> None:
    weights["model.norm.weight"].view(torch.int16)[0] ^= 1
    for weight in weights.values():
        weight.view(-1).view(torch.int16)[torch.randint(weight.numel(), (int(density * weight.numel()),))] ^= 1


def measure(folder: Path, layers: int, workers: int) -> dict[str, Any]:
    base, bucket = folder / "base", folder / "bucket"
    weights = make_model(base, layers)
    split = serving_split(json.loads((base / "config.json").read_text()), workers)
    flags = ["--middleware=noria.vllm.Middleware", "--worker-extension-cls=noria.vllm.WorkerExtension"]
    flags += [f"--tensor-parallel-size={workers}", "--enforce-eager", "--kv-cache-memory-bytes=100000000"]
    flags += ["--max-num-seqs=4", "--max-num-batched-tokens=128"]
    one_thread = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "TORCH_COMPILE_DISABLE": "1"}
    environment = VLLM_ENVIRONMENT | one_thread | {"NORIA_BUCKET": str(bucket), "VLLM_SERVER_DEV_MODE": "1"}
    with (
        server(VLLM, "serve", base, *flags, environment=environment) as url,
        noria.Publisher(bucket, base=base, serving_split=split, anchor_interval=1000) as publisher,
    ):
        client = Client(url)

        def state() -> dict[str, Any]:
            return client.get("/server_info?config_format=json")

        def publish() -> None:
            version = publisher.publish(weights)
            publisher.flush()
            wait_until(lambda: (now := state()["follower"])["name"] and now["version"] == version, 600, 0.5)

        def update(density: float) -> dict[str, float]:
            change(weights, density)
            publish()
            last = state()["last_update"]
            slowest = max(last["workers"], key=lambda worker: worker["write_s"])
            return slowest | {"pause_s": last["pause_s"], "background_s": last["background_s"]}

        publish()
        rounds = [[update(density) for density in DENSITIES] for _ in range(ROUNDS)]
        started = time.monotonic()
        assert client.post("/collective_rpc", {"method": "reload_weights"})[0] == 200
        reload_s = time.monotonic() - started
    updates = [
        {"density": density} | {key: statistics.median(each[key] for each in measured) for key in measured[0]}
        for density, measured in zip(DENSITIES, zip(*rounds, strict=True), strict=True)
    ]
    return {"weights": sum(map(torch.numel, weights.values())) // workers, "reload_s": reload_s, "updates": updates}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[2, 19], help="of each model")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--json", type=Path, default=Path("build/vllm_pause.json"))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    models = []
    for layers in sorted(arguments.layers):
        with tempfile.TemporaryDirectory(prefix="noria-") as folder:
            models.append(model := measure(Path(folder), layers, arguments.workers))
        print(f"{model['weights'] / 1e6:,.0f}M weights a worker, which vLLM reloads in {model['reload_s']:.2f} s")
        for each in model["updates"]:
            print(
                f"  {each['changes']:>10,} changes: a pause of {1e3 * each['pause_s']:.0f} ms, with a write of "
                f"{1e3 * each['write_s']:.1f} ms ({1e3 * each['cpu_s']:.1f} of CPU), "
                f"after {each['background_s']:.2f} s",
                flush=True,
            )
    largest = models[-1]
    headline = largest["updates"][DENSITIES.index(HEADLINE_DENSITY)]
    summary = headline | {"fixed_s": largest["updates"][0]["pause_s"], "weights": largest["weights"]}
    arguments.json.write_text(json.dumps(summary | {"workers": arguments.workers, "models": models}, indent=2) + "\n")
    record({"vllm_pause_vs_reload": largest["reload_s"] / headline["pause_s"]})


if __name__ == "__main__":
    main()
