"""`noria verify`."""

from noria import _core
from noria._core import Corrupt, NotFound
from noria.commands.pull import Base, Bucket
from noria.store.buckets import open_bucket
from noria.store.hub import base_resolver


def verify(bucket: Bucket, base: Base = None) -> None:
    """Replay and check every version, checkpoint and result that a bucket keeps.

    Example: noria verify s3://my-runs/first
    """
    versions: set[int] = set()
    failed: set[int] = set()

    def report(verdict: _core.Verdict) -> None:
        versions.add(verdict.version)
        if verdict.problem:
            failed.add(verdict.version)
        outcome = f"FAILED: {verdict.problem}" if verdict.problem else f"ok {verdict.weights_hash}".rstrip()
        print(f"version {verdict.version:<6} {verdict.kind:<7} {verdict.bytes:>15,} bytes  {outcome}", flush=True)

    opened = open_bucket(bucket)
    _core.verify(opened, base_resolver(base), report)
    damaged_steps = _check_checkpoints(opened)
    damaged_results = _check_results(opened)
    if failed:
        raise Corrupt(f"{len(failed)} of {len(versions)} versions failed, the first being version {min(failed)}")
    if damaged_steps:
        raise Corrupt(f"the checkpoint of step {damaged_steps[0]} failed")
    if damaged_results:
        raise Corrupt(f"the {damaged_results[0]} failed")
    print(f"all {len(versions)} versions are sound")


def _check_checkpoints(bucket: _core.Bucket) -> list[int]:
    """Returns the steps of those that fail."""
    failed = []
    for checkpoint in _core.list_checkpoints(bucket):
        outcome = "ok"
        try:
            snapshot = _core.read_checkpoint(bucket, checkpoint)
            snapshot.verify_state()
            for log in snapshot.logs:
                snapshot.verify_log(log)
        except (Corrupt, NotFound) as error:
            # A live run may prune what was listed at the start.
            if all(kept.step != checkpoint.step for kept in _core.list_checkpoints(bucket)):
                continue
            failed.append(checkpoint.step)
            outcome = f"FAILED: {error}"
        print(f"checkpoint of step {checkpoint.step}  {outcome}", flush=True)
    return failed


def _check_results(bucket: _core.Bucket) -> list[str]:
    """Returns the names of those that fail."""
    failed = []
    for result in _core.list_results(bucket):
        name, outcome = f"{result.kind} weights of step {result.step}", "ok"
        try:
            _core.verify_result(bucket, result)
        except (Corrupt, NotFound) as error:
            if all(kept.version != result.version for kept in _core.list_results(bucket)):
                continue
            failed.append(name)
            outcome = f"FAILED: {error}"
        print(f"{name}  {outcome}", flush=True)
    return failed
