"""The source of the Noria that is running, whether it came from a checkout or from a wheel."""

import hashlib
from pathlib import Path

from noria import _core

# What the build adds to the package.
_BUILT = ("_source/", "_core.", "_engine.")


def source_files() -> dict[str, Path]:
    """By their paths in a tree that pip builds."""
    package = Path(__file__).parent.parent
    # The build puts its own inputs beside its modules, which in an editable install is not the package's folder.
    built_from = Path(_core.__file__).with_name("_source")
    if not built_from.is_dir():
        raise _core.Error(f"{built_from} is missing, so this Noria cannot be shipped; install it again")
    python = {f"python/noria/{name}": file for name, file in _files(package).items() if not name.startswith(_BUILT)}
    return _files(built_from) | python


def fingerprint() -> str:
    """Equal for two installs only if they come from the same source."""
    digest = hashlib.sha256()
    for name, file in sorted(source_files().items()):
        digest.update(name.encode() + b"\0" + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()[:16]


def _files(folder: Path) -> dict[str, Path]:
    found = {file.relative_to(folder).as_posix(): file for file in folder.rglob("*") if file.is_file()}
    return {name: file for name, file in found.items() if "/." not in f"/{name}" and "__pycache__" not in name}
