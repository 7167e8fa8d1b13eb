"""Real runs on a real S3 server whose processes are killed at random moments. `make chaos` runs this file."""

import argparse
import contextlib
import itertools
import json
import os
import random
import re
import shutil
import signal
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import psutil
import torch
from chaos_processes import end, start, start_ranks
from clients import Client
from commands import attempt, succeed
from noria.store.buckets import open_bucket
from ports import free_ports
from runs import last_record, read_metrics, write_run
from s3_server import S3Server
from safetensors.torch import load_file
from tiny import assert_same, load, logprobs, make_model
from waiting import wait_until
from weights import assert_same_bits

from noria import _core

PATIENCE_S = 600
KILLS_PER_RUN = 20
PROMPT = list(range(10, 30))


@dataclass(frozen=True)
class Setup:
    use_peft: bool
    # Each life of the trainer draws one: a learner and its number of ranks.
    trainers: tuple[tuple[str, int], ...]
    # Otherwise a built-in and a transformers replica outlive every trainer.
    starts_replicas: bool = False
    max_staleness: int = 4


SHARDED = (("transformers", 2), ("transformers", 3))
UNSHARDED = (("native", 1), ("native", 2), ("transformers", 1))
SETUPS = {
    "sharded, on-policy": Setup(False, SHARDED, max_staleness=0),
    "LoRA, every trainer": Setup(True, (*UNSHARDED, SHARDED[0])),
    "full, every trainer": Setup(False, UNSHARDED + SHARDED, max_staleness=0),
    "sharded": Setup(False, SHARDED),
    "full, its own replicas": Setup(False, (UNSHARDED[0], SHARDED[0]), starts_replicas=True),
}


def unlearnable(completion_ids, **_):
    """Every step changes the weights. The pause gives the kills time to land in every part of one."""
    time.sleep(0.005)
    return [sum(ids) % 7 for ids in completion_ids]


class Run:
    """One run, and a scheduler that starts its trainer again, each time on empty machines."""

    def __init__(self, folder, model, s3, setup, chance):
        self.folder, self.model, self.s3, self.setup, self.chance = folder, model, s3, setup, chance
        self.bucket = s3.create_bucket("chaos") + f"/{folder.name}"
        self.ports = [] if setup.starts_replicas else free_ports(2)
        self.replicas, self.ranks = [self.start_replica(i) for i in range(len(self.ports))], []
        settings = {"use_peft": setup.use_peft, "max_staleness": setup.max_staleness, "learning_rate": 1e-3}
        settings |= {"save_steps": 2, "anchor_interval": 5, "keep_versions": 8, "per_device_train_batch_size": 16}
        settings |= {"replicas": [f"http://127.0.0.1:{port}" for port in self.ports] or 2}
        settings |= {"replica_tensor_parallel_size": 2, "reward_funcs": [f"{__file__}:unlearnable"]}
        self.file = write_run(folder, model, bucket=self.bucket, **settings)
        self.lives, self.max_steps = 0, 10**6
        # The newest checkpoint that has been finished.
        self.saved = 0
        self.checked = Counter()

    def start_replica(self, index):
        flags = [f"--port={self.ports[index]}", f"--engine={['builtin', 'transformers'][index]}", "--threads=1"]
        flags += [f"--bucket={self.bucket}", "--device=cpu", "--max-loras=16", "--kv-cache-gib=0.02"]
        return start(["serve", self.model, *flags], self.s3.environment(), self.folder / f"replica-{index}.log")

    def start_trainer(self):
        self.lives += 1
        self.output = self.folder / f"life-{self.lives}"
        self.log = self.folder / f"life-{self.lives}.log"
        learner, count = self.chance.choice(self.setup.trainers)
        changes = {"output_dir": self.output, "trainer": learner, "max_steps": self.max_steps}
        command = ["train", self.file, "--resume", *(f"--set={key}={value}" for key, value in changes.items())]
        self.ranks = start_ranks(count, command, self.s3.environment(), self.log)

    def end_life(self):
        end(self.ranks)
        self.check_life()

    def running(self):
        if self.ranks[0].exitcode == 1 and "every replica has died" in self.log.read_text():
            # Both were down at once, which ends a run after a checkpoint.
            assert "not saved" not in self.log.read_text()
            self.end_life()
            self.start_trainer()
        codes = {process.exitcode for process in [self.ranks[0], *self.replicas]}
        assert codes <= {None, 0}, f"a process of {self.folder} failed by itself:\n{self.log.read_text()}"
        return self.ranks[0].exitcode is None

    def is_training(self):
        return "replicas behind" in self.log.read_text()

    def wait_for_steps(self, count):
        wait_until(lambda: self.running() and self.is_training(), PATIENCE_S)
        step = last_record(self.output)["step"] + count
        wait_until(lambda: self.running() and last_record(self.output)["step"] >= step, PATIENCE_S)

    def children(self, command):
        found = []
        with contextlib.suppress(psutil.Error):
            found += (child for child in psutil.Process(self.ranks[0].pid).children() if command in child.cmdline())
        return found

    def kill(self, victim):
        """Returns what kind of process it was, or None if there was none."""
        self.running()
        if victim == "s3":
            self.s3.kill()
            self.s3.start(wait=False)
        elif victim == "trainer":
            return self.kill_a_rank()
        elif victim == "replica" and self.replicas:
            index = self.chance.randrange(len(self.replicas))
            end([self.replicas[index]])
            self.replicas[index] = self.start_replica(index)
        else:
            command = "serve" if victim == "replica" else "route"
            # A server that dies before the first step is a failed start, which ends a run on purpose.
            wait_until(lambda: self.running() and self.is_training() and self.children(command), PATIENCE_S)
            try:
                self.chance.choice(self.children(command)).kill()
            except (psutil.Error, IndexError):
                return None
        return victim

    def kill_a_rank(self):
        has_begun, kind = self.is_training(), "trainer" if len(self.ranks) == 1 else "rank"
        end([self.chance.choice(self.ranks)])
        # Ranks that have not met yet wait for ddp_timeout.
        if has_begun:
            if self.chance.random() < 0.5:
                for process in self.ranks:
                    process.terminate()
            wait_until(lambda: None not in [process.exitcode for process in self.ranks], PATIENCE_S)
            codes = [process.exitcode for process in self.ranks]
            assert set(codes) <= {1, 128 + signal.SIGTERM, -signal.SIGTERM, -signal.SIGKILL}, f"{codes} in {self.log}"
        self.end_life()
        self.start_trainer()
        return kind

    def check_life(self):
        """It went on from the newest finished checkpoint, and was given samples of the weights that it had."""
        log = self.log.read_text()
        assert "passing over" not in log, log
        if self.is_training():
            resumed = re.search(r"resuming run \w+ after step (\d+)", log)
            assert int(resumed[1] if resumed else 0) >= self.saved, f"step {self.saved} was saved, but:\n{log}"
            for record in read_metrics(self.output, "kl") if last_record(self.output)["step"] else []:
                if record["sample/staleness_max"] == 0 and record["step"] > int(resumed[1] if resumed else 0):
                    # One update moves it a thousand times as far.
                    assert record["kl"] < 1e-8, f"step {record['step']} of {self.output} was sampled by other weights"
                    self.checked["on-policy steps"] += 1
        listed = [checkpoint.step for checkpoint in _core.list_checkpoints(open_bucket(self.bucket))]
        assert max(listed, default=0) >= self.saved, f"step {self.saved} was saved, but the bucket has {listed}"
        self.saved = max(self.saved, last_record(self.output).get("checkpoint/step", 0), *listed)

    def check_a_replica(self):
        """It gives transformers' logprobs for the version that it names, unless it is down or that has been pruned."""
        server, pulled = Client(f"http://127.0.0.1:{self.chance.choice(self.ports)}"), self.folder / "served"
        try:
            newest = max(server.versions().items(), default=(0, None))[1]
            status, body = server.receive(server.begin(PROMPT, model=newest, max_tokens=1))
        except ConnectionError:
            return
        if status != 200:
            return
        choice = body["choices"][0]
        version = choice["token_versions"][0]
        shutil.rmtree(pulled, ignore_errors=True)
        if version > 0 and attempt("pull", self.bucket, "--version", version, "-o", pulled).status == 0:
            expected = load(self.model, pulled) if self.setup.use_peft else load(pulled)
            assert_same(choice["logprobs"]["token_logprobs"], logprobs(expected, PROMPT, choice["token_ids"]))
            self.checked["answers"] += 1

    def finish(self):
        self.wait_for_steps(1)
        self.end_life()
        self.max_steps = int(self.saved) + 4
        self.start_trainer()
        wait_until(lambda: not self.running(), PATIENCE_S)
        self.check_life()
        steps = read_metrics(self.output, "version")
        assert [record["step"] for record in steps] == list(range(1, self.max_steps + 1))
        assert all(earlier["version"] < later["version"] for earlier, later in itertools.pairwise(steps))
        succeed("verify", self.bucket)
        succeed("pull", self.bucket, "-o", self.folder / "pulled")
        (pulled,) = self.folder.glob("pulled/*.safetensors")
        (saved,) = self.output.glob(f"*/{pulled.name}")
        assert_same_bits(load_file(pulled), load_file(saved))


def survive(folder, model, s3, setup, victims, seed):
    """Trains to the end while the victims are killed in turn. Returns the counts of kills, and of checks passed."""
    chance, kills = random.Random(seed), Counter()
    folder.mkdir()
    with mock.patch.dict(os.environ, s3.environment()):
        run = Run(folder, model, s3, setup, chance)
        try:
            run.start_trainer()
            for victim in victims:
                if chance.random() < 0.25:
                    # While the last victim is still on its way back.
                    time.sleep(chance.uniform(0, 2))
                else:
                    run.wait_for_steps(chance.randint(1, 4))
                    if run.replicas:
                        run.check_a_replica()
                    time.sleep(chance.uniform(0, 0.1))
                if kind := run.kill(victim):
                    kills[kind] += 1
            run.finish()
        finally:
            end(run.ranks + run.replicas)
    return kills, run.checked


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # It stays if a run fails.
    folder = Path(tempfile.mkdtemp(prefix="noria-chaos-"))
    print(f"working in {folder}", flush=True)
    model, kills, checked = make_model(folder / "model", "llama", torch.bfloat16), Counter(), Counter()
    # Even a few kills go over every setup.
    per_run = min(KILLS_PER_RUN, -(-arguments.kills // len(SETUPS)))
    with S3Server(folder / "s3") as s3:
        for seed in itertools.count(arguments.seed):
            if (left := arguments.kills - kills.total()) <= 0:
                break
            name, began = list(SETUPS)[seed % len(SETUPS)], time.monotonic()
            weights = {"trainer": 9, "replica": 6, "router": 4, "s3": 1}
            victims = random.Random(seed).sample(list(weights), min(per_run, left), counts=weights.values())
            made, passed = survive(folder / f"run-{seed}", model, s3, SETUPS[name], victims, seed)
            print(f"seed {seed}, {name}: {json.dumps(made)} in {time.monotonic() - began:.0f} s", flush=True)
            kills, checked = kills + made, checked + passed
    shutil.rmtree(folder)
    print(f"{kills.total()} kills, {json.dumps(kills)}: every run finished and verified, no checkpoint was lost,")
    print(f"and the right weights were served in all that were checked, {json.dumps(checked)}")


if __name__ == "__main__":
    main()
