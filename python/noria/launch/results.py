"""Rebuilding a run folder from the bucket, since a job's own disk goes with the job."""

import json
import shutil
import tempfile
from pathlib import Path

from noria import _core
from noria.config.settings import Config
from noria.launch.follow import say
from noria.run.folder import RunFolder, write_logs
from noria.store.buckets import open_bucket
from noria.store.hub import base_resolver


def fetch_results(config: Config, bucket_url: str, finished: bool) -> None:
    """The logs as of the newest checkpoint and, if the run is `finished`, its weights."""
    bucket = open_bucket(bucket_url)
    checkpoint = _core.read_newest_checkpoint([bucket], with_state=False)
    if not checkpoint:
        say("the run has left no checkpoint")
        return
    folder = RunFolder(config, resume=True)
    run_id = json.loads(bucket.get("run.json"))["run_id"]
    if folder.run_id not in ("", run_id):
        raise _core.Error(f"{folder.path} holds run {folder.run_id}, and the bucket holds run {run_id}")
    if isinstance(config.replicas, int):
        # As a trainer records replicas that had machines of their own.
        config = config.model_copy(update={"replicas": [f"replica-{index}" for index in range(config.replicas)]})
    folder.create(config, run_id)
    write_logs(checkpoint, folder.path)
    say(f"fetched {folder.metrics}, up to step {checkpoint.step}")
    if finished:
        with tempfile.TemporaryDirectory(prefix=".weights-", dir=folder.path) as scratch:
            _core.pull(bucket, None, Path(scratch, "weights"), base_resolver(config.model))
            shutil.rmtree(folder.weights, ignore_errors=True)
            Path(scratch, "weights").rename(folder.weights)
        say(f"fetched {folder.weights}")
