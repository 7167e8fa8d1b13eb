"""Reading a run's settings from TOML and from `--set`, with errors that say what to change."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from noria._core import BadInput
from noria.config import trl_keys
from noria.config.launch import LaunchSettings
from noria.config.settings import BUILTIN_REWARDS, Config, names_a_model
from noria.text_files import format_suffix, read_lines

_MAX_BYTES = 1 << 20
_DATA_SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet", ".txt", ".xlsx")
_BACKSLASHES = "in double quotes a backslash starts an escape; use single quotes, or / in a path"
# Of a line that TOML refuses. The line itself is never shown, since it may hold a secret.
_SLIPS = {
    "^```": "that line is a code fence from Markdown",
    "[\u00a0\u2007\u202f\u200b]": "that line has a no-break or zero-width space; type a plain one",
    "[\u2018\u2019\u201c\u201d]": "that line has curly quotes; type straight ones",
    r"\\": _BACKSLASHES,
    r"=\s*(True|False|TRUE|FALSE)\b": "true and false are in lower case",
    r"=\s*(None|null)\b": "TOML has no null; leave the key out",
    r"=\s*-?\d+,\d": "a number has a decimal point, and no commas",
    r"^\s*\w+\s*:": "a key is followed by =, not by :",
    r"=\s*(?!true|false)[A-Za-z./~]": "text goes in quotes",
}


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    """Paths in the file are relative to the file, and those in `KEY=VALUE` overrides to the working directory."""
    try:
        if path.stat().st_size > _MAX_BYTES:
            raise BadInput(f"{path} is larger than {_MAX_BYTES} bytes, so it is not a run's config")
        lines = list(read_lines(path))
        values = tomllib.loads("".join(lines))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise BadInput(f"{path} is not valid TOML: {error}{_likely_cause(str(error), lines)}") from None
    values = _anchor(values, path.parent)
    # A whole table replaces the file's before a key within it is set.
    for key, value in sorted(map(_parse_override, overrides), key=lambda change: change[0].count(".")):
        *tables, last = key.split(".", 1 if key.startswith("launch.") else -1)
        table: Any = values
        for name in tables:
            table = table.setdefault(name, {}) if isinstance(table, dict) else table
        if not isinstance(table, dict):
            raise BadInput(f"--set {key}: {'.'.join(tables)} is not a table")
        table |= _anchor({last: value}, Path()) if tables[:-1] == ["mix"] or not tables else {last: value}
    return _validate(values, origin=str(path))


def make_config(values: Mapping[str, Any]) -> Config:
    """Paths are relative to the working directory."""
    return _validate(_anchor(values, Path()), origin="config")


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Checked together, as those of a file are."""
    return _validate({key: getattr(config, key) for key in config.model_fields_set} | dict(values), origin="config")


def _likely_cause(error: str, lines: list[str]) -> str:
    place = re.search(r"at line (\d+)", error)
    line = "".join(lines[int(place[1]) - 1 :][:1] if place else lines[-1:])
    return next((f"; {cause}" for slip, cause in _SLIPS.items() if re.search(slip, line)), "")


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise BadInput(f"--set takes KEY=VALUE, not {text!r}")
    key = key.strip()
    try:
        parsed = tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value
    # A folder may be called 1 or 2026-01-01.
    names = ("output_dir", "bucket", "model", "teacher_model", "dataset", "eval_dataset")
    is_name = re.sub(r"^mix\.[^.]*\.", "", key) in names
    return key, value if is_name and not isinstance(parsed, str) else parsed


def _anchor(values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    def absolute(path: str | Path) -> str:
        if re.search(r"[\b\t\n\f\r]", str(path)):
            raise BadInput(f"the path {path!r} has a control character: {_BACKSLASHES}")
        return str((base / Path(path).expanduser()).resolve())

    def code(reference: Any) -> Any:
        if isinstance(reference, dict):
            return {name: code(each) for name, each in reference.items()}
        is_file = isinstance(reference, str) and reference and reference not in BUILTIN_REWARDS
        is_hub_id = is_file and names_a_model(reference) and not Path(absolute(reference)).exists()
        return absolute(reference) if is_file and not is_hub_id else reference

    anchored = dict(values)
    for key, value in values.items():
        if key in ("reward_funcs", "tools") and isinstance(value, str | list):
            anchored[key] = list(map(code, [value] if isinstance(value, str) else value))
        elif key in ("environment_factory", "agent"):
            anchored[key] = code(value)
        elif key == "mix" and isinstance(value, Mapping):
            anchored[key] = {n: _anchor(part, base) if isinstance(part, Mapping) else part for n, part in value.items()}
        elif not isinstance(value, str | Path) or not value:
            continue
        elif key == "environment_python":
            # Not resolved, since a virtual environment's Python is a link out of it.
            anchored[key] = os.path.abspath(base / Path(value).expanduser()) if "/" in str(value) else str(value)
        elif key == "output_dir" or (key == "bucket" and "://" not in str(value)):
            anchored[key] = absolute(value)
        elif key in ("model", "dataset", "eval_dataset") or (key == "teacher_model" and "://" not in str(value)):
            # What is not there, and is not spelled as a path, is a Hub id.
            is_path = str(value).startswith(("/", ".", "~")) or format_suffix(Path(value)) in _DATA_SUFFIXES
            anchored[key] = absolute(value) if is_path or Path(absolute(value)).exists() else str(value)
    return anchored


def _validate(values: dict[str, Any], origin: str) -> Config:
    values = {k: v for k, v in values.items() if k in Config.model_fields or not trl_keys.changes_nothing(k, v)}
    if isinstance(trackers := values.get("report_to", []), str | None) or trackers == ["none"]:
        values["report_to"] = [] if trackers in (None, "none", ["none"]) else [trackers]
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise BadInput(f"{origin}: " + "; ".join(map(_explain, error.errors()))) from None


def _explain(problem: Mapping[str, Any]) -> str:
    place = problem["loc"]
    if not place or (place == ("launch",) and problem["type"] == "value_error"):
        return str(problem["ctx"]["error"])
    if place[0] == "mix" and len(place) > 1:
        cause = "a name has only letters, digits, _ and -" if place[2:] == ("[key]",) else problem["msg"].lower()
        if place[2:] != ("[key]",) and (len(place) > 2 or problem["type"] == "value_error"):
            cause = _explain({**problem, "loc": place[2:]})
        return f"mix.{place[1]}: {cause}"
    in_launch = place[0] == "launch" and len(place) > 1
    key = ".".join(place[:2]) if in_launch else str(place[0])
    if problem["type"] == "missing":
        return f"{key} is required"
    if problem["type"] == "extra_forbidden":
        if place[0] == "generation_kwargs":
            return (
                f"generation_kwargs takes only stop and stop_token_ids, not {place[-1]!r}; "
                "temperature and max_completion_length are keys of their own"
            )
        if in_launch and place[1] in Config.model_fields:
            return f"{place[1]} belongs above the line [launch]"
        close_to_ours = difflib.get_close_matches(key, Config.model_fields, n=1, cutoff=0.92)
        if not in_launch and not close_to_ours and (advice := trl_keys.advice_for(key)):
            return f"{key} is not a key of Noria's; {advice}"
        known = LaunchSettings.model_fields if in_launch else Config.model_fields
        close = difflib.get_close_matches(place[-1].lower(), known, n=1, cutoff=0.5)
        return f"unknown key {key!r}" + (f" (did you mean {close[0]!r}?)" if close else "")
    value = "" if key in ("launch.env", "launch.secrets") else f" = {problem['input']!r}"
    return f"{key}{value}: {problem['msg'].lower().removeprefix('value error, ')}"
