"""Size, speed, serving pause and memory of weight sync, beside TRL's way, PyTorch and XOR with zstd.

Every time is a median of rounds in which all methods take turns, on the same threads and the same tensors.
"""

import argparse
import contextlib
import ctypes
import json
import os
import platform
import re
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

# Threads that spin after a torch call would take cores from the method that is timed next.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import delta_peers as peers
import torch
from delta_peers import Model
from delta_report import print_report, project
from noria.commands.pull import base_resolver
from noria.sync.fp8 import Fp8Quantizer
from noria.sync.fp8_model import BLOCK
from noria.sync.peers import Peers
from noria.sync.shards import as_shard
from noria.sync.tensors import host_bytes, to_raw
from safetensors.torch import load_file, save_file

from noria import _core


def load(checkpoint: Path) -> Model:
    files = sorted(checkpoint.glob("*.safetensors")) if checkpoint.is_dir() else [checkpoint]
    return {name: tensor.clone() for file in files for name, tensor in load_file(file).items()}


def clone(model: Model) -> Model:
    return {name: tensor.clone() for name, tensor in model.items()}


def raw(model: Model) -> list:
    return [to_raw(name, tensor) for name, tensor in model.items()]


def checkpoints(source: str, steps: int, base: str | None, scratch: Path) -> Iterator[Model]:
    if "," in source:
        yield from (load(Path(path)) for path in source.split(","))
        return
    bucket, stride = re.fullmatch(r"(.*?)(?:@([1-9]\d*))?", source).groups("1")
    kept = {int(path.name.split(".")[0]) for path in Path(bucket, "manifests").glob("*.json")}
    versions = sorted(kept, reverse=True)[:: int(stride)][: steps + 1]
    if len(versions) < 2:
        raise SystemExit(f"{source} is neither a bucket with enough versions nor checkpoints joined by commas")
    for version in reversed(versions):
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            _core.pull(bucket, version, folder, base_resolver(base))
            yield load(Path(folder))


def synthetic_step(elements: int) -> tuple[Model, Model]:
    """Normal fp32 masters before and after a normal step that changes 1% of their bf16 values.

    Each master lies anywhere between two bf16 values, as late in a long run, which is the costliest case to code.
    One tensor of ten million elements is repeated, in memory of its own each time.
    """
    torch.manual_seed(0)
    masters = 0.02 * torch.randn(10_000_000)
    before, after = masters.bfloat16(), (masters + 2.4e-7 * torch.randn_like(masters)).bfloat16()
    names = [f"layers.{i}.weight" for i in range(max(1, round(elements / len(masters))))]
    return {name: before.clone() for name in names}, {name: after.clone() for name in names}


def fp8_delta_size(before: Model, after: Model) -> int:
    """The same step as the publisher codes it in FP8. Matrices get zeros up to whole blocks, so that all convert."""
    quantizer = Fp8Quantizer()

    def tiled(tensor: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(tensor, (0, -tensor.shape[1] % BLOCK, 0, -tensor.shape[0] % BLOCK))

    def quantized(model: Model) -> _core.Weights:
        shards = ((name, as_shard(name, tiled(t) if t.dim() == 2 else t)) for name, t in model.items())
        converted = quantizer.convert(shards, lambda: Peers(None, alone=True), is_first=model is before)
        return _core.Weights(raw({name: shard.local for name, shard in converted}))

    return quantized(before).delta_to(quantized(after)).size


def memory_kib(field: str) -> int:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


class MemoryGrowth:
    """What set-up leaves on the heap, plus the peak of all resident memory after it: an upper bound on the heap."""

    def __init__(self) -> None:
        ctypes.CDLL(None).malloc_trim(0)
        self.heap = memory_kib("RssAnon")

    def set_up_is_done(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")
        self.baseline = memory_kib("VmRSS") - max(0, memory_kib("RssAnon") - self.heap)

    def peak_bytes(self) -> int:
        return 1024 * (memory_kib("VmHWM") - self.baseline)


def measure_memory(before: Model, after: Model, live: Model, scratch: Path) -> dict[str, int]:
    """Sends one version through a bucket, with the built-in trainer's publisher and the replicas' follower."""
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        options = _core.WeightPublisherOptions()
        options.run_id, options.base_folder = "benchmark", folder
        save_file(before, f"{folder}/model.safetensors")

        growth = MemoryGrowth()
        publisher = _core.WeightPublisher(f"{folder}/bucket", raw(live), options)
        growth.set_up_is_done()
        publisher.begin_writes()
        for index, name in enumerate(live):
            publisher.write(index, host_bytes(after[name]))
        publisher.publish(1)
        publisher.flush()
        trainer = growth.peak_bytes()
        del publisher

        peers.copy_model(before, live)
        growth = MemoryGrowth()
        growth.set_up_is_done()
        follower = _core.WeightFollower(f"{folder}/bucket", raw(live), None)
        assert follower.commit(600, []).version == 1
        return {"trainer": trainer, "replica": growth.peak_bytes()}


class Timer:
    def __init__(self) -> None:
        self.samples: dict[str, list[float]] = defaultdict(list)

    def __call__(self, name: str, function, *arguments):
        start = time.perf_counter()
        result = function(*arguments)
        self.samples[name].append(time.perf_counter() - start)
        return result

    def medians(self) -> dict[str, float]:
        return {name: statistics.median(samples) for name, samples in self.samples.items()}


def measure_step(before: Model, after: Model, rounds: int, with_zstd: bool, scratch: Path) -> dict:
    live, snapshot = clone(before), clone(before)
    old, new, served = (_core.Weights(raw(model)) for model in (before, after, live))
    expected = new.hash()
    changes = peers.torch_encode(before, after, as_integers=True)
    trl_file = scratch / "trl.safetensors"
    trl_file.write_bytes(peers.trl_file(changes))

    timer = Timer()
    for _ in range(rounds):
        timer("compare", peers.bare_compare, before, live)
        delta = timer("encode", old.delta_to, new)
        timer("torch_encode_bf16", peers.torch_encode, before, after, False)
        timer("torch_encode_int16", peers.torch_encode, before, after, True)
        timer("trl_pause", peers.trl_pause, trl_file, snapshot, live)
        peers.copy_model(before, live)
        patch = timer("decode", served.stage, delta)
        timer("pause", patch.commit)
        assert served.hash() == expected
        peers.copy_model(before, live)
    seconds = timer.medians()
    seconds["torch_encode"] = min(seconds["torch_encode_bf16"], seconds["torch_encode_int16"])

    sizes = {"noria": delta.size, "trl": trl_file.stat().st_size, "trl_gaps": len(peers.trl_gap_file(changes))}
    if with_zstd:
        sizes |= peers.xor_zstd_sizes(before, after)
    assert delta.changed == sum(len(positions) for positions, _ in changes.values())
    del patch, snapshot, changes
    return {
        "elements": sum(tensor.numel() for tensor in before.values()),
        "model_bytes": sum(tensor.nbytes for tensor in before.values()),
        "changed": delta.changed,
        "bytes": sizes,
        "seconds": seconds,
        "extra_memory_bytes": measure_memory(before, after, live, scratch),
    }


def pause_by_changes(before: Model, after: Model, rounds: int) -> dict:
    """The pause on a whole model when only a tenth of its tensors change."""
    partly = before | {name: after[name] for name in list(after)[: max(1, len(after) // 10)]}
    live = clone(before)
    served = _core.Weights(raw(live))
    delta = served.delta_to(_core.Weights(raw(partly)))
    timer = Timer()
    for _ in range(rounds):
        timer("pause", served.stage(delta).commit)
        peers.copy_model(before, live)
    return {"changed": delta.changed, "seconds": timer.medians()["pause"]}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--run", action="append", default=[], metavar="LABEL=SOURCE", help="BUCKET, BUCKET@STRIDE or OLD,NEW[,...]")
    add("--steps", type=int, default=1, help="how many of a bucket's last steps to measure")
    add("--base", help="the buckets' base model, if it has moved")
    add("--synthetic", type=float, default=1e9, metavar="ELEMENTS", help="0 leaves synthetic weights out")
    add("--no-zstd", action="store_true", help="leaves out the slowest peer")
    add("--rounds", type=int, default=5)
    add("--threads", type=int, default=len(os.sched_getaffinity(0)))
    add("--link-gbps", type=float, default=10, help="the link that the projection assumes")
    add("--json", type=Path, help="also write everything to this file")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.set_num_threads(arguments.threads)
    _core.set_thread_count(arguments.threads)
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    results = {
        "machine": f"{processor[1] if processor else platform.machine()}, {arguments.threads} threads",
        "torch": torch.__version__,
        "rounds": arguments.rounds,
        "steps": {},
    }
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for run in arguments.run:
            label, _, source = run.partition("=")
            for i, pair in enumerate(pairwise(checkpoints(source, arguments.steps, arguments.base, scratch))):
                step = measure_step(*pair, arguments.rounds, not arguments.no_zstd, scratch)
                with contextlib.suppress(_core.BadInput):  # A model with no layer that FP8 converts.
                    step["bytes"]["fp8"] = fp8_delta_size(*pair)
                results["steps"][f"{label} #{i + 1}"] = step
        if arguments.synthetic:
            small = measure_step(
                *synthetic_step(arguments.synthetic / 10), arguments.rounds, not arguments.no_zstd, scratch
            )
            pair = synthetic_step(arguments.synthetic)
            large = measure_step(*pair, arguments.rounds, False, scratch)
            results["steps"] |= {"synthetic / 10": small, "synthetic": large}
            results["pause_with_a_tenth_of_the_changes"] = pause_by_changes(*pair, arguments.rounds)
            results["projection"] = project(large, arguments.link_gbps)
    print_report(results)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
