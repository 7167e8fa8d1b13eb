"""Each kind of bucket, set up on this machine, with a way to its objects that does not go through Noria."""

import contextlib
import os
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from noria.store.buckets import open_bucket
from s3_server import aws_environment
from stand_ins import Gateway, Hub, LaxS3, S3Proxy

PART_BYTES = 5 << 20


@dataclass
class Place:
    url: str
    read: Callable[[str], bytes]
    write: Callable[[str, bytes], Any]
    stored: Callable[[], list[str]]
    # The proxy or stand-in, if there is one.
    server: Any = None

    def open(self):
        return open_bucket(self.url)


def set_environment(monkeypatch, variables: dict[str, str]) -> None:
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))


def clear_aws_variables(monkeypatch) -> None:
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
        monkeypatch.delenv(name)


@contextlib.contextmanager
def make_place(kind: str, request, tmp_path, monkeypatch):
    clear_aws_variables(monkeypatch)
    monkeypatch.setenv("HOME", str(tmp_path))
    if kind == "folder":
        yield _folder(tmp_path / "bucket")
    elif kind == "hub":
        from huggingface_hub.utils._xet import abort_xet_session

        with Hub("user/runs") as hub:
            set_environment(monkeypatch, hub.environment(tmp_path / "hf"))
            monkeypatch.setattr("noria.store.hub_bucket._IN_MEMORY_BYTES", PART_BYTES)
            # The library has read these when it was imported.
            for name, value in {
                "ENDPOINT": hub.url,
                "HF_HUB_OFFLINE": False,
                "HF_TOKEN_PATH": str(tmp_path / "hf/token"),
                "HF_STORED_TOKENS_PATH": str(tmp_path / "hf/stored_tokens"),
            }.items():
                monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
            # Xet would remember which chunks another test's Hub has.
            abort_xet_session()
            yield Place(
                "hf://buckets/user/runs/one",
                lambda key: hub.files[f"one/{key}"],
                lambda key, content: hub.files.update({f"one/{key}": content}),
                lambda: sorted(key.removeprefix("one/") for key in hub.files),
                hub,
            )
    else:
        s3 = request.getfixturevalue("s3")
        proxies = {"proxied": S3Proxy, "lax": LaxS3, "gateway": lambda s3: Gateway(s3, "user")}
        with proxies[kind](s3) if kind != "s3" else contextlib.nullcontext() as proxy:
            endpoint = proxy.url if proxy else s3.endpoint
            config = tmp_path / "config"
            config.write_text("[default]\ns3 =\n  multipart_chunksize = 5MB\n  max_concurrent_requests = 3\n")
            variables = {"AWS_CONFIG_FILE": config, "NORIA_HF_S3_ENDPOINT": endpoint}
            set_environment(monkeypatch, aws_environment(endpoint) | variables)
            yield _on_s3(s3, "hf://buckets/user" if kind == "gateway" else "s3:/", proxy)


def _folder(root) -> Place:
    def write(key: str, content: bytes) -> None:
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).write_bytes(content)

    def keys() -> list[str]:
        return sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())

    return Place(str(root), lambda key: (root / key).read_bytes(), write, keys)


def _on_s3(s3, scheme: str, proxy) -> Place:
    s3.create_bucket("runs")
    # Signatures go wrong on such characters first.
    client, prefix = s3.client(), f"{uuid.uuid4().hex}/lr=1e+3 é&"

    def keys() -> list[str]:
        pages = client.get_paginator("list_objects_v2").paginate(Bucket="runs", Prefix=prefix)
        found = [entry["Key"].removeprefix(f"{prefix}/") for page in pages for entry in page.get("Contents", [])]
        return sorted(key for key in found if key and not key.endswith("/"))

    return Place(
        f"{scheme}/runs/{prefix}",
        lambda key: client.get_object(Bucket="runs", Key=f"{prefix}/{key}")["Body"].read(),
        lambda key, content: client.put_object(Bucket="runs", Key=f"{prefix}/{key}", Body=content),
        keys,
        proxy,
    )
