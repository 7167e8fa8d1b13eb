"""`noria pull`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from noria import _core
from noria.store.buckets import open_bucket
from noria.store.hub import base_resolver

Bucket = Annotated[str, typer.Argument(metavar="BUCKET", help="The bucket of a run.")]
Base = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="The base model's Hub id or folder, if it is not where the run had it."),
]


def pull(
    bucket: Bucket,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="An absent or empty folder.")],
    version: Annotated[int | None, typer.Option(min=0, max=2**62, metavar="N", help="By default the newest.")] = None,
    base: Base = None,
    merge: Annotated[bool, typer.Option("--merge", help="Fold an adapter into its base model.")] = False,
) -> None:
    """Write a version as a folder that transformers or PEFT loads.

    Example: noria pull runs/quickstart/bucket --merge -o model
    """
    pulled = _core.pull(open_bucket(bucket), version, output, base_resolver(base))
    if merge and (adapter_config := output / "adapter_config.json").exists():
        from noria.store.merge import merge_adapter

        try:
            merge_adapter(
                base_resolver(base)(json.loads(adapter_config.read_bytes())["base_model_name_or_path"]), output
            )
        except BaseException:
            # It held nothing before, and a second try needs it so again.
            for file in output.iterdir():
                file.unlink()
            raise
    print(f"wrote version {pulled} to {output}")
