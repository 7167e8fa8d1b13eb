"""The user's own functions and classes, which a config names as `FILE.py:NAME`."""

import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from noria._core import BadInput
from noria.task.data import find_column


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
    except (Exception, SystemExit) as error:
        raise BadInput(f"importing {path} raised {describe(error)}") from error
    return module


def fit_keywords(function: Callable[..., Any], offered: dict[str, Any]) -> dict[str, Any]:
    """Those that the function takes. A header's `Answer` also serves for `answer`, and the other way round."""
    parameters = inspect.signature(function).parameters.values()
    named = [each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
    wanted = [*offered, *map(str.lower, offered), *named] if takes_all else named
    return {name: offered[column] for name in wanted if (column := find_column(offered, name))}


def describe(error: BaseException) -> str:
    """One line, with the place at which it was raised."""
    frames = [] if isinstance(error, SyntaxError) else traceback.extract_tb(error.__traceback__)
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
