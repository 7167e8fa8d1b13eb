"""Rebuilding a run folder from the bucket, since a job's own disk goes with the job."""

import functools
import json

from noria import _core
from noria.config.defaults import inherited_values
from noria.config.file import with_values
from noria.config.settings import Config
from noria.launch.follow import say
from noria.run.folder import RunFolder
from noria.store.buckets import open_bucket
from noria.store.hub import base_resolver
from noria.store.versions import fetch_weights


def fetch_results(config: Config, bucket_url: str, finished: bool) -> None:
    """The logs as of the newest checkpoint and the best weights, and if the run is `finished` its last ones."""
    bucket = open_bucket(bucket_url)
    checkpoint = _core.read_newest_checkpoint([bucket], with_state=False)
    if not checkpoint:
        say("the run has left no checkpoint")
        return
    folder = RunFolder(config, resume=True)
    run_id = json.loads(bucket.get("run.json"))["run_id"]
    if folder.run_id not in ("", run_id):
        raise _core.Error(f"{folder.path} holds run {folder.run_id}, and the bucket holds run {run_id}")
    config = with_values(config, inherited_values(config, _core.Lease.settings_of(bucket) or {}, {}))
    if isinstance(config.replicas, int):
        # As a trainer records replicas that had machines of their own.
        config = config.model_copy(update={"replicas": [f"replica-{index}" for index in range(config.replicas)]})
    folder.create(config, run_id, rewards={})
    for damage in folder.write_logs(checkpoint):
        say(damage)
    say(f"fetched {folder.metrics}, up to step {checkpoint.step}")
    if best := [result for result in _core.list_results(bucket) if result.kind == "best"]:
        folder.keep_best(best[-1], functools.partial(_core.read_result, bucket, best[-1]))
        say(f"fetched {folder.best}")
    if finished:
        folder.keep_final(
            checkpoint.step, lambda to: fetch_weights(bucket, to, base_resolver(config.model), None, None)
        )
        say(f"fetched {folder.weights}")
