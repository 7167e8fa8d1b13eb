"""Runs every check, and puts what they find in one report."""

import math
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

from noria import _core, engine
from noria.check.delta import check_delta
from noria.check.device import Device
from noria.check.figure import Figures, worst_of_each
from noria.check.loop import check_loop
from noria.check.parity import check_full_gradients, check_lora_gradients, check_replica
from noria.check.random_model import RandomModel, random_model
from noria.check.shapes import TINY_QWEN2, TINY_QWEN3
from noria.check.speed import measure_speed

# Each gets an empty folder.
Check = Callable[[RandomModel, Device, Path], Figures]
CHECKS: dict[str, Check] = {
    "replica": check_replica,
    "lora_gradients": check_lora_gradients,
    "full_gradients": check_full_gradients,
    "loop": check_loop,
    "delta": check_delta,
}
# What the engine and torch raise when a device fails. The other checks still have something to tell.
_FAILURES = (_core.Error, RuntimeError)
_SOURCES = {"datasheet": "the datasheet's", "measured": "a measured"}


def run_checks(device: Device, *, speed: bool, say: Callable[[str], object]) -> dict[str, Any]:
    """Returns the report that docs/check.md describes, and says each part as it ends."""
    report: dict[str, Any] = {
        "passed": False,
        "device": device.name,
        "hardware": device.hardware,
        "dtype": "bf16" if device.bf16 else "fp32",
        "versions": {name: version(name) for name in ("noria", "torch", "transformers", "peft")},
        "kernels": {},
        "checks": {},
        "speed": None,
        "speed_error": None,
    }
    versions = ", ".join(f"{name} {number}" for name, number in report["versions"].items())
    say(f"{device.name} ({device.hardware}) in {report['dtype']}; {versions}")
    with tempfile.TemporaryDirectory(prefix="noria-check-") as scratch:
        shapes = TINY_QWEN2, TINY_QWEN3
        models = [random_model(Path(scratch, shape.model_type), shape, device.name) for shape in shapes]
        report["kernels"] = kernels_in_use(models, device)
        if report["kernels"]:
            say(_kernels_as_text(report["kernels"]))
        for name, check in CHECKS.items():
            report["checks"][name] = run_check(check, models, device, Path(scratch))
            say(_check_as_text(name, report["checks"][name]))
        if speed:
            try:
                report["speed"] = measure_speed(device, Path(scratch, "speed"))
                say(_speed_as_text(report["speed"]))
            except _FAILURES as error:
                report["speed_error"] = _first_line(error)
                say(f"FAIL  speed: {report['speed_error']}")
    report["passed"] = all(found["passed"] for found in report["checks"].values()) and report["speed_error"] is None
    return report


def run_check(check: Check, models: list[RandomModel], device: Device, scratch: Path) -> dict[str, Any]:
    try:
        figures = worst_of_each([check(model, device, Path(tempfile.mkdtemp(dir=scratch))) for model in models])
    except _FAILURES as error:
        return {"passed": False, "error": _first_line(error), "figures": {}}
    return {
        "passed": all(figure.passed for figure in figures.values()),
        "error": None,
        "figures": {
            name: {"passed": figure.passed, "value": _for_json(figure.value), "limit": _for_json(figure.limit)}
            for name, figure in figures.items()
        },
    }


def kernels_in_use(models: list[RandomModel], device: Device) -> dict[str, str | None]:
    """Why each CUDA kernel is not used, or None. One that is not used costs speed alone, and so fails no check."""
    options = _core.ModelOptions()
    device.configure(options)
    found = [engine.Model(model.folder, options).kernels for model in models]
    return {name: next((each[name] for each in found if each[name]), None) for name in found[0]}


def _kernels_as_text(kernels: dict[str, str | None]) -> str:
    unused = [f"{'SLOW':<6}{name:<16}not used: {cause}" for name, cause in kernels.items() if cause]
    return "\n".join(unused) or f"{'ok':<6}{'kernels':<16}all {len(kernels)} agree with ATen and are used"


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def _for_json(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _check_as_text(name: str, found: dict[str, Any]) -> str:
    def spell(number: float | None) -> str:
        return "not finite" if number is None else f"{number:.2g}"

    figures = ", ".join(
        f"{key} {spell(figure['value'])} {'<=' if figure['passed'] else '>'} {spell(figure['limit'])}"
        for key, figure in found["figures"].items()
    )
    return f"{'ok' if found['passed'] else 'FAIL':<6}{name:<16}{figures or found['error']}"


def _speed_as_text(speed: dict[str, Any]) -> str:
    training, decoded = speed["training"], speed["decoding"]
    return (
        f"A model shaped like {speed['model']}, with LoRA:\n"
        f"  trains  {training['tokens_per_s']:7,.0f} tokens/s in micro-batches of {training['micro_batch_tokens']:,}: "
        f"MFU {training['mfu']:.0%} of {_SOURCES[training['peak_source']]} "
        f"{training['peak_flops_per_s'] / 1e12:.3g} TFLOP/s\n"
        f"  decodes {decoded['tokens_per_s']:7,.0f} tokens/s for {decoded['sequences']} sequences of "
        f"{decoded['context_tokens']:,}: {decoded['bandwidth_frac']:.0%} of {_SOURCES[decoded['peak_source']]} "
        f"{decoded['peak_bytes_per_s'] / 1e9:,.0f} GB/s"
    )
