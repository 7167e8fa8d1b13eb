"""A real S3 server, SeaweedFS, that checks signatures and can be killed and restarted."""

import functools
import json
import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

import pytest
from ports import free_ports

# Key id and secret. The first has the form of a Hugging Face key, so that it also serves for the gateway's stand-in.
WRITER = "HFAKNORIATESTWRITER", "writer/secret+0123456789"
READER = "AKIANORIATESTREADER", "reader/secret+0123456789"
_SERVICES = "master", "volume", "filer", "s3"
_PORTS = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
_PATIENCE_S = 180


def find_weed() -> str | None:
    return shutil.which("weed") or shutil.which("weed", path=Path(__file__).parents[2] / "build/seaweedfs/bin")


def require_weed() -> None:
    """Skips the calling test without SeaweedFS, or fails it if NORIA_REQUIRE_S3 is set, as it is in CI."""
    if not find_weed():
        stop = pytest.fail if os.environ.get("NORIA_REQUIRE_S3") else pytest.skip
        stop("SeaweedFS is not installed: scripts/seaweedfs.sh fetches it")


def aws_environment(endpoint: str, keys: tuple[str, str] = WRITER) -> dict[str, str]:
    """Points Noria and boto3 at the endpoint, and away from any account that this machine has."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": keys[0],
        "AWS_SECRET_ACCESS_KEY": keys[1],
        "AWS_SESSION_TOKEN": "",
        "AWS_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@functools.cache
def _client(endpoint: str):
    import boto3
    from botocore.config import Config

    session = boto3.Session(*WRITER, region_name="us-east-1")
    return session.client("s3", endpoint_url=endpoint, config=Config(s3={"addressing_style": "path"}))


class S3Server:
    """Serves S3 on `host`, with its data in `folder`. `prefix` goes before its command, as `ip netns exec NAME` does.

    Only the S3 port is on `host`; the rest stays on loopback. Use it as a context manager, or call start() and kill().
    """

    def __init__(self, folder: Path, host: str = "127.0.0.1", prefix: Sequence[str] = ()) -> None:
        require_weed()
        self._folder, self._prefix = Path(folder), list(prefix)
        self._ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
        self._process: subprocess.Popen | None = None
        self.host, self.port = host, self._ports["s3.port"]
        self.endpoint = f"http://{host}:{self.port}"
        identities = [
            {"name": name, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
            for name, (key, secret), actions in [
                ("writer", WRITER, ["Admin", "Read", "List", "Write"]),
                ("reader", READER, ["Read", "List"]),
            ]
        ]
        (self._folder / "data").mkdir(parents=True, exist_ok=True)
        (self._folder / "s3.json").write_text(json.dumps({"identities": identities}))

    def environment(self, keys: tuple[str, str] = WRITER) -> dict[str, str]:
        return aws_environment(self.endpoint, keys)

    def start(self, wait: bool = True) -> None:
        """Starts it, on the same data and ports as before. With `wait`, returns once it stores objects."""
        flags = {
            **self._ports,
            "dir": "data",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.electionTimeout": "200ms",
            "master.heartbeatInterval": "50ms",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 500,
            "volume.minFreeSpace": 0,
            "filer.localSocket": "filer.sock",
            "s3.localSocket": "s3.sock",
            "s3.ip.bind": self.host,
            "s3.port.iceberg": 0,
            "s3.config": "s3.json",
        }
        command = [*self._prefix, find_weed(), "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
        environment = {"PATH": os.environ["PATH"], "HOME": str(self._folder), "TMPDIR": str(self._folder)}
        # It would otherwise make seven volumes for a bucket, and wait 15 s for the second.
        environment["WEED_MASTER_VOLUME_GROWTH_COPY_1"] = "1"
        with open(self._folder / "log", "ab") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, env=environment, stdout=log, stderr=log)
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self) -> None:
        self.create_bucket("readiness")

    def kill(self) -> None:
        """SIGKILL."""
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
            for service in _SERVICES:
                Path(f"/tmp/seaweedfs-{service}-grpc-{self._ports[f'{service}.port.grpc']}.sock").unlink(
                    missing_ok=True
                )

    def create_bucket(self, name: str) -> str:
        """Returns its URL, once it takes objects."""
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            if self._request("PUT", name) in (200, 409) and self._request("PUT", f"{name}/ready", "x" * 2000) == 200:
                self._request("DELETE", f"{name}/ready")
                return f"s3://{name}"
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"SeaweedFS is not serving:\n{(self._folder / 'log').read_text()[-3000:]}")
            time.sleep(0.2)

    def client(self):
        """A boto3 client, which works where this process can reach the server."""
        return _client(self.endpoint)

    def _request(self, method: str, path: str, body: str = "") -> int:
        """By curl under the prefix, since this process may have no route to the server."""
        command = [*self._prefix, "curl", "--silent", "--noproxy", "*", "--max-time", "20", "--output", os.devnull]
        command += ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", ":".join(WRITER), "--write-out", "%{http_code}"]
        command += ["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD", "--header", "Content-Type: text/plain"]
        command += ["--request", method, "--data-binary", body, f"{self.endpoint}/{path}"]
        return int(subprocess.run(command, capture_output=True, text=True).stdout)

    def __enter__(self) -> "S3Server":
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_) -> None:
        self.kill()
