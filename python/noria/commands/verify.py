"""`noria verify`."""

from noria import _core
from noria._core import Corrupt
from noria.buckets import open_bucket
from noria.commands.pull import Base, Bucket, base_resolver


def verify(bucket: Bucket, base: Base = None) -> None:
    """Replay and check every version that a bucket keeps."""
    versions: set[int] = set()
    failed: set[int] = set()

    def report(verdict: _core.Verdict) -> None:
        versions.add(verdict.version)
        if verdict.problem:
            failed.add(verdict.version)
        outcome = f"FAILED: {verdict.problem}" if verdict.problem else f"ok {verdict.weights_hash}".rstrip()
        print(f"version {verdict.version:<6} {verdict.kind:<7} {verdict.bytes:>15,} bytes  {outcome}", flush=True)

    _core.verify(open_bucket(bucket), base_resolver(base), report)
    if failed:
        raise Corrupt(f"{len(failed)} of {len(versions)} versions failed, the first being version {min(failed)}")
    print(f"all {len(versions)} versions are sound")
