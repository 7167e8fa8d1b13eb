"""Writes docs/config.md from the config's schema. `make format` runs it, and a test checks that it has."""

import json
from pathlib import Path

from noria.config.settings import Config
from pydantic import BaseModel
from pydantic.fields import FieldInfo

PAGE = Path(__file__).parents[1] / "docs/config.md"
INTRODUCTION = """\
# Config

<!-- Generated from python/noria/config/settings.py by `make format`. -->

A run is one TOML file. Keys have TRL's name and meaning where TRL has one. Paths in the file are relative to the file.
`--set KEY=VALUE` replaces a key; its value is TOML or a bare string, and its paths are relative to the working
directory. `--dry-run` checks the config, data, rewards and tokenizer, and prints the result.
"""


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    return "" if field.default is None or isinstance(field.default, BaseModel) else f"`{json.dumps(field.default)}`"


def render() -> str:
    lines = [INTRODUCTION]
    for section in reversed(Config.__bases__):
        lines += [f"## {section.__doc__}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field in section.model_fields.items():
            lines.append(f"| `{key}` | {_default(field)} | {' '.join(field.description.split())} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
