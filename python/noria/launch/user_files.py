"""Which of the user's files a launch ships. Nothing goes along for merely lying beside the config."""

import ast
import fnmatch
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from noria._core import BadInput
from noria.config.settings import BUILTIN_REWARDS, Config, names_a_model
from noria.launch.plan import override
from noria.task.user_code import split_reference

MAX_BYTES = 1 << 30
MAX_FILES = 10_000
_PRIVATE = (".*", "*.env", "*.pem", "*.key", "id_rsa*", "id_ecdsa*", "id_ed25519*", "credentials", "credentials.json")


@dataclass(frozen=True)
class UserFiles:
    # By their paths in the archive.
    files: dict[str, Path]
    run_file: str
    # They point the config at those files, from the folder of `run_file`.
    overrides: list[str]
    # What the rewards import from elsewhere than those files.
    imports: set[str]


def find_user_files(run_file: Path, config: Config, with_data: bool) -> UserFiles:
    """Without `with_data` the model and the datasets stay where they are, for jobs that can read them there."""
    home = run_file.parent.resolve()
    chosen = _Selection()
    chosen.add(home / run_file.name)

    def ship(reference: str, key: str) -> str:
        is_model = key == "reward_funcs" and names_a_model(reference)
        if is_model and with_data and reference.startswith("/"):
            raise BadInput(f"the reward model {reference} is a folder here; upload it, and give its Hub id")
        if is_model or reference in BUILTIN_REWARDS:
            return reference
        file, name = split_reference(reference, key)
        chosen.add_with_imports(file)
        return f"{_relative(file, home)}:{name}"

    code, places = [], {key: place for key in ("model", "teacher_model") if (place := getattr(config, key))}
    for prefix, table in [("", config), *((f"mix.{name}.", part) for name, part in config.mix.items())]:
        for key in ("reward_funcs", "tools", "environment_factory", "agent"):
            if not (named := getattr(table, key)):
                continue
            if isinstance(named, dict):
                code.append(override(prefix + key, {name: ship(each, key) for name, each in named.items()}))
            elif isinstance(named, list):
                code.append(override(prefix + key, [ship(each, key) for each in named]))
            else:
                code.append(override(prefix + key, ship(named, key)))
        places |= {prefix + key: place for key in ("dataset", "eval_dataset") if (place := getattr(table, key))}
        if python := table.environment_python:
            # A Python environment cannot be shipped, so the job finds it where the config says.
            code.append(override(f"{prefix}environment_python", python))
    for pattern in config.launch.include:
        chosen.add_included(home, pattern)

    model_files = []
    for key, path in [(key, Path(place)) for key, place in places.items() if place.startswith("/")]:
        if not path.exists():
            raise BadInput(f"the {key} {path} does not exist")
        if with_data and key == "model":
            model_files = [file for file in _walk(path) if file.parent == path]
            chosen.count(*model_files)
        elif with_data:
            chosen.add_tree(path)
            places[key] = _relative(path, home)

    # Files keep their places relative to each other. A model has the same in every launch, since the run records it.
    root = Path(os.path.commonpath([file.parent for file in chosen.files]))
    files = {f"files/{file.relative_to(root)}": file for file in sorted(chosen.files)}
    files |= {f"model/{file.name}": file for file in model_files}
    shipped_home = Path("files") / home.relative_to(root)
    if model_files:
        places["model"] = _relative(Path("model"), shipped_home)
    overrides = [*code, *(override(key, place) for key, place in places.items())]
    return UserFiles(files, str(shipped_home / run_file.name), overrides, chosen.imports)


def unlisted_packages(shipment: UserFiles, config: Config) -> list[str]:
    """Warnings of imports that work here and that a new machine may lack. Another package may well bring them in."""
    wanted = {
        _project(text)
        for text in [
            *(need for need in metadata.requires("noria") or [] if "extra ==" not in need),
            "noria",
            *config.launch.packages,
        ]
    }
    providers = metadata.packages_distributions()
    return [
        f"the rewards import {name}; unless the trainer's image has it, add {providers[name][0]} to launch.packages"
        for name in sorted(shipment.imports & providers.keys())
        if wanted.isdisjoint(map(_project, providers[name]))
    ]


def _project(requirement: str) -> str:
    return re.split(r"[^a-z0-9-]", re.sub(r"[._]", "-", requirement.strip().lower()))[0]


class _Selection:
    def __init__(self) -> None:
        self.files: set[Path] = set()
        self.imports: set[str] = set()
        self._count = self._bytes = 0

    def count(self, *files: Path) -> None:
        for file in files:
            self._count += 1
            self._bytes += file.stat().st_size
            if self._bytes > MAX_BYTES or self._count > MAX_FILES:
                raise BadInput(
                    f"a launch ships at most {MAX_BYTES >> 30} GiB in {MAX_FILES} files, and {file} goes past that; "
                    "put large models and datasets on the Hub"
                )

    def add(self, file: Path) -> None:
        if file not in self.files:
            self.count(file)
            self.files.add(file)

    def add_tree(self, path: Path) -> None:
        for file in _walk(path) if path.is_dir() else [path]:
            self.add(file)

    def add_included(self, home: Path, entry: str) -> None:
        path = Path(os.path.normpath(home / Path(entry).expanduser()))
        if not path.exists():
            raise BadInput(f"launch.include names {path}, which does not exist")
        if _is_private(path.name):
            raise BadInput(f"launch.include names {path}, which may hold secrets; pass those by launch.secrets")
        self.add_tree(path)

    def add_with_imports(self, reward_file: Path) -> None:
        """With the modules and packages beside it that it imports, directly or through them."""
        waiting, seen = [reward_file], {reward_file}
        while waiting:
            file = waiting.pop()
            self.add(file)
            for name in _imported_names(file):
                place = reward_file.parent / name
                modules = {place.with_suffix(".py"), *(path for path in _walk(place) if path.suffix == ".py")}
                modules = set(filter(Path.is_file, modules))
                if not modules:
                    self.imports.add(name)
                waiting += modules - seen
                seen |= modules


def _imported_names(file: Path) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):
        # Importing it gives the error, if it matters.
        return set()
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and node.module and not node.level]
    return {name.partition(".")[0] for name in names}


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not _is_junk(Path(parent, name)))
        paths = (Path(parent, name) for name in sorted(files) if not _is_private(name))
        yield from filter(Path.is_file, paths)


def _is_private(name: str) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in _PRIVATE)


def _is_junk(folder: Path) -> bool:
    """Hidden, a cache, a Python environment or a run."""
    marks = ("pyvenv.cfg", "conda-meta", "run.json", "launches")
    return _is_private(folder.name) or folder.name == "__pycache__" or any((folder / mark).exists() for mark in marks)


def _relative(path: Path, start: Path) -> str:
    """With a dot in front, so that it cannot be taken for a Hub id."""
    return f"./{os.path.relpath(path, start)}"
