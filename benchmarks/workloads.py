"""What the engine's benchmarks share: the workloads, their prompts, and build/bench.json."""

import json
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, GROUP_SIZE, RANK = 4, 8, 8
# The default of both Noria and TRL.
STALENESS = 4
RESULTS = Path("build/bench.json")
# Without these instructions, bf16 arithmetic is slower than fp32 for every side.
HAS_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    # Of the completions of each prompt.
    lengths: tuple[int, ...]
    model: str = "dense"
    groups: int = GROUPS

    @property
    def completion_tokens(self) -> int:
        return max(self.lengths)

    @property
    def is_uneven(self) -> bool:
        return len(set(self.lengths)) > 1

    @property
    def samples(self) -> int:
        return self.groups * GROUP_SIZE

    def shrunk(self) -> "Workload":
        return replace(self, prompt_tokens=self.prompt_tokens // 8, lengths=tuple(2 + n // 32 for n in self.lengths))

    def check_tokens(self, tokens: float, steps: int) -> None:
        """The end token is very unlikely, but not impossible."""
        expected = steps * self.groups * sum(self.lengths)
        assert 0.98 * expected <= tokens <= expected, f"{tokens} completion tokens, where {expected} were expected"


WORKLOADS = {
    "short": Workload(64, (24,) * GROUP_SIZE),
    "long_prompt": Workload(256, (24,) * GROUP_SIZE),
    "long_completion": Workload(64, (256,) * GROUP_SIZE),
    "uneven": Workload(128, (1024, 512, 352, 256, 192, 128, 80, 48), groups=2),
    "moe": Workload(64, (24,) * GROUP_SIZE, "moe"),
    "hybrid": Workload(64, (24,) * GROUP_SIZE, "hybrid"),
}


def make_rows(model: Path, count: int, tokens: int) -> list[dict[str, str]]:
    """Prompts of words that are one token each. No two start alike."""
    vocabulary = json.loads((model / "vocab.json").read_text())
    words = [
        " " + w[1:] for w, i in vocabulary.items() if i < 5000 and w[0] == "Ġ" and w[1:].isalpha() and w[1:].isascii()
    ]
    rng = random.Random(0)
    return [{"prompt": first + "".join(rng.choices(words, k=tokens - 1))} for first in rng.sample(words, count)]


def distinct_rewards(completion_ids: list[list[int]], **_: object) -> list[float]:
    return [float(i % GROUP_SIZE) for i in range(len(completion_ids))]


def in_fresh_process(*call: Any, environment: dict[str, str] | None = None) -> Any:
    """No side inherits another's allocator, threads or peak memory."""
    before = dict(os.environ)
    os.environ.update(environment or {})
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(*call).result()
    finally:
        os.environ.clear()
        os.environ.update(before)


def recorded() -> dict[str, Any]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {"ratios": {}}


def recorded_sides(key: str, workload: Workload) -> dict[str, Any]:
    """What earlier commands measured on this same workload, so that a side can be run alone."""
    sides = recorded().get(key, {})
    return sides if sides.get("workload") == repr(workload) else {"workload": repr(workload)}


def record(ratios: dict[str, float], **details: Any) -> None:
    """Adds to the results, which each benchmark fills a part of."""
    results = recorded()
    results["ratios"] |= ratios
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(results | details, indent=2) + "\n")
    for name, ratio in ratios.items():
        print(f"{name} = {ratio:.2f}", flush=True)
