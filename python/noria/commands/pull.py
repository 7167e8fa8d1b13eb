"""`noria pull`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from noria._core import BadInput
from noria.store.buckets import open_bucket
from noria.store.hub import ADAPTER_CONFIG, base_resolver
from noria.store.versions import fetch_weights

Bucket = Annotated[str, typer.Argument(metavar="BUCKET", help="The bucket of a run.")]
Base = Annotated[
    str | None,
    typer.Option(metavar="MODEL", help="The base model's Hub id or folder, if it is not where the run had it."),
]
Step = Annotated[int | None, typer.Option(min=0, max=2**62, metavar="N", help="The version made by this step.")]


def pull(
    bucket: Bucket,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="An absent or empty folder.")],
    version: Annotated[int | None, typer.Option(min=0, max=2**62, metavar="N", help="By default the newest.")] = None,
    step: Step = None,
    base: Base = None,
    merge: Annotated[bool, typer.Option("--merge", help="Fold an adapter into its base model.")] = False,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(help="Of the merged model. Only float32, the default, keeps all of a small update."),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let --merge run the code in the base model's repository.")
    ] = False,
) -> None:
    """Write a version as a folder that transformers or PEFT loads.

    Example: noria pull runs/quickstart/bucket --merge -o model
    """
    if dtype and not merge:
        raise BadInput("--dtype is for --merge")
    pulled = fetch_weights(open_bucket(bucket), output, base_resolver(base), version, step)
    if merge and (adapter_config := output / ADAPTER_CONFIG).exists():
        from noria.models.merge import merge_adapter

        try:
            merge_adapter(
                base_resolver(base, trust_remote_code)(
                    json.loads(adapter_config.read_bytes())["base_model_name_or_path"]
                ),
                output,
                dtype or "float32",
                trust_remote_code,
            )
        except BaseException:
            # It held nothing before, and a second try needs it so again.
            for file in output.iterdir():
                file.unlink()
            raise
    print(f"wrote {pulled} to {output}")
