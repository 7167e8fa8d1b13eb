"""launch.zip: the plan, the user's files, and Noria's source and wheels, as a program that Python runs."""

import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from noria._core import BadInput
from noria.launch import boot
from noria.launch.plan import ACCESS_FOLDER, PLAN_FILE, Plan
from noria.launch.source import source_files

# A shorter value, such as a region or "true", turns up in files by chance.
_SHORTEST_SECRET = 12


def refuse_secrets(plan: Plan, files: Mapping[str, Path], secrets: Mapping[str, str]) -> None:
    values = {name: value.encode() for name, value in secrets.items() if len(value) >= _SHORTEST_SECRET}
    for file in [*files.values(), None]:
        content = file.read_bytes() if file else plan.model_dump_json().encode()
        for name in (name for name, value in values.items() if value in content):
            raise BadInput(f"{file or '--set'} holds the value of {name}; have the job read it from its environment")


def write_archive(
    path: Path, plan: Plan, files: Mapping[str, Path], wheels: Sequence[Path], access: Mapping[str, bytes]
) -> None:
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        archive.write(boot.__file__, "__main__.py")
        archive.writestr(PLAN_FILE, plan.model_dump_json())
        for name, file in source_files().items():
            archive.write(file, f"source/{name}")
        for variable, content in access.items():
            archive.writestr(f"{ACCESS_FOLDER}/{variable}", content)
        for wheel in wheels:
            archive.write(wheel, f"wheels/{wheel.name}", zipfile.ZIP_STORED)
        for name, file in files.items():
            archive.write(file, name)


def rehearse(path: Path) -> str:
    """Opens the config, rewards and local data from the archive alone, so that no job is paid for to find a file
    missing. Returns a remark on what could not be tried here, if any."""
    with tempfile.TemporaryDirectory(prefix="noria-") as work:
        shipped = boot.unpack(path, Path(work))
        command = [sys.executable, "-P", "-m", "noria.launch.rehearsal", str(shipped)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    last_words = "".join(done.stderr.splitlines()[-1:]).replace(f"{shipped}/files/", "")
    if done.returncode:
        raise BadInput(f"the jobs would fail: {last_words}")
    return last_words
