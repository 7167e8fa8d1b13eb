"""Runs whose parts share nothing but an S3 server and HTTP."""

import contextlib
import json
import os
import secrets
import shutil
import subprocess
import sys

import chaos
import pytest
from clients import NORIA
from runs import ROWS, read_metrics, write_run
from s3_server import READER, S3Server

REPLICAS = ["replica0", "replica1", "replica2"]
PORT = 8000


def ip(*arguments):
    subprocess.run(["ip", *map(str, arguments)], check=True, capture_output=True)


class Machines:
    """A network namespace and a disk for each. Each sees its own disk at `home`, and none of the others'.

    Every machine has a wire to the S3 server, and the trainer one to each replica. Nothing is forwarded, and a replica
    may only answer the trainer.
    """

    NAMES = ("s3", "trainer", *REPLICAS)

    def __init__(self, home, cleanup):
        self.home, self._tag = home, f"noria-{secrets.token_hex(4)}"
        for name in self.NAMES:
            (home / name).mkdir(parents=True)
            ip("netns", "add", self.namespace(name))
            cleanup.callback(ip, "netns", "delete", self.namespace(name))
            ip("-n", self.namespace(name), "link", "set", "lo", "up")
            ip("-n", self.namespace(name), "address", "add", self.address(name), "dev", "lo")
        for name in self.NAMES[1:]:
            self._wire(name, "s3")
        for name in REPLICAS:
            self._wire(name, "trainer")
            rule = ["-n", self.namespace(name), "rule", "add", "to", self.address("trainer")]
            ip(*rule, "sport", PORT, "lookup", "main", "priority", 1)
            ip(*rule, "prohibit", "priority", 2)

    def namespace(self, name):
        return f"{self._tag}-{name}"

    def address(self, name):
        return f"10.77.0.{self.NAMES.index(name) + 1}"

    def network_of(self, name):
        return ["ip", "netns", "exec", self.namespace(name)]

    def on(self, name, *command):
        mount = ["sh", "-c", 'mount --bind "$0" "$1" && cd "$1" && shift && exec "$@"', self.home / name, self.home]
        return [*self.network_of(name), *mount, *command]

    def reaches(self, name, other, port):
        connect = f"import socket; socket.create_connection(({self.address(other)!r}, {port}), 5)"
        return subprocess.run(self.on(name, sys.executable, "-c", connect), capture_output=True).returncode == 0

    def _wire(self, one, other):
        ip("-n", self.namespace(one), "link", "add", other, "type", "veth", "peer", one, "netns", self.namespace(other))
        for here, there in [(one, other), (other, one)]:
            ip("-n", self.namespace(here), "link", "set", there, "up")
            ip("-n", self.namespace(here), "route", "add", self.address(there), "dev", there, "src", self.address(here))


@contextlib.contextmanager
def serving(command, environment):
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def site(tiny, tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        try:
            machines = Machines(tmp_path_factory.mktemp("machines"), cleanup)
        except (OSError, subprocess.CalledProcessError) as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"network namespaces need root and iproute2: {error}")
        for name in machines.NAMES[1:]:
            shutil.copytree(tiny, machines.home / name / "model")
        s3 = S3Server(machines.home / "s3", machines.address("s3"), machines.network_of("s3"))
        yield machines, cleanup.enter_context(s3)


@pytest.mark.parametrize(("use_peft", "learning_rate"), [(True, 2e-3), (False, 1e-3)])
def test_a_run_learns_across_five_machines(site, use_peft, learning_rate):
    machines, s3 = site
    name, model = "lora" if use_peft else "full", machines.home / "model"
    bucket, key = s3.create_bucket(name), secrets.token_hex()
    folder = machines.home / "trainer" / name
    folder.mkdir()
    (folder / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS[60:]))
    settings = {"max_steps": 160, "per_device_train_batch_size": 64, "max_staleness": 2, "eval_dataset": "test.jsonl"}
    settings |= {"replicas": [f"http://{machines.address(replica)}:{PORT}" for replica in REPLICAS]}
    write_run(folder, model, ROWS[:60], bucket=bucket, use_peft=use_peft, learning_rate=learning_rate, **settings)

    with contextlib.ExitStack() as running:
        serve = [*NORIA, "serve", model, f"--bucket={bucket}", "--host=0.0.0.0", f"--port={PORT}", "--threads=1"]
        environment = os.environ | s3.environment(READER) | {"NORIA_API_KEY": key}
        servers = [running.enter_context(serving(machines.on(r, *serve), environment)) for r in REPLICAS]
        # Something for a replica to reach, if it could.
        listen = [*NORIA, "route", "--upstream=http://127.0.0.1:1", "--host=0.0.0.0", "--port=9000"]
        servers.append(running.enter_context(serving(machines.on("trainer", *listen), environment)))
        assert all(server.stdout.readline().startswith(b"listening") for server in servers)
        assert machines.reaches("trainer", "replica0", PORT) and machines.reaches("s3", "trainer", 9000)
        assert not machines.reaches("replica0", "trainer", 9000) and not machines.reaches("replica0", "replica1", PORT)
        assert subprocess.check_output(machines.on("replica0", "ls", machines.home)).split() == [b"model"]

        environment = os.environ | s3.environment() | {"NORIA_UPSTREAM_TOKEN": key}
        for command in (["train", f"{name}/run.toml"], ["verify", bucket]):
            done = subprocess.run(machines.on("trainer", *NORIA, *command), env=environment, capture_output=True)
            assert done.returncode == 0, done.stderr.decode()

    before, after = (record["eval/reward"] for record in read_metrics(folder / "out", "eval/reward"))
    assert after > before + 0.25


def test_a_run_survives_the_death_of_each_of_its_parts(tiny, tmp_path):
    victims = ["router", "trainer", "replica", "s3"]
    # A server of its own, since it is killed too.
    with S3Server(tmp_path / "s3") as s3:
        setup = chaos.Setup(use_peft=False, trainers=(("native", 1),), starts_replicas=True)
        kills, _ = chaos.survive(tmp_path / "run", tiny, s3, setup, victims, 1)
    assert sorted(kills) == sorted(victims)
