"""Fetching a run's weights by their version or their step, whether the bucket has them as a version or as a result."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from noria import _core

_STEPS_SHOWN = 20


@dataclass(frozen=True)
class Fetched:
    version: int
    # Only `noria train` records steps.
    step: int | None

    def __str__(self) -> str:
        return f"version {self.version}" + ("" if self.step is None else f" (step {self.step})")


def fetch_weights(
    bucket: _core.Bucket, folder: Path, resolve_base: Callable[[str], Path], version: int | None, step: int | None
) -> Fetched:
    """By default the newest. A step that was taken more than once means its last time."""
    if version is not None and step is not None:
        raise _core.BadInput("give --version or --step, not both")
    published = _core.list_versions(bucket)
    results = {result.version: result for result in _core.list_results(bucket)}
    steps = published | {version: result.step for version, result in results.items()}
    if step is not None:
        version = max((version for version, found in steps.items() if found == step), default=None)
        if version is None:
            known = sorted({found for found in steps.values() if found is not None})
            kept = sorted({*known[-_STEPS_SHOWN:], *(result.step for result in results.values())})
            hint = f"it has those of steps {', '.join(map(str, kept))}" if kept else "its versions name no steps"
            raise _core.NotFound(f"the bucket has no weights of step {step}; {hint}")
    version = max(steps) if version is None else version
    if version in results:
        _core.read_result(bucket, results[version], folder)
    else:
        _core.pull(bucket, version, folder, resolve_base)
    return Fetched(version, steps.get(version))
