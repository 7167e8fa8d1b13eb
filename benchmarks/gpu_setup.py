"""What the two GPU benchmarks share: their flags, the model, and where their results go."""

import argparse
import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from noria.check.device import Device
from noria.check.random_model import RandomModel, random_model
from noria.check.shapes import QWEN_1_5B, TINY_QWEN2
from workloads import record

from noria import Error, engine


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Write every figure here.")
    parser.add_argument("--small", action="store_true", help="Tiny shapes, to try the script on any device.")
    parser.add_argument("--model-dir", type=Path, help="Keep the random model here, or reuse the one that is.")
    parser.add_argument("--profile", action="store_true", help="Afterwards, list Noria's kernels by their time.")
    return parser


@contextlib.contextmanager
def benchmarking(arguments: argparse.Namespace) -> Iterator[tuple[RandomModel, Device, dict[str, Any]]]:
    """Gives the model, the device and the results to fill. Those are written even if a later part fails."""
    shape = TINY_QWEN2 if arguments.small else QWEN_1_5B
    results: dict[str, Any] = {"model": shape.name, "failures": []}
    try:
        device = Device.choose(arguments.device, bf16=True)
        results["hardware"] = device.hardware
        engine.use_threads(None)
        with tempfile.TemporaryDirectory(prefix="noria-bench-") as scratch:
            yield random_model(arguments.model_dir or Path(scratch), shape, device.name), device, results
    except Error as error:
        results["failures"].append(str(error))
    finally:
        if arguments.json:
            arguments.json.parent.mkdir(parents=True, exist_ok=True)
            arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    if results["failures"]:
        sys.exit("\n".join(f"FAILED: {failure}" for failure in results["failures"]))


def record_ratios(arguments: argparse.Namespace, device: Device, ratios: dict[str, float]) -> None:
    """A trial at the small size, or on a CPU, must not replace a GPU's figure."""
    prefix = "small" if arguments.small else "cpu" if device.is_cpu else "gpu"
    record({f"{prefix}_{name}": ratio for name, ratio in ratios.items()})
