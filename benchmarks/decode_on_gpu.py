"""Tokens per second of the built-in replica on one GPU, and how near that is to the limit of the memory's bandwidth.

The model has Qwen2.5-1.5B's shape and random bf16 weights, and is served over HTTP with and without an adapter of
rank 8. Each sequence has a context of its own and samples at temperature 1. At the limit, a step would take only as
long as reading the weights and every cached key and value once.
"""

# The engine sets variables that torch reads as it loads.
import noria.engine  # noqa: F401

# isort: split
import argparse
import functools
from dataclasses import asdict
from typing import Any

from gpu_profile import profile_kernels
from gpu_setup import benchmarking, make_parser, positive, record_ratios
from noria.check.decoding_speed import Decoding, decoding
from noria.check.device import Device, Peak
from noria.check.random_model import RandomModel
from noria.check.roles import ADAPTER, BASE, Completion

PROFILED_STEPS = 16
# Enough for a steady estimate of an error, at each batch size.
CHECKED_TOKENS = 256


def parse_arguments() -> argparse.Namespace:
    parser = make_parser(__doc__)
    parser.add_argument("--peers", choices=["none", "all"], default="all", help="none does not check the logprobs.")
    parser.add_argument("--batches", type=positive, nargs="+", metavar="N", help="By default 1, 16, 64 and 256.")
    parser.add_argument("--context", type=positive, help="Tokens of each sequence. By default 1024.")
    parser.add_argument("--steps", type=positive, default=64, help="Timed decode steps.")
    parser.add_argument("--peak-gbps", type=positive, help="GB/s. By default the datasheet's, or measured.")
    arguments = parser.parse_args()
    arguments.batches = sorted(set(arguments.batches or ([1, 4] if arguments.small else [1, 16, 64, 256])))
    arguments.context = arguments.context or (64 if arguments.small else 1024)
    return arguments


def measure(model: RandomModel, device: Device, decoder: Decoding, name: str, batch: int, peak: Peak) -> dict[str, Any]:
    seconds = decoder.step_seconds(name, batch)
    fraction = model.shape.decoding_bytes(batch * decoder.context, device.kv_itemsize) / seconds / peak.per_s
    rates = f"{1e3 * seconds:8.3f} ms a step {batch / seconds:9,.0f} tokens/s {fraction:6.1%} of the limit"
    print(f"  {name:<8} batch {batch:<4}{rates}", flush=True)
    return {"step_s": seconds, "tokens_per_s": batch / seconds, "bandwidth_frac": fraction}


def spread_over(completions: list[Completion]) -> list[Completion]:
    """A few, from the batch's first to its last."""
    count = max(2, CHECKED_TOKENS // len(completions[0].tokens))
    return [completions[i] for i in sorted({k * (len(completions) - 1) // (count - 1) for k in range(count)})]


def check_samples(
    model: RandomModel, device: Device, name: str, samples: dict[int, list[Completion]], results: dict[str, Any]
) -> None:
    from noria.check.reference import Reference

    reference = Reference(model.folder, model.adapter if name == ADAPTER else None, device)
    for batch, completions in samples.items():
        figures = reference.judge_samples(completions)
        results[name][batch] |= {key: asdict(figure) for key, figure in figures.items()}
        found = {key: f"{key} {figure.value:.2g} (limit {figure.limit:.2g})" for key, figure in figures.items()}
        print(f"  {name:<8} batch {batch:<4}{', '.join(found.values())}", flush=True)
        results["failures"] += [f"{name}, batch {batch}: {found[key]}" for key in figures if not figures[key].passed]


def profile(model: RandomModel, device: Device, decoder: Decoding, name: str, batch: int) -> dict[str, Any]:
    decoder.warm_up(name, batch)
    work = functools.partial(decoder.replica.generate, decoder.prompts[:batch], PROFILED_STEPS, model=name)
    title = f"A step of {name}, batch {batch}"
    return profile_kernels(title, work, device, passes=PROFILED_STEPS, layers=model.shape.layers, shown=14)


def main() -> None:
    arguments = parse_arguments()
    batches, names = arguments.batches, (BASE, ADAPTER)
    with benchmarking(arguments) as (model, device, results):
        peak = Peak(arguments.peak_gbps * 1e9, "given") if arguments.peak_gbps else device.peak_bytes()
        copy = peak.per_s if peak.source == "measured" else device.copy_bytes()
        print(f"{model.shape.name} on {device.hardware}, whose peak is {peak.per_s / 1e9:,.0f} GB/s ({peak.source})")
        print(f"A large copy reads and writes {copy / 1e9:,.0f} GB/s")
        results |= {"peak_bytes_per_s": peak.per_s, "peak_source": peak.source, "copy_bytes_per_s": copy}
        samples: dict[str, dict[int, list[Completion]]] = {name: {} for name in names}
        with decoding(model, device, batches[-1], arguments.context, arguments.steps) as decoder:
            results |= {"context_tokens": decoder.context, BASE: {}, ADAPTER: {}}
            for name in names:
                for batch in batches:
                    samples[name][batch] = spread_over(decoder.warm_up(name, batch))
                    results[name][batch] = measure(model, device, decoder, name, batch, peak)
            if arguments.profile:
                # The adapter first, while its prompts are in the cache.
                results["profiles"] = {
                    name: {batch: profile(model, device, decoder, name, batch) for batch in batches}
                    for name in reversed(names)
                }
        if arguments.peers == "none":
            print("The logprobs were not checked.")
        else:
            print("Beside transformers in fp32")
            for name in names:
                device.release_memory()
                check_samples(model, device, name, samples[name], results)
        if not results["failures"]:
            cases = ((name, batch) for name in names for batch in batches)
            record_ratios(arguments, device, {f"decode_{n}_{b}": results[n][b]["bandwidth_frac"] for n, b in cases})


if __name__ == "__main__":
    main()
