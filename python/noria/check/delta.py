"""A full-weight update, found on the trainer's device and applied on the replica's, beside a fresh load."""

import random
import statistics
import time
from pathlib import Path
from typing import Any

from noria import _core
from noria.check.device import Device
from noria.check.figure import Figure, Figures, share, worst_of_each
from noria.check.random_model import RandomModel
from noria.check.roles import Client, Completion, Group, make_trainer, serving
from noria.store.buckets import open_bucket

# A learning rate and a number of versions. A sparse one changes under an eighth of the bf16 weights, which cross to and
# from the device one by one; it takes several to move the logprobs more than rounding does. A dense one moves tensors.
_UPDATES = {"sparse": (4e-6, 12), "dense": (3e-4, 1)}
# Both sides run the same kernels on the same weights, so all that may differ is the order of a sum.
_SHARE_OF_THE_UPDATE = 0.25
_PATIENCE_S = 30


def check_delta(model: RandomModel, device: Device, scratch: Path) -> Figures:
    return worst_of_each([_check_update(model, device, scratch / name, *how) for name, how in _UPDATES.items()])


def _check_update(model: RandomModel, device: Device, scratch: Path, learning_rate: float, versions: int) -> Figures:
    bucket, saved = str(scratch / "bucket"), scratch / "saved"
    prompts = model.distinct_runs(random.Random(0), 2, 20)
    trainer = make_trainer(model.folder, None, device, learning_rate=learning_rate)
    trainer.connect(open_bucket(bucket), str(model.folder), versions + 1)
    with serving(model.folder, device, bucket=bucket) as replica:
        before = replica.sample(prompts, 6, temperature=0)
        # Training on these very tokens makes even a small update show in their logprobs.
        groups: list[Group] = [(c.prompt, [(c.tokens, c.logprobs, 1.0)]) for c in before]
        old_loss = trainer.compute_gradients(_core.Batch(groups))["loss"]
        for version in range(1, versions + 1):
            trainer.update()
            trainer.publish(version)
            trainer.flush()
            follower = _follow(replica, version)
            loss = trainer.compute_gradients(_core.Batch(groups))["loss"]
        after = replica.sample(prompts, 6, temperature=0)

    trainer.save(saved)
    with serving(saved, device) as replica:
        fresh = replica.sample(prompts, 6, temperature=0)
    fresh_loss = make_trainer(saved, None, device).compute_gradients(_core.Batch(groups))["loss"]
    return {
        "replica_gap": Figure(share(_gap(after, fresh), _gap(before, fresh)), _SHARE_OF_THE_UPDATE),
        "trainer_gap": Figure(share(abs(loss - fresh_loss), abs(old_loss - fresh_loss)), _SHARE_OF_THE_UPDATE),
        "wrong_hashes": Figure(int(follower["weights_hash"] != _core.weights_hash(saved)), 0),
    }


def _follow(replica: Client, version: int) -> Any:
    replica.post("/noria/nudge", version=version).expect_success()
    deadline = time.monotonic() + _PATIENCE_S
    while (follower := replica.get("/server_info").json()["follower"])["version"] < version:
        if follower["incompatible"] or time.monotonic() > deadline:
            raise _core.Error(f"the replica did not take version {version}: {follower['error'] or 'it timed out'}")
        time.sleep(0.01)
    return follower


def _gap(first: list[Completion], second: list[Completion]) -> float:
    """The mean distance between the logprobs of greedy completions, for as long as their contexts are the same."""
    return statistics.fmean(
        abs(a.logprobs[i] - b.logprobs[i])
        for a, b in zip(first, second, strict=True)
        for i in range(len(a.tokens))
        if a.tokens[:i] == b.tokens[:i]
    )
