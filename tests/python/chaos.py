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
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from clients import NORIA
from runs import last_record, lower_half, read_metrics, write_run
from s3_server import S3Server
from waiting import wait_until

VICTIMS = ["trainer", "replica", "router", "s3"]
STEPS_PER_KILL = 12
PATIENCE_S = 600


def unhurried(**keywords):
    """Gives the kills time to land in every part of a step."""
    time.sleep(0.01)
    return lower_half(**keywords)


class Run:
    """One run, and a scheduler that starts its trainer again, each time on an empty machine."""

    def __init__(self, folder, model, s3, **changes):
        self.folder, self.s3 = folder, s3
        self.bucket = s3.create_bucket("chaos") + f"/{folder.name}"
        self.max_steps = changes["max_steps"]
        self.file = write_run(
            folder, model, bucket=self.bucket, reward_funcs=[f"{__file__}:unhurried"], replicas=2, **changes
        )
        self.lives = 0
        # The newest checkpoint that a trainer has reported as finished.
        self.saved = 0
        self.start_trainer()

    def start_trainer(self):
        self.lives += 1
        self.output = self.folder / f"life-{self.lives}"
        self.log = self.folder / f"life-{self.lives}.log"
        with self.log.open("wb") as log:
            command = [*NORIA, "train", self.file, "--resume", f"--set=output_dir={self.output}"]
            self.trainer = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | self.s3.environment())

    def running(self):
        if self.trainer.poll() == 1 and "every replica has died" in self.log.read_text():
            # Both were down at once, which ends a run after a checkpoint.
            assert "not saved" not in self.log.read_text()
            self.check_life()
            self.start_trainer()
        assert self.trainer.poll() in (None, 0), f"the trainer failed by itself:\n{self.log.read_text()}"
        return self.trainer.poll() is None

    def children(self, command):
        found = []
        with contextlib.suppress(psutil.Error):
            found += (child for child in psutil.Process(self.trainer.pid).children() if command in child.cmdline())
        return found

    def kill(self, victim, choose):
        """Returns whether there was such a process."""
        if victim == "s3":
            self.s3.kill()
            self.s3.start(wait=False)
            return True
        if victim == "trainer":
            self.trainer.kill()
            if self.trainer.wait() != -signal.SIGKILL:
                return False
            self.check_life()
            self.start_trainer()
            return True
        command = "serve" if victim == "replica" else "route"
        # A server that dies before the first step is a failed start, which ends a run on purpose.
        wait_until(lambda: not self.running() or (self.is_training() and self.children(command)), PATIENCE_S)
        with contextlib.suppress(psutil.Error, IndexError):
            choose(self.children(command)).kill()
            return True
        return False

    def is_training(self):
        return "replicas behind" in self.log.read_text()

    def check_life(self):
        """It went on from the newest finished checkpoint, or from a later one."""
        log = self.log.read_text()
        assert "passing over" not in log, log
        if self.is_training():
            resumed = re.search(r"resuming run \w+ after step (\d+)", log)
            assert int(resumed[1] if resumed else 0) >= self.saved, f"step {self.saved} was saved, but:\n{log}"
        self.saved = max(self.saved, last_record(self.output).get("checkpoint/step", 0))

    def finish(self):
        wait_until(lambda: not self.running(), PATIENCE_S)
        self.check_life()
        steps = read_metrics(self.output, "version")
        assert [record["step"] for record in steps] == list(range(1, self.max_steps + 1))
        assert all(earlier["version"] < later["version"] for earlier, later in itertools.pairwise(steps))
        self.s3.wait_until_ready()
        for command in (["verify", self.bucket], ["pull", self.bucket, "-o", self.folder / "pulled"]):
            subprocess.run([*NORIA, *command], env=os.environ | self.s3.environment(), check=True, capture_output=True)
        (pulled,) = self.folder.glob("pulled/*.safetensors")
        (saved,) = self.output.glob(f"*/{pulled.name}")
        assert pulled.read_bytes() == saved.read_bytes()


def survive(folder, model, s3, victims, seed, use_peft):
    """Trains to the end while the victims are killed in turn, and returns how many of each were."""
    chance, kills = random.Random(seed), Counter()
    folder.mkdir()
    settings = {"max_steps": STEPS_PER_KILL * (len(victims) + 3), "save_steps": 3, "learning_rate": 1e-3}
    run = Run(folder, model, s3, use_peft=use_peft, anchor_interval=10, keep_versions=4, **settings)
    try:
        for number, victim in enumerate(victims):
            if chance.random() < 0.25:
                # While the last victim is still on its way back.
                time.sleep(chance.uniform(0, 8))
            else:
                step = STEPS_PER_KILL * number + chance.randint(1, STEPS_PER_KILL)
                wait_until(lambda at=step: not run.running() or last_record(run.output)["step"] >= at, PATIENCE_S)
                time.sleep(chance.uniform(0, 0.1))
            if run.running() and run.kill(victim, chance.choice):
                kills[victim] += 1
        run.finish()
    finally:
        run.trainer.kill()
        run.trainer.wait()
    return kills


def main():
    from tiny import make_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    # It stays if a run fails.
    folder = Path(tempfile.mkdtemp(prefix="noria-chaos-"))
    print(f"working in {folder}", flush=True)
    model, total = make_model(folder / "model", "llama"), Counter()
    with S3Server(folder / "s3") as s3:
        for seed in itertools.count(arguments.seed):
            if total.total() >= arguments.kills:
                break
            victims = random.Random(seed).sample([*VICTIMS, "trainer", "replica", "router"] * 2, 14)
            kills = survive(folder / f"run-{seed}", model, s3, victims, seed, use_peft=seed % 2 == 0)
            print(f"seed {seed}, {'LoRA' if seed % 2 == 0 else 'full'}: finished after {json.dumps(kills)}", flush=True)
            total += kills
    shutil.rmtree(folder)
    print(f"{total.total()} kills: every run finished and verified, and no finished checkpoint was lost")


if __name__ == "__main__":
    main()
