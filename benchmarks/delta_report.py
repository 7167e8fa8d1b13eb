"""The tables that benchmarks/delta.py prints, in Markdown."""

from collections.abc import Callable, Iterable

PROJECTED_MODELS = {"7B": 7e9, "405B": 405e9, "1T": 1e12}


def project(step: dict, link_gbps: float) -> dict:
    """Scales one measured step linearly, with the same density and the same threads."""
    models = {}
    for name, elements in PROJECTED_MODELS.items():
        scale = elements / step["elements"]
        sizes = {method: scale * step["bytes"][method] for method in ("noria", "trl")}
        seconds = {phase: scale * step["seconds"][phase] for phase in ("encode", "decode", "pause", "trl_pause")}
        seconds |= {f"{method}_transfer": 8 * size / (link_gbps * 1e9) for method, size in sizes.items()}
        models[name] = {"bytes": sizes, "seconds": seconds}
    return {"link_gbps": link_gbps, "models": models}


def _bits(method: str) -> Callable[[dict], str]:
    return lambda step: f"{8 * step['bytes'][method] / step['changed']:.2f}" if method in step["bytes"] else ""


def _ms(phase: str) -> Callable[[dict], str]:
    return lambda step: f"{1e3 * step['seconds'][phase]:.1f}"


def _ratio(over: str, under: str) -> Callable[[dict], str]:
    return lambda step: f"{step['seconds'][over] / step['seconds'][under]:.2f}"


def _memory(side: str) -> Callable[[dict], str]:
    return lambda step: f"{step['extra_memory_bytes'][side] / step['model_bytes']:.1%}"


STEP_ROWS = {
    "Weights": lambda step: f"{step['elements'] / 1e6:,.0f}M",
    "Changed": lambda step: f"{step['changed'] / step['elements']:.2%}",
    "Bits a change: Noria": _bits("noria"),
    "Bits a change: TRL, indices and values": _bits("trl"),
    "Bits a change: TRL, gaps": _bits("trl_gaps"),
    "Bits a change: XOR, zstd 1": _bits("xor_zstd_1"),
    "Bits a change: XOR, byte planes, zstd 15": _bits("xor_planes_zstd_15"),
    "FP8 delta / this delta": lambda step: (
        f"{step['bytes']['fp8'] / step['bytes']['noria']:.2f}" if "fp8" in step["bytes"] else ""
    ),
    "Bare compare, ms": _ms("compare"),
    "PyTorch compare, nonzero and gather, ms": _ms("torch_encode"),
    "Encode with both hashes, ms": _ms("encode"),
    "Decode and verify, ms": _ms("decode"),
    "Pause: Noria, ms": _ms("pause"),
    "Pause: TRL's way, ms": _ms("trl_pause"),
    "PyTorch / encode": _ratio("torch_encode", "encode"),
    "Encode / bare compare": _ratio("encode", "compare"),
    "Decode / bare compare": _ratio("decode", "compare"),
    "TRL's pause / Noria's": _ratio("trl_pause", "pause"),
    "Extra memory, trainer": _memory("trainer"),
    "Extra memory, replica": _memory("replica"),
}

PROJECTION_ROWS = {
    "Delta, GB": lambda model: f"{model['bytes']['noria'] / 1e9:.3g}",
    "TRL's delta, GB": lambda model: f"{model['bytes']['trl'] / 1e9:.3g}",
    "Encode, s": lambda model: f"{model['seconds']['encode']:.3g}",
    "Transfer one way, s": lambda model: f"{model['seconds']['noria_transfer']:.3g}",
    "TRL's transfer one way, s": lambda model: f"{model['seconds']['trl_transfer']:.3g}",
    "Decode and verify, s": lambda model: f"{model['seconds']['decode']:.3g}",
    "Pause, s": lambda model: f"{model['seconds']['pause']:.3g}",
    "TRL's pause, s": lambda model: f"{model['seconds']['trl_pause']:.3g}",
}


def _print_table(rows: dict[str, Callable[[dict], str]], columns: dict[str, dict]) -> None:
    def print_line(label: str, cells: Iterable[str]) -> None:
        print(f"| {label:<{max(map(len, rows))}} |", *(f"{cell:>14} |" for cell in cells))

    print()
    print_line("", columns)
    print_line("---", ["---:"] * len(columns))
    for label, cell in rows.items():
        print_line(label, map(cell, columns.values()))


def print_report(results: dict) -> None:
    print(f"{results['machine']}; torch {results['torch']}; medians of {results['rounds']} rounds")
    _print_table(STEP_ROWS, results["steps"])
    if "projection" not in results:
        return
    small, large = results["steps"]["synthetic / 10"], results["steps"]["synthetic"]
    growth = (
        f"{phase} {large['seconds'][phase] / small['seconds'][phase]:.1f}x" for phase in ("encode", "decode", "pause")
    )
    print(f"\n{large['elements'] / small['elements']:.0f}x the weights at the same density:", ", ".join(growth))
    sparse = results["pause_with_a_tenth_of_the_changes"]
    print(
        f"The large model with {sparse['changed']:,} changes pauses for {1e3 * sparse['seconds']:.1f} ms, and the small"
        f" one with {small['changed']:,} for {1e3 * small['seconds']['pause']:.1f} ms."
    )
    link = results["projection"]["link_gbps"]
    print(f"\nPROJECTION, not a measurement: the synthetic step scaled linearly, on these threads and {link:g} Gbit/s.")
    _print_table(PROJECTION_ROWS, results["projection"]["models"])
