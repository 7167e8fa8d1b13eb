"""What the engine's benchmarks share: the model, the prompts, and build/bench.json."""

import json
import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, GROUP_SIZE, RANK = 4, 8, 8
SAMPLES = GROUPS * GROUP_SIZE
RESULTS = Path("build/bench.json")
# Without these instructions, bf16 arithmetic is slower than fp32 for every side.
HAS_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    completion_tokens: int


WORKLOADS = {"short": Workload(64, 24), "long_prompt": Workload(256, 24), "long_completion": Workload(64, 256)}


def endless_model(folder: Path) -> Path:
    """The model with an end token that it never samples."""
    from noria.store.hub import model_folder

    source = model_folder(MODEL)
    token = "<jupyter_script>"
    token_id = json.loads((source / "vocab.json").read_text())[token]
    changes = {
        "config.json": {"eos_token_id": token_id},
        "generation_config.json": {"eos_token_id": token_id},
        "tokenizer_config.json": {"eos_token": token},
        "special_tokens_map.json": {"eos_token": token},
    }
    folder.mkdir()
    for file in source.iterdir():
        if file.name in changes:
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | changes[file.name]))
        else:
            (folder / file.name).symlink_to(file)
    return folder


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


def record(ratios: dict[str, float], **details: Any) -> None:
    """Adds to the results, which each benchmark fills a part of."""
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {"ratios": {}}
    results["ratios"] |= ratios
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(results | details, indent=2) + "\n")
    for name, ratio in ratios.items():
        print(f"{name} = {ratio:.2f}", flush=True)
