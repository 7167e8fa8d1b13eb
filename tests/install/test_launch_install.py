"""`make launch-test`: jobs that lack Noria install the shipped wheel, or build the source, which ccache knows."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))

import conftest  # noqa: F401 (it turns telemetry off)
from jobs_stand_in import JobsStandIn
from launches import Launcher, Task
from noria.launch.wheels import current_wheels
from runs import read_metrics
from s3_server import S3Server
from tiny import make_model

_HOUR_S = 3600
_ROOT = Path(__file__).parents[2]
_INTEROP = _ROOT / "build/interop"
_PYTHON_TAG = f"cp3{sys.version_info.minor}"


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def installed(python):
    listing = "import importlib.metadata as m; print(*(f'{d.name}=={d.version}' for d in m.distributions()))"
    return sorted(output_of(python, "-P", "-c", listing).split())


def was_compiled(work, job):
    return (work / f"{job}-install/build").exists()


def shipped_by(python, task):
    """The source's fingerprint and the wheels."""
    arguments = ["launch", task.file, "--on=slurm", "--dry-run", "--resume", "--set=bucket=folder"]
    plan = output_of(python, "-P", "-m", "noria", *arguments)
    return re.search(r"source (\w+)", plan)[1], re.findall(r"noria-\S+\.whl", plan)


@pytest.fixture
def wheel():
    (found,) = [path for path in current_wheels(_ROOT / "dist") if f"-{_PYTHON_TAG}-" in path.name]
    return found


@pytest.fixture
def bare_python(tmp_path):
    output_of(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    yield tmp_path / "bare/bin/python"
    assert installed(tmp_path / "bare/bin/python") == []


@pytest.fixture
def install_wheel(wheel, tmp_path):
    """Returns a Python with Noria from the wheel. Unless it `fits`, it claims to be for a Python that no job has."""

    def install(fits):
        output_of(sys.executable, "-m", "venv", tmp_path / "user")
        python = tmp_path / "user/bin/python"
        output_of(python, "-m", "pip", "install", "--no-index", "--no-deps", wheel)
        (packages,) = tmp_path.glob("user/lib/*/site-packages")
        (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
        if not fits:
            (about,) = packages.glob("noria-*.dist-info/WHEEL")
            about.write_text(about.read_text().replace(_PYTHON_TAG, "cp39"))
        return python

    return install


@pytest.fixture
def run_on_jobs(tmp_path):
    """Launches from one Python, with two as the images. Returns the finished task and the jobs' work folder."""
    hub = JobsStandIn(tmp_path / "hub")
    # Where packages come from, and the caches that they are in already. ccache's keys include the locale.
    inherited = ("PIP_", "UV_", "SSL_", "CMAKE_", "CCACHE_", "LANG", "LC_")
    hub.job_env = {name: value for name, value in os.environ.items() if name.startswith(inherited)}
    hub.job_env |= {"HOME": os.environ["HOME"], "HF_HOME": str(tmp_path / "hf"), "PYTHONDONTWRITEBYTECODE": "1"}
    launchers = []

    def run(launcher, trainer, replica, launch, **changes):
        hub.images = {"trainer-image": trainer, "replica-image": replica}
        launch |= {"trainer_image": "trainer-image", "replica_image": "replica-image", "poll_interval": 2}
        sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 128}
        model = make_model(tmp_path / "model", "llama", **sizes)
        with S3Server(tmp_path / "s3") as s3:
            task = Task(tmp_path, model, launch, bucket=s3.create_bucket("runs"), **changes)
            env = hub.environment | s3.environment()
            launchers.append(Launcher(tmp_path / "launcher.log", env, task.file, "--on=hf-jobs", python=launcher))
            launchers[0].expect(0, _HOUR_S)
        assert len(read_metrics(task.output_dir)) == 4
        assert (task.output_dir / "adapter/adapter_model.safetensors").exists()
        return task, hub.work

    yield run
    for launcher in launchers:
        launcher.vanish()
    hub.close()


@pytest.mark.timeout(_HOUR_S)
def test_a_bare_python_installs_the_checkouts_wheel_and_can_ship_it_in_turn(run_on_jobs, bare_python, wheel):
    task, work = run_on_jobs(sys.executable, bare_python, sys.executable, {"packages": ["iniconfig"]})
    python = work / "trainer-install/.venv/bin/python"
    assert not was_compiled(work, "trainer")
    assert any(name.startswith("iniconfig==") for name in installed(python))
    assert shipped_by(python, task) == (shipped_by(sys.executable, task)[0], [wheel.name])


@pytest.mark.timeout(_HOUR_S)
def test_where_no_wheel_fits_a_bare_python_builds_the_engine(run_on_jobs, bare_python, install_wheel):
    task, work = run_on_jobs(install_wheel(fits=False), bare_python, sys.executable, {"packages": ["iniconfig"]})
    python = work / "trainer-install/.venv/bin/python"
    assert was_compiled(work, "trainer")
    assert any(name.startswith("iniconfig==") for name in installed(python))
    # Its modules need this system's libraries, so it has no wheel to offer.
    assert shipped_by(python, task) == (shipped_by(sys.executable, task)[0], [])


@pytest.mark.timeout(_HOUR_S)
@pytest.mark.skipif(not _INTEROP.exists(), reason="there is no vLLM: `make interop` installs one")
@pytest.mark.parametrize("fits", [True, False], ids=["wheel", "source"])
def test_beside_vllm_no_package_changes_and_at_most_the_core_is_built(run_on_jobs, install_wheel, tmp_path, fits):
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
    _, work = run_on_jobs(install_wheel(fits), sys.executable, image / "bin/python", launch, replica_engine="vllm")
    assert installed(image / "bin/python") == before
    (own,) = work.glob("replica-0-install/.venv/lib/*/site-packages")
    assert was_compiled(work, "replica-0") != fits
    modules = sorted(path.name.partition(".")[0] for path in own.glob("noria/*.so"))
    assert modules == (["_core", "_engine"] if fits else ["_core"])
    assert not list(own.glob("torch*"))
