"""Writes the table of arguments in docs/trl-scripts.md. `make format` runs it, and a test checks that it has."""

from pathlib import Path

from noria.config.trl_keys import SCRIPT_ARGUMENTS

PAGE = Path(__file__).parents[1] / "docs/trl-scripts.md"
MARK = "<!-- The rest is generated from python/noria/config/trl_keys.py by `make format`. -->\n"


def render() -> str:
    lines = [
        PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK,
        "| Arguments | Use | Remark |",
        "|---|---|---|",
    ]
    for use in SCRIPT_ARGUMENTS:
        keys = ", ".join(f"`{key}`" for key in use.keys.split())
        remark = f"{use.remark[0].upper()}{use.remark[1:]}." if use.kind == "refused" else use.remark
        lines.append(f"| {keys} | {use.kind} | {remark} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
