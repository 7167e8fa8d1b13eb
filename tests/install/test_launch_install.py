"""`make launch-test`: jobs that lack Noria build the shipped source. ccache knows it from `make install`."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))

import conftest  # noqa: F401 (it turns telemetry off)
from jobs_stand_in import JobsStandIn
from launches import Launcher, Task
from runs import read_metrics
from s3_server import S3Server
from tiny import make_model

_HOUR_S = 3600
_INTEROP = Path(__file__).parents[2] / "build/interop"


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def installed(python):
    listing = "import importlib.metadata as m; print(*(f'{d.name}=={d.version}' for d in m.distributions()))"
    return sorted(output_of(python, "-P", "-c", listing).split())


@pytest.fixture
def run_on_jobs(tmp_path):
    """Launches with these Pythons as the images. Returns the finished task and the jobs' work folder."""
    hub = JobsStandIn(tmp_path / "hub")
    # Where packages come from, and the caches that they are in already. ccache's keys include the locale.
    inherited = ("PIP_", "UV_", "SSL_", "CMAKE_", "CCACHE_", "LANG", "LC_")
    hub.job_env = {name: value for name, value in os.environ.items() if name.startswith(inherited)}
    hub.job_env |= {"HOME": os.environ["HOME"], "HF_HOME": str(tmp_path / "hf"), "PYTHONDONTWRITEBYTECODE": "1"}
    launchers = []

    def run(trainer, replica, launch, **changes):
        hub.images = {"trainer-image": trainer, "replica-image": replica}
        launch |= {"trainer_image": "trainer-image", "replica_image": "replica-image", "poll_interval": 2}
        sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 128}
        model = make_model(tmp_path / "model", "llama", **sizes)
        with S3Server(tmp_path / "s3") as s3:
            task = Task(tmp_path, model, launch, bucket=s3.create_bucket("runs"), **changes)
            env = hub.environment | s3.environment()
            launchers.append(Launcher(tmp_path / "launcher.log", env, task.file, "--on=hf-jobs"))
            launchers[0].expect(0, _HOUR_S)
        assert len(read_metrics(task.output_dir)) == 4
        assert (task.output_dir / "adapter/adapter_model.safetensors").exists()
        return task, hub.work

    yield run
    for launcher in launchers:
        launcher.vanish()
    hub.close()


@pytest.mark.timeout(_HOUR_S)
def test_a_bare_python_builds_the_engine_and_can_launch_in_turn(run_on_jobs, tmp_path):
    output_of(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    launch = {"packages": ["iniconfig"]}
    task, work = run_on_jobs(tmp_path / "bare/bin/python", sys.executable, launch)
    assert installed(tmp_path / "bare/bin/python") == []
    wheel = work / "trainer-install/.venv/bin/python"
    assert any(name.startswith("iniconfig==") for name in installed(wheel))

    def source_of(python):
        arguments = ["launch", task.file, "--on=slurm", "--dry-run", "--resume", "--set=bucket=folder"]
        return re.search(r"source (\w+)", output_of(python, "-P", "-m", "noria", *arguments))[1]

    assert source_of(wheel) == source_of(sys.executable)


@pytest.mark.timeout(_HOUR_S)
@pytest.mark.skipif(not _INTEROP.exists(), reason="there is no vLLM: `make interop` installs one")
def test_beside_vllm_only_the_core_is_built_and_no_package_changes(run_on_jobs, tmp_path):
    image = tmp_path / "image"
    output_of(sys.executable, "-m", "venv", "--without-pip", image)
    (packages,) = image.glob("lib/*/site-packages")
    for path in _INTEROP.glob("lib/*/site-packages/*"):
        if not path.name.startswith(("noria", "nanobind", "scikit_build")):
            (packages / path.name).symlink_to(path)
    shutil.copy(_INTEROP / "bin/vllm", image / "bin")
    before = installed(image / "bin/python")
    env = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    env |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "GLOO_SOCKET_IFNAME": "lo", "TORCH_COMPILE_DISABLE": "1"}
    flags = ["--host=127.0.0.1", "--kv-cache-gib=0.1", "--", "--enforce-eager", "--dtype=float32"]
    launch = {"packages": ["six"], "env": env, "replica_args": flags}
    _, work = run_on_jobs(sys.executable, image / "bin/python", launch, replica_engine="vllm")
    assert installed(image / "bin/python") == before
    (own,) = work.glob("replica-0-install/.venv/lib/*/site-packages")
    assert [path.name.partition(".")[0] for path in own.glob("noria/*.so")] == ["_core"]
    assert not list(own.glob("torch*"))
