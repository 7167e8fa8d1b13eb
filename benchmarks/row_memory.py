"""The trainer's peak memory for one micro-batch, against its tokens."""

import random

from workloads import GROUP_SIZE, MODEL, in_fresh_process, record

SIZES = (512, 1024, 2048, 4096)


def peak_gib(tokens: int, checkpointing: bool) -> float:
    """It is one group, half prompt and half completions, so its attention grows with the square of its tokens."""
    from noria.store.hub import model_folder

    from noria import _core, engine

    engine.use_threads(None)
    options = _core.TrainerOptions()
    options.lora, options.token_budget, options.gradient_checkpointing = _core.LoraOptions(), tokens, checkpointing
    rng, length = random.Random(0), tokens // 2 // GROUP_SIZE + 1
    samples = [([first, *rng.choices(range(5000), k=length - 1)], [-9.0] * length, 1.0) for first in range(GROUP_SIZE)]
    group = rng.choices(range(5000), k=tokens // 2), samples
    folder = model_folder(MODEL)
    metrics = _core.Trainer(engine.NativeLearner(folder, options), folder).compute_gradients([group])
    assert metrics["batch/row_tokens_max"] == tokens
    return metrics["perf/memory_gib"]


def main() -> None:
    peaks = {}
    for name, checkpointing in {"plain": False, "checkpointed": True}.items():
        peaks[name] = {tokens: in_fresh_process(peak_gib, tokens, checkpointing) for tokens in SIZES}
        print(f"{name}: " + ", ".join(f"{gib:.2f} GiB at {tokens}" for tokens, gib in peaks[name].items()), flush=True)
    record({}, row_memory_gib=peaks)


if __name__ == "__main__":
    main()
