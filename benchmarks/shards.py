"""Sharded sync between real processes, through SeaweedFS: what each process computes, holds and fetches.

Each process has one thread and a proxy of its own, which counts its bytes. It takes about 14 GB of memory.
"""

import argparse
import json
import multiprocessing
import os
import re
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import shard_model
import shard_projection
import torch
import torch.distributed as dist
from delay_proxy import DelayProxy
from workloads import record

import noria

sys.path.append(str(Path(__file__).parents[1] / "tests/python"))
from s3_server import S3Server, aws_environment

STEPS = 3


@dataclass(frozen=True)
class Setup:
    publishers: int
    followers: int
    # That the publishers are told of. 0 means that nothing is sharded.
    shares: int

    def __str__(self) -> str:
        return f"{self.publishers} to {self.followers}" + (f", {self.shares} shares" if self.shares else ", unsharded")


def anonymous_bytes() -> int:
    return int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


class PeakMemory:
    def __init__(self) -> None:
        self._idle = self._peak = anonymous_bytes()
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()

    def _watch(self) -> None:
        while not self._done.wait(0.02):
            self._peak = max(self._peak, anonymous_bytes())

    def finish(self) -> int:
        self._done.set()
        self._thread.join()
        return max(self._peak, anonymous_bytes()) - self._idle


def work(
    setup: Setup, role: str, rank: int, folder: Path, layers: int, url: str, endpoint: str, pipe: Connection
) -> None:
    """Moves to each version that comes down the pipe, and answers with the CPU time that this took."""
    os.environ.update(aws_environment(endpoint), GLOO_SOCKET_IFNAME="lo")
    noria._core.set_thread_count(1)
    torch.set_num_threads(1)
    ranks = setup.publishers if role == "publisher" else setup.followers
    dist.init_process_group("gloo", init_method=f"file://{folder}/{url[5:]}-{role}", rank=rank, world_size=ranks)
    tensors = shard_model.tensors_of(layers)

    def part_at(version: int) -> dict[str, noria.Shard]:
        return shard_model.part_of(shard_model.open_pool(folder, version), tensors, role, rank, ranks)

    def split(name: str, _shape: tuple[int, ...]) -> noria.Cut | None:
        dim = tensors[name].served_along
        return None if dim is None else noria.Cut(setup.shares, dim)

    memory = PeakMemory()
    held = {
        name: replace(shard, local=shard.local.clone(memory_format=torch.contiguous_format))
        for name, shard in part_at(0).items()
    }
    given = held if setup.shares else {name: shard.local for name, shard in held.items()}
    if role == "publisher":
        side = noria.Publisher(url, base=folder / "base", serving_split=split if setup.shares else None)
    else:
        side = noria.Follower(url)
    for version in range(STEPS + 1):
        # Watching the memory takes CPU time, so the last step goes without.
        peak = memory.finish() if version == STEPS else 0
        wanted = part_at(version)
        if role == "publisher":
            for name, shard in wanted.items():
                held[name].local.copy_(shard.local)
        pipe.send(None)
        pipe.recv()
        began = time.process_time()
        if role == "publisher":
            side.publish(given)
            side.flush()
        else:
            side.update(given, wait_for=version)
        pipe.send(time.process_time() - began)
        pipe.recv()
        exact = all(
            torch.equal(held[name].local.view(torch.int16), wanted[name].local.view(torch.int16)) for name in held
        )
        pipe.send(exact)
    pipe.send(peak / sum(shard.local.nbytes for shard in held.values()))
    pipe.recv()


class Counter:
    def __init__(self) -> None:
        self.bytes = 0

    def __call__(self, piece: bytes) -> None:
        self.bytes += len(piece)


def run(setup: Setup, folder: Path, layers: int, server: S3Server) -> dict[str, float]:
    url = server.create_bucket(f"run-{setup.publishers}-{setup.followers}-{setup.shares}")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__"])
    sides = {"publisher": setup.publishers, "follower": setup.followers}
    pipes, counters, processes = {role: [] for role in sides}, {role: [] for role in sides}, []
    for role, ranks in sides.items():
        for rank in range(ranks):
            counters[role].append(Counter())
            proxy = DelayProxy(server.port, 0, on_answer=counters[role][-1])
            pipe, other_end = context.Pipe()
            arguments = setup, role, rank, folder, layers, url, proxy.url, other_end
            processes.append(context.Process(target=work, args=arguments, daemon=True))
            processes[-1].start()
            other_end.close()
            pipes[role].append(pipe)

    def hear(role: str) -> list:
        return [pipe.recv() for pipe in pipes[role]]

    def ask(role: str) -> list:
        for pipe in pipes[role]:
            pipe.send(None)
        return hear(role)

    cpu_s, fetched = {role: [] for role in sides}, {}
    for version in range(STEPS + 1):
        hear("publisher"), hear("follower")
        if version == 1:
            fetched = {role: [counter.bytes for counter in counters[role]] for role in sides}
        for role in sides:
            cpu_s[role].append(max(ask(role)))
        if not all(ask("publisher") + ask("follower")):
            raise SystemExit(f"{setup}: version {version} is not bit-exact")

    objects = server.client().list_objects_v2(Bucket=url[5:])["Contents"]
    delta_bytes = sum(item["Size"] for item in objects if re.search(r"/delta/|manifests/0*[1-9]", item["Key"])) / STEPS
    result = {"delta_bytes": delta_bytes}
    for role, ranks in sides.items():
        most = max(counter.bytes - start for counter, start in zip(counters[role], fetched[role], strict=True))
        result[f"{role}_cpu_s"] = min(cpu_s[role][1:])
        result[f"{role}_memory"] = max(hear(role))
        result[f"{role}_fetched"] = most / STEPS / (delta_bytes / ranks)
    for process in processes:
        process.kill()
        process.join()
    print(f"{setup}: {json.dumps(result)}", file=sys.stderr, flush=True)
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3, help="Of 623M weights each.")
    layers = parser.parse_args().layers
    tensors = shard_model.tensors_of(layers)
    weights = sum(torch.Size(tensor.shape).numel() for tensor in tensors.values())
    whole, main_case, one, eight = setups = Setup(1, 1, 0), Setup(8, 4, 4), Setup(1, 1, 8), Setup(8, 8, 8)
    with tempfile.TemporaryDirectory() as scratch, S3Server(Path(scratch, "s3")) as server:
        density = shard_model.write_versions(Path(scratch), tensors, STEPS)
        results = {setup: run(setup, Path(scratch), layers, server) for setup in setups}

    print(f"{weights / 1e9:.2f}B weights, {density:.2%} changed in a step, every version bit-exact\n")
    print("| Publishers to followers | Delta, MB | CPU, s | Memory | Fetched |\n|---|---:|---:|---:|---:|")
    for setup, result in results.items():
        pairs = [
            f"{result[f'publisher_{figure}']:.2f}, {result[f'follower_{figure}']:.2f}"
            for figure in ("cpu_s", "memory", "fetched")
        ]
        print(f"| {setup} | {result['delta_bytes'] / 1e6:.2f} | {' | '.join(pairs)} |")
    print(f"\n{shard_projection.describe(weights, results[eight], 8)}\n")

    def busiest(setup: Setup, figure: str) -> float:
        return max(results[setup][f"{role}_{figure}"] for role in ("publisher", "follower"))

    ratios = {"shard_scaling": busiest(one, "cpu_s") / busiest(eight, "cpu_s")}
    ratios["shard_bytes_vs_unsharded"] = results[main_case]["delta_bytes"] / results[whole]["delta_bytes"]
    ratios |= {f"shard_{figure}_vs_share": busiest(main_case, figure) for figure in ("memory", "fetched")}
    record(ratios, shards={str(setup): result for setup, result in results.items()})


if __name__ == "__main__":
    main()
