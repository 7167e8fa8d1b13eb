"""`python launch.zip WORK NAME ...` is how every job starts: it gets the shipped Noria, and becomes noria.launch.job.

This is the archive's __main__. It runs before anything is installed, so it uses the standard library alone.
"""

from __future__ import annotations

import importlib.util
import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path
from typing import Any

# What `noria serve --engine vllm` and a job import. Without bounds, because vLLM's own releases of them must stay.
_BESIDE_VLLM = ["botocore", "huggingface-hub", "pydantic", "rich", "typer"]


def unpack(archive: Path, work: Path) -> Path:
    """Jobs that share `work` may call this at once."""
    shipped = work / "shipped"
    if shipped.exists():
        return shipped
    work.mkdir(parents=True, exist_ok=True)
    staged = Path(tempfile.mkdtemp(dir=work))
    with zipfile.ZipFile(archive) as files:
        for entry in files.infolist():
            os.chmod(files.extract(entry, staged), entry.external_attr >> 16 & 0o777 | 0o600)
    try:
        staged.rename(shipped)
    except OSError:
        shutil.rmtree(staged)
    return shipped


def prepare_python(plan: dict[str, Any], name: str, shipped: Path, folder: Path) -> Path:
    """A Python with the plan's Noria: this one if it will do, or else one in `folder`. This one is never changed."""
    beside_vllm = name != "trainer" and _runs_vllm(plan, shipped / "source")
    packages = plan["packages"] if name == "trainer" else plan["replica_packages"]
    has_noria = _has_noria(Path(sys.executable), plan["fingerprint"], beside_vllm)
    if has_noria and not packages:
        return Path(sys.executable)

    # Laid out like a checkout, so that ccache knows the files from any earlier build on this machine.
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(shipped / "source", folder)
    owns_system = plan["on"] == "hf-jobs"
    if owns_system and not importlib.util.find_spec("ensurepip"):
        _run("bash", folder / "scripts/system-packages.sh", "venv")
    env = folder / ".venv"
    _run(sys.executable, "-m", "venv", env)
    python = env / "bin/python"
    install: list[str | Path] = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    if has_noria or beside_vllm:
        _extend_this_python(env)
    if has_noria:
        _run(*install, "--", *packages)
        return python

    wheel = choose_wheel(python, shipped / "wheels")
    if beside_vllm:
        _run(*install, *_BESIDE_VLLM)
    else:
        # uv fetches torch's gigabytes much sooner, but does not see the packages of an environment underneath.
        _run(*install, "uv")
        install = [env / "bin/uv", "pip", "install", "--quiet", "--system-certs", "--python", python]
    if wheel:
        installed = _install_wheel(install, folder, wheel, packages, beside_vllm)
        if installed and _has_noria(python, plan["fingerprint"], beside_vllm):
            return python
        print(f"noria launch: {wheel.name} does not work here, so the source is built", flush=True)

    if owns_system:
        _run("bash", folder / "scripts/system-packages.sh", "build")
    _build(install, folder, packages, beside_vllm)
    if not _has_noria(python, plan["fingerprint"], beside_vllm):
        sys.exit(f"noria launch: {python} does not import the Noria that was just built")
    return python


def _runs_vllm(plan: dict[str, Any], source: Path) -> bool:
    """With `auto`, if this Python has a vLLM for GPUs and the job has a GPU."""
    if plan["replica_engine"] != "auto":
        return bool(plan["replica_engine"] == "vllm")
    try:
        if "+cpu" in metadata.version("vllm"):
            return False
    except metadata.PackageNotFoundError:
        return False
    granted = {} if plan["on"] == "hf-jobs" else {"CUDA_VISIBLE_DEVICES": ""}
    probe = [sys.executable, "-I", str(source / "python/noria/machine/cards.py")]
    return bool(json.loads(subprocess.run(probe, env=granted | os.environ, capture_output=True).stdout or "[]"))


def choose_wheel(python: Path, folder: Path) -> Path | None:
    """Of the wheels that pip takes for this Python and system, the one for the newest torch."""
    wheels = sorted(folder.glob("*.whl"), key=lambda wheel: [int(number) for number in re.findall(r"\d+", wheel.name)])
    trial = [str(python), "-m", "pip", "install", "--dry-run", "--ignore-installed", "--no-index", "--no-deps"]
    for wheel in reversed(wheels):
        if subprocess.run([*trial, wheel.name], cwd=folder, capture_output=True).returncode == 0:
            return wheel
        print(f"noria launch: {wheel.name} is for another Python or system", flush=True)
    return None


def _install_wheel(install: list[str | Path], source: Path, wheel: Path, packages: list[str], core_only: bool) -> bool:
    # Named without its folder, since a requirement gives a meaning to characters that a path may hold.
    shutil.copy(wheel, source)
    if core_only:
        return _succeeds(*install, "--no-deps", f"./{wheel.name}", folder=source)
    # The tested releases, except torch's: the wheel pins its own.
    pins = (source / "constraints.txt").read_text(encoding="utf-8")
    (source / "pins.txt").write_text(re.sub(r"(?m)^torch==.*", "", pins), encoding="utf-8")
    return _succeeds(*install, "--constraint", "pins.txt", "--", f"./{wheel.name}[engine]", *packages, folder=source)


def _build(install: list[str | Path], source: Path, packages: list[str], core_only: bool) -> None:
    import tomllib

    project = tomllib.loads((source / "pyproject.toml").read_text(encoding="utf-8"))
    needs = project["dependency-groups"]["build"]
    if not core_only:
        needs += [*project["dependency-groups"]["cuda"], *project["project"]["dependencies"], *packages]
    _run(*install, "--constraint", "constraints.txt", "--", *needs, folder=source)
    # Without isolation, so that the engine is built against the very torch that it will run with.
    options = ["-Cbuild-dir=build/dev", f"-Ccmake.define.NORIA_ENGINE={'OFF' if core_only else 'ON'}"]
    _run(*install, "--no-deps", "--no-build-isolation", *options, ".", folder=source)


def _has_noria(python: Path, fingerprint: str, core_is_enough: bool) -> bool:
    probe = f"import noria.launch.source as s; assert s.fingerprint() == {fingerprint!r}"
    if not core_is_enough:
        probe += "; import noria.engine_check as e; e.check_engine()"
    environment = os.environ | {"PYTHONOPTIMIZE": ""}
    return subprocess.run([python, "-P", "-c", probe], env=environment, capture_output=True).returncode == 0


def _extend_this_python(env: Path) -> None:
    """Lets `env` see this Python's packages behind its own. --system-site-packages would miss a virtual one's."""
    folders = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]
    (own,) = env.glob("lib/python*/site-packages")
    (own / "underneath.pth").write_text("".join(f"import site; site.addsitedir({folder!a})\n" for folder in folders))
    # vLLM must run in `env`, where Noria is.
    if vllm := shutil.which("vllm", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}"):
        (env / "bin/vllm").write_text(f'#!/bin/sh\nexec {shlex.join([str(env / "bin/python"), "-P", vllm])} "$@"\n')
        (env / "bin/vllm").chmod(0o755)


def _succeeds(*command: str | Path, folder: Path | None = None) -> bool:
    print(f"noria launch: {shlex.join(map(str, command))}", flush=True)
    return subprocess.run(command, stdin=subprocess.DEVNULL, cwd=folder).returncode == 0


def _run(*command: str | Path, folder: Path | None = None) -> None:
    if not _succeeds(*command, folder=folder):
        sys.exit("noria launch: that step of the install failed")


def main(archive: str, work: str, name: str, *more: str) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"noria launch: Noria needs Python 3.11 or later, and {sys.executable} is older")
    shipped = unpack(Path(archive), Path(work))
    plan = json.loads((shipped / "launch.json").read_bytes())
    os.environ.update(plan["env"], PYTHONUNBUFFERED="1")
    if plan["on"] == "slurm" and "SLURM_CPUS_ON_NODE" in os.environ:
        # Not every cluster confines a job to its cores.
        os.environ.setdefault("CPU_CORES", os.environ["SLURM_CPUS_ON_NODE"])
    # A container sees every core of its host, and has the memory for only a few compilers.
    granted = os.environ.get("CPU_CORES", "")
    cores = min(8, len(os.sched_getaffinity(0)), int(granted) if granted.isdecimal() else 8)
    os.environ.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(max(1, cores)))
    python = prepare_python(plan, name, shipped, Path(work, f"{name}-install"))
    os.execv(python, [str(python), "-P", "-m", "noria.launch.job", work, name, *more])


if __name__ == "__main__":
    main(*sys.argv)
