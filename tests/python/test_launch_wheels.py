"""Which wheels a launch ships, and which of them a job takes. `make launch-test` installs real ones."""

import platform
import sys
import zipfile
from pathlib import Path

import pytest
from noria.launch.boot import choose_wheel
from noria.launch.source import source_files
from noria.launch.wheels import current_wheels

import noria

PYTHON = f"cp3{sys.version_info.minor}"


def make_wheel(folder, torch="2.16", python=PYTHON, system="manylinux_2_17", changed=None):
    """Laid out as `make wheel` does it, but without the compiled modules."""
    version, tag = f"0.2.0+torch{torch}", f"{python}-{python}-{system}_{platform.machine()}"
    path, info = folder / f"noria-{version}-{tag}.whl", f"noria-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, file in source_files().items():
            place = name.removeprefix("python/") if name.startswith("python/") else f"noria/_source/{name}"
            wheel.writestr(place, file.read_bytes() + b"\n" * (name == changed))
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: noria\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
    return path


def test_only_wheels_of_this_source_that_carry_their_libraries_are_shipped(tmp_path):
    current = [make_wheel(tmp_path, "2.11"), make_wheel(tmp_path, "2.12", python="cp39")]
    make_wheel(tmp_path, "2.13", changed="python/noria/cli.py")
    make_wheel(tmp_path, "2.14", changed="src/noria/base/files.cpp")
    make_wheel(tmp_path, "2.15", system="linux")
    assert current_wheels(tmp_path) == current
    assert current_wheels(tmp_path / "absent") == []


def test_a_cut_wheel_is_named(tmp_path):
    wheel = make_wheel(tmp_path)
    wheel.write_bytes(wheel.read_bytes()[:1000])
    with pytest.raises(noria.BadInput, match=r"torch2\.16.*damaged"):
        current_wheels(tmp_path)


def test_a_job_takes_the_newest_torch_that_fits_its_python_and_system(tmp_path):
    assert choose_wheel(Path(sys.executable), tmp_path / "absent") is None
    make_wheel(tmp_path, "2.9")
    fitting = make_wheel(tmp_path, "2.11")
    make_wheel(tmp_path, "2.15", system="manylinux_2_99")
    make_wheel(tmp_path, "2.16", python="cp39")
    assert choose_wheel(Path(sys.executable), tmp_path) == fitting
