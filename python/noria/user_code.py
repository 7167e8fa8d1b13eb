"""The user's own functions and classes, which a config names as `FILE.py:NAME`."""

import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from noria._core import BadInput


class UserCode:
    """Each file is run once, and may import the files beside it."""

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}

    def find(self, reference: str, key: str) -> Any:
        path, name = split_reference(reference, key)
        if path not in self._modules:
            self._modules[path] = _import_file(path)
        if not hasattr(self._modules[path], name):
            raise BadInput(f"{path} does not define {name!r}")
        return getattr(self._modules[path], name)


def split_reference(reference: str, key: str) -> tuple[Path, str]:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py"):
        raise BadInput(f"{key} takes FILE.py:FUNCTION, not {Path(reference).name!r}")
    if not Path(file).is_file():
        raise BadInput(f"{key}: the file {file} does not exist")
    return Path(file), name


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"noria_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise BadInput(f"importing {path} raised {describe(error)}") from error
    return module


def describe(error: BaseException) -> str:
    """One line, with the place at which it was raised."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
    return f"{type(error).__name__}: {error}{place}"
