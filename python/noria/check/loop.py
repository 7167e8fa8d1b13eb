"""A few on-policy steps: samples come through the router, and each adapter reaches the replica through a bucket."""

import random
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

from noria import _core
from noria.check.device import Device
from noria.check.figure import Figure, Figures, share, worst_of_each
from noria.check.random_model import RandomModel
from noria.check.roles import BASE, Group, make_trainer, serving
from noria.fleet.calls import Endpoint
from noria.store.buckets import open_bucket

_STEPS, _GROUPS = 4, 2
_PATIENCE = timedelta(seconds=30)
_POLL = timedelta(milliseconds=2)


def check_loop(model: RandomModel, device: Device, scratch: Path) -> Figures:
    bucket = str(scratch / "bucket")
    # A rate at which one update moves the logprobs far more than bf16 does.
    trainer = make_trainer(model.folder, model.adapter, device, learning_rate=3e-3)
    trainer.connect(open_bucket(bucket), BASE, _STEPS + 2)
    # Version 0 would be the base model, and this adapter does not start at zero.
    trainer.publish(1)
    trainer.flush()
    with ExitStack() as running:
        replica = running.enter_context(serving(model.folder, device, bucket=bucket))
        router = _router(replica.url)
        running.callback(router.stop)
        rollout = _rollout(router.url)
        running.callback(rollout.stop)
        steps, rng, prompt_ids = [], random.Random(0), iter(range(2**31))
        for version in range(1, _STEPS + 1):
            while not (batch := rollout.next_batch(_POLL)):
                for _ in range(rollout.prompts_wanted()):
                    rollout.add_prompt(next(prompt_ids), model.tokens(rng, 20))
                if unscored := rollout.take_unscored(_POLL):
                    rollout.score(unscored.id, [rng.random() for _ in unscored.completions], {})
            groups: list[Group] = [
                (group.prompt, [(s.tokens, s.logprobs, s.advantage) for s in group.samples]) for group in batch.groups
            ]
            versions = [each for group in batch.groups for sample in group.samples for each in sample.versions]
            before = trainer.compute_gradients(_core.Batch(groups))
            trainer.update()
            after = trainer.compute_gradients(_core.Batch(groups))
            steps.append(
                {
                    "ratio_error": Figure(abs(before["ratio"] - 1), 0.01 if device.bf16 else 1e-4),
                    # A replica that lagged by one version would bring this to about 1.
                    "kl_over_one_update": Figure(share(abs(before["kl"]), after["kl"]), 0.05),
                    "tokens_of_other_versions": Figure(len(versions) - versions.count(version), 0),
                }
            )
            rollout.set_version(version + 1)
            trainer.publish(version + 1)
            trainer.flush()
            Endpoint(router.url).post("/noria/nudge", version=version + 1).expect_success()
    return worst_of_each(steps)


def _router(replica_url: str) -> _core.Router:
    options = _core.RouterOptions()
    options.upstreams, options.port = [replica_url], 0
    return _core.Router(options)


def _rollout(url: str) -> _core.Rollout:
    options = _core.RolloutOptions()
    options.url, options.max_completion_length, options.groups_per_step = url, 24, _GROUPS
    options.max_steps, options.start_version, options.max_staleness = _STEPS, 1, 0
    options.request_timeout = options.server_timeout = _PATIENCE
    return _core.Rollout(options)
