"""Builds a wheel that needs no compiler, for one Python and the torch that it has.

The system's libraries travel inside it, with their licences. Its version names the torch: 0.2.0+torch2.16.
"""

import argparse
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1]
TOOLS = Path(sys.executable).parent
# Python has loaded torch's before the engine needs them, and the driver's belongs to the host.
NOT_BUNDLED = ["libtorch*", "libc10*", "libcuda.so*"]
HEADER_ONLY = ["/usr/include/boost/version.hpp", "/usr/include/nlohmann/json.hpp"]
NOTICE = """\
The libraries in noria.libs are those of {system}, with only their names and search paths changed.
You may replace them. Boost, nlohmann/json, nanobind and headers of torch are compiled into Noria's modules.
Each has a copyright file here, which may refer to common-licenses. A wheel with CUDA kernels also holds NVIDIA's
static CUDA runtime, under the CUDA Toolkit's licence: https://docs.nvidia.com/cuda/eula/

On that system, these commands fetch the libraries' source:

{sources}
"""
DESCRIBE = """
import importlib.metadata as m, sys
for package in ("scikit-build-core", "nanobind", "torch"):
    if not list(m.distributions(name=package)):
        sys.exit(f"{sys.executable} needs {package} to build a wheel")
print(f"cp3{sys.version_info.minor}", ".".join(m.version("torch").split(".")[:2]))
"""


def run(*command: str | Path, capture: bool = False) -> str:
    # auditwheel looks for patchelf on the PATH.
    environment = os.environ | {"PATH": f"{os.environ['PATH']}{os.pathsep}{TOOLS}"}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE if capture else None, text=True)
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


def only(folder: Path, pattern: str) -> Path:
    (found,) = folder.glob(pattern)
    return found


def pin_torch(file: Path, torch: str) -> None:
    """Makes the extra `engine` install the torch that this wheel was built against."""
    pin = r'(?m)^(Requires-Dist: torch==)[\d.]+\*(; extra == "engine")$'
    text, count = re.subn(pin, rf"\g<1>{torch}.*\2", file.read_text(encoding="utf-8"))
    if count != 1:
        sys.exit("pyproject.toml's extra `engine` no longer pins torch as this script expects")
    file.write_text(text, encoding="utf-8")


def add_licences(info: Path) -> None:
    """The licence of each library that is bundled or compiled in, and where its source is."""
    # auditwheel has put a hash into each name.
    names = [re.sub(r"-[0-9a-f]{8}\.", ".", file.name) for file in info.parent.glob("noria.libs/*")]
    owners = run("dpkg-query", "--search", *(f"*-linux-gnu/{name}" for name in names), *HEADER_ONLY, capture=True)
    packages = {line.partition(":")[0] for line in owners.splitlines()}

    folder = info / "licenses/bundled"
    shutil.copytree("/usr/share/common-licenses", folder / "common-licenses")
    for package in packages:
        shutil.copy(f"/usr/share/doc/{package}/copyright", folder / f"{package}.copyright")
    for package in ("nanobind", "torch"):
        licence = next(file for file in metadata.files(package) or [] if file.match("*.dist-info/licenses/LICENSE"))
        shutil.copy(licence.locate(), folder / f"{package}.copyright")
    line = "${Package}: apt-get source ${source:Package}=${source:Version}\n"
    sources = sorted(set(run("dpkg-query", "--show", f"--showformat={line}", *packages, capture=True).splitlines()))
    notice = NOTICE.format(system=platform.freedesktop_os_release()["PRETTY_NAME"], sources="\n".join(sources))
    (folder / "README").write_text(notice, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="a Python that has torch, scikit-build-core and nanobind")
    parser.add_argument("out", type=Path, help="the folder for the wheel")
    arguments = parser.parse_args()
    python = arguments.python.absolute()
    if not python.exists():
        parser.error(f"{python} does not exist")
    if not shutil.which("dpkg-query"):
        parser.error("the bundled libraries' licences are read from dpkg, so build the wheel on Debian or Ubuntu")
    interpreter, torch = run(python, "-c", DESCRIBE, capture=True).split()

    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        folders = [f"-Cbuild-dir=build/wheel-{interpreter}-torch{torch}", "--out-dir", work / "plain"]
        run(TOOLS / "uv", "build", "--wheel", "--no-build-isolation", "--python", python, *folders, SOURCE)
        excluded = [f"--exclude={pattern}" for pattern in NOT_BUNDLED]
        repair = [sys.executable, "-m", "auditwheel", "repair", "--zip-compression-level=0", *excluded]
        run(*repair, "--wheel-dir", work / "bundled", only(work, "plain/*.whl"))
        run(sys.executable, "-m", "wheel", "unpack", "--dest", work / "unpacked", only(work, "bundled/*.whl"))
        info = only(work, "unpacked/*/*.dist-info")
        pin_torch(info / "METADATA", torch)
        add_licences(info)
        arguments.out.mkdir(parents=True, exist_ok=True)
        pack = [sys.executable, "-m", "wheel", "pack", f"--local-version=torch{torch}"]
        run(*pack, "--dest-dir", arguments.out, info.parent)


if __name__ == "__main__":
    main()
