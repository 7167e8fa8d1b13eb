"""The source of the Noria that is running, whether it came from a checkout or from a wheel."""

import hashlib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import TypeVar

from noria import _core

PACKAGE = Path(__file__).parent.parent
# What the build adds to the package.
_BUILT = ("_source/", "_core.", "_engine.")

_Path = TypeVar("_Path", Path, zipfile.Path)


def source_files() -> dict[str, Path]:
    """By their paths in a tree that pip builds."""
    # The build puts its own inputs beside its modules, which in an editable install is not the package's folder.
    built_from = Path(_core.__file__).with_name("_source")
    if not built_from.is_dir():
        raise _core.Error(f"{built_from} is missing, so this Noria cannot be shipped; install it again")
    return files_of(PACKAGE, built_from)


def fingerprint() -> str:
    """Equal for two installs only if they come from the same source."""
    return fingerprint_of(source_files())


def files_of(package: _Path, built_from: _Path) -> dict[str, _Path]:
    python = {f"python/noria/{name}": file for name, file in _files(package).items() if not name.startswith(_BUILT)}
    return _files(built_from) | python


def fingerprint_of(files: Mapping[str, _Path]) -> str:
    digest = hashlib.sha256()
    for name in sorted(files):
        digest.update(name.encode() + b"\0" + hashlib.sha256(files[name].read_bytes()).digest())
    return digest.hexdigest()[:16]


def _files(folder: _Path) -> dict[str, _Path]:
    found: dict[str, _Path] = {}
    for entry in folder.iterdir():
        if entry.name.startswith(".") or entry.name == "__pycache__":
            continue
        if entry.is_dir():
            found |= {f"{entry.name}/{name}": file for name, file in _files(entry).items()}
        elif entry.is_file():
            found[entry.name] = entry
    return found
