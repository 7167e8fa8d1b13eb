"""`noria delta diff | apply | inspect`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from noria import _core

delta = typer.Typer(
    no_args_is_help=True,
    help="Make, apply and inspect lossless deltas between checkpoints.\n\n"
    "Example: noria delta diff old.safetensors new.safetensors -o step.delta",
)

Old = Annotated[Path, typer.Argument(metavar="OLD", help="A .safetensors file or a checkpoint folder.")]
Delta = Annotated[Path, typer.Argument(metavar="DELTA", help="A delta in Noria's format or in either of TRL's.")]


@delta.command()
def diff(
    old: Old,
    new: Annotated[Path, typer.Argument(metavar="NEW", help="A checkpoint with the same tensors, sharded in any way.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DELTA", help="The file to write.")],
    format: Annotated[Literal["noria", "trl"], typer.Option(help="trl writes indices and values.")] = "noria",
) -> None:
    """Write the changes from OLD to NEW."""
    if output.is_file() and output.stat().st_size and not _is_delta(output):
        raise _core.BadInput(f"-o {output} would overwrite a file that is not a delta")
    _core.diff_checkpoints(old, new, output, _core.DeltaFormat[format])
    inspect(output)


@delta.command()
def apply(
    old: Old,
    changes: Delta,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="NEW", help="A file or a folder, as OLD is.")],
) -> None:
    """Write OLD with the changes of DELTA."""
    if output.is_file() and output.stat().st_size and not _holds_tensors(output):
        raise _core.BadInput(f"-o {output} would overwrite a file that holds no weights")
    _core.apply_delta(old, changes, output)


@delta.command()
def inspect(
    changes: Delta, as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False
) -> None:
    """Check a delta's integrity and describe it."""
    summary = _core.inspect_delta(changes)
    facts = {
        "format": summary.format,
        "format_version": summary.format_version,
        "bytes": summary.bytes,
        "elements": summary.elements,
        "changed": summary.changed,
        "density": summary.changed / summary.elements if summary.elements else None,
        "bits_per_change": 8 * summary.bytes / summary.changed if summary.changed else None,
        "base_hash": summary.base_hash,
        "result_hash": summary.result_hash,
    }
    if as_json:
        print(json.dumps(facts))
        return
    for key, value in facts.items():
        if value is not None:
            print(f"{key:<16}{value:.4g}" if isinstance(value, float) else f"{key:<16}{value}")


def _is_delta(file: Path) -> bool:
    try:
        return bool(_core.inspect_delta(file))
    except _core.Error:
        return False


def _holds_tensors(file: Path) -> bool:
    try:
        return bool(_core.weights_size(file))
    except _core.Error:
        return False
