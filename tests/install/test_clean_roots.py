"""`make root-test`: the wheel, the kit and the source on Debian systems that hold nothing else of this machine's."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import trustme
from noria.launch.wheels import current_wheels

pytestmark = pytest.mark.timeout(3600)

ROOT = Path(__file__).parents[2]
KIT, KIT_PYTHON = ROOT / "build/gpu-kit", ROOT / "build/kit/python"
UV = ROOT / ".venv/bin/uv"
DEBIAN_12, DEBIAN_13 = "bookworm", "trixie"
# Links into uv's cache, so that torch's gigabytes are not copied.
INSTALL = "./uv pip install --quiet --system-certs --link-mode=symlink --python env/bin/python"
NO_COMPILER = "if type cc c++ gcc g++ cmake 2>&1 | grep ' is '; then exit 1; fi"
TRAIN = """
env/bin/noria train quickstart/run.toml --set max_steps=2 --set eval_dataset= --set output_dir=run
env/bin/noria verify run/bucket
"""


def output_of(*command):
    return subprocess.check_output(command, text=True).strip()


@pytest.fixture
def run_in_root(tmp_path):
    """Runs a script in `tmp_path`, which the root sees at the same place."""
    shutil.copy(UV, tmp_path)
    shutil.copytree(ROOT / "examples/quickstart", tmp_path / "quickstart")

    def run(suite, script, *folders, offline=False):
        flags = ["--offline"] if offline else ["--bind", output_of(UV, "cache", "dir")]
        flags += [word for folder in (tmp_path, *folders) for word in ("--bind", folder)]
        command = [ROOT / "tests/install/clean_root.sh", suite, *flags, "bash", "-exc", f"cd {tmp_path}\n{script}"]
        subprocess.run(command, check=True, env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"})

    return run


@pytest.fixture
def kit_wheel():
    (wheel,) = current_wheels(KIT)
    return wheel


def assert_trained(folder):
    assert len((folder / "run/metrics.jsonl").read_text().splitlines()) == 2
    assert (folder / "run/adapter/adapter_model.safetensors").exists()


def test_the_kit_needs_no_network_and_no_library_of_the_system(run_in_root, kit_wheel, tmp_path):
    with zipfile.ZipFile(kit_wheel) as files:
        bundled = re.findall(r"noria\.libs/(\S+?)-[0-9a-f]{8}\.", " ".join(files.namelist()))
    assert "libcurl" in bundled
    script = f"""
        {NO_COMPILER}
        rm -f {" ".join(f"/usr/lib/*/{name}[.-]*" for name in bundled)}
        PYTHON={KIT_PYTHON}/bin/python {KIT}/run.sh --device cpu --out out --seconds 3000
    """
    run_in_root(DEBIAN_12, script, KIT, KIT_PYTHON, offline=True)
    out = tmp_path / "out"
    assert (out / "summary.txt").read_text().count(" passed ") == 3
    assert all(json.loads((out / f"{name}.json").read_bytes()) for name in ("check", "train", "decode"))
    assert len(list(out.iterdir())) <= 8


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="Debian 12 has Python 3.11, and the wheel is for this one")
def test_the_wheel_trains_on_debian_12(run_in_root, tmp_path):
    (wheel,) = [wheel for wheel in current_wheels(ROOT / "dist") if "-cp311-" in wheel.name]
    run_in_root(DEBIAN_12, f"{NO_COMPILER}\npython3 -m venv env\n{INSTALL} '{wheel}[engine]'\n{TRAIN}", wheel.parent)
    assert_trained(tmp_path)


def test_the_wheel_for_another_torch_brings_that_torch_and_trains_on_debian_13(run_in_root, kit_wheel, tmp_path):
    script = f"{NO_COMPILER}\n{KIT_PYTHON}/bin/python -m venv env\n{INSTALL} '{kit_wheel}[engine]'\n{TRAIN}"
    run_in_root(DEBIAN_13, script, KIT, KIT_PYTHON)
    assert_trained(tmp_path)
    assert list(tmp_path.glob("env/lib/*/site-packages/torch-2.11.*"))


def test_the_wheel_trusts_the_authorities_where_red_hat_keeps_them(run_in_root, kit_wheel, tmp_path):
    trusted, unknown = trustme.CA(), trustme.CA()
    trusted.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name, authority in {"trusted": trusted, "unknown": unknown}.items():
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / f"{name}.pem")
    shutil.copy(Path(__file__).with_name("tls_clients.py"), tmp_path)
    # An S3 bucket needs it, and the kit has no use for one.
    subprocess.run(
        [UV, "pip", "install", "--quiet", "--system-certs", "--target", tmp_path / "site", "botocore"], check=True
    )
    script = f"""
        {KIT_PYTHON}/bin/python -m pip install --quiet --no-index --no-deps --target site {kit_wheel} {KIT}/wheels/*
        rm -r /etc/ssl /usr/lib/ssl
        install -D ca.pem /etc/pki/tls/certs/ca-bundle.crt
        for name in trusted unknown; do
            env -i PYTHONPATH=site {KIT_PYTHON}/bin/python tls_clients.py $name.pem >$name.txt
        done
    """
    run_in_root(DEBIAN_13, script, KIT, KIT_PYTHON, offline=True)
    assert (tmp_path / "trusted.txt").read_text().splitlines() == ["bucket: accepted", "router: accepted"]
    assert (tmp_path / "unknown.txt").read_text().splitlines() == ["bucket: refused", "router: refused"]


def test_the_source_builds_with_its_cuda_kernels_and_trains_on_debian_13(run_in_root, tmp_path):
    for name in output_of("git", "-C", ROOT, "ls-files").splitlines():
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "source" / name)
    script = f"""
        # At the same place in every run, so that ccache knows it.
        cp -r source uv /opt && cd /opt
        source/scripts/system-packages.sh build
        python3 -m venv env
        {INSTALL} -c source/constraints.txt -r source/pyproject.toml --group source/pyproject.toml:build
        # nvcc looks for its parts beside its real file.
        {INSTALL.replace("symlink", "copy")} --group source/pyproject.toml:cuda
        options="-Cbuild-dir=build/dev -Ccmake.define.NORIA_CUDA=ON"
        env/bin/pip install --verbose --no-deps --no-build-isolation $options ./source
        cd - && ln -s /opt/env env
        {TRAIN}
    """
    run_in_root(DEBIAN_13, script, output_of("ccache", "--get-config", "cache_dir"))
    assert_trained(tmp_path)
