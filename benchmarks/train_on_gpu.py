"""Training tokens per second and MFU on one GPU, beside transformers and PEFT.

The model has Qwen2.5-1.5B's shape and random bf16 weights, the adapter has rank 1, and a step is one row of about 16k
tokens: a prompt and 8 completions. transformers gets the same samples as one batch, with and without checkpointing.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import peft
import torch
import transformers
from workloads import GROUP_SIZE

from noria import _core, engine

QWEN_SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
Step = Callable[[], float]


def noria_step(folder: Path, device: str, prompt: list[int], completions: list[list[int]], old: float) -> Step:
    options = _core.TrainerOptions()
    options.model.device, options.model.bf16 = device, True
    lora = _core.LoraOptions()
    lora.r, lora.lora_alpha = 1, 2
    options.lora, options.loss.epsilon, options.loss.epsilon_high = lora, 1.0, 1e9
    trainer = engine.Trainer(folder, options)
    groups = [(prompt, [(completion, [old] * len(completion), 1.0) for completion in completions])]
    return lambda: (trainer.compute_gradients(groups) | trainer.update())["loss"]


def peft_step(folder: Path, device: str, ids: torch.Tensor, length: int, old: float, checkpointing: bool) -> Step:
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).to(device)
    if checkpointing:
        base.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(base, peft.LoraConfig(r=1, lora_alpha=2, target_modules="all-linear")).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-6, fused=True)

    def step() -> float:
        optimizer.zero_grad()
        with torch.autocast(torch.device(device).type, torch.bfloat16):
            logits = model(ids[:, :-1], logits_to_keep=length, use_cache=False).logits
            logprobs = -torch.nn.functional.cross_entropy(
                logits.flatten(0, 1), ids[:, -length:].flatten(), reduction="none"
            )
        loss = -(logprobs - old).exp().mean()
        loss.backward()
        optimizer.step()
        return float(loss.item())

    return step


def time_steps(step: Step, steps: int) -> tuple[float, float]:
    """The median seconds after two steps to warm up, and the first loss."""
    seconds, losses = [], []
    for _ in range(steps + 2):
        start = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[2:]), losses[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--peak-tflops", type=float, default=989, help="Dense bf16; the default is an H100's or H200's."
    )
    parser.add_argument("--prompt-tokens", type=int, default=256)
    parser.add_argument("--completion-tokens", type=int, default=2016)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--shape", type=json.loads, default={}, help="Changes to the model's config, as JSON.")
    arguments = parser.parse_args()
    config, length = transformers.Qwen2Config(**QWEN_SHAPE | arguments.shape), arguments.completion_tokens
    rng, old = random.Random(0), -float(torch.tensor(config.vocab_size).log())
    prompt = rng.choices(range(config.vocab_size), k=arguments.prompt_tokens)
    completions = [rng.choices(range(config.vocab_size), k=length) for _ in range(GROUP_SIZE)]
    ids = torch.tensor([prompt + completion for completion in completions], device=arguments.device)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with torch.device(arguments.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder)
        # Forward and backward through frozen weights and causal attention, for the samples as transformers sees them.
        attention = 3 * config.num_hidden_layers * config.hidden_size * ids.shape[1]
        flops = 2 * ids.numel() * (2 * model.num_parameters() + attention)
        del model
        results = {"Noria": time_steps(noria_step(folder, arguments.device, prompt, completions, old), arguments.steps)}
        for name, checkpointing in {"PEFT": False, "PEFT, checkpointed": True}.items():
            try:
                step = peft_step(folder, arguments.device, ids, length, old, checkpointing)
                results[name] = time_steps(step, arguments.steps)
            except torch.OutOfMemoryError:
                print(f"{name:<20} is out of memory")

    for name, (seconds, loss) in results.items():
        mfu = flops / seconds / arguments.peak_tflops / 1e12
        print(f"{name:<20}{ids.numel() / seconds:10.0f} tokens/s, MFU {mfu:.1%}, first loss {loss:.4f}")
        assert abs(loss / results["Noria"][1] - 1) < 0.02, "the losses differ by more than bf16 explains"
    ours = results.pop("Noria")[0]
    print(f"Noria is {min(seconds for seconds, _ in results.values()) / ours:.2f} times as fast")


if __name__ == "__main__":
    main()
