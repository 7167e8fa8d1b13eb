"""Writes the type stub of a module that has just been built into ./noria, whatever noria is already installed."""

import importlib.util
import re
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from nanobind.stubgen import StubGen


def load(name: str) -> ModuleType:
    spec = PathFinder.find_spec(name, ["noria"])
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


name, output = sys.argv[1:]
sys.modules["noria"] = ModuleType("noria")
module = load("noria._core")
if name == "noria._engine":
    importlib.import_module("torch")
    module = load(name)
generator = StubGen(module)
generator.put(module)
# Strict type checkers refuse the bare generic that nanobind writes.
Path(output).write_text(re.sub(r"os\.PathLike(?!\[)", "os.PathLike[str]", generator.get()), encoding="utf-8")
