"""Runs clang-tidy on C++ files, reading the headers once for all those that the build compiles together.

Some checks look only at the main file, so a group's sources are joined into one text rather than included.
"""

import argparse
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Unit:
    file: Path
    # For each line of a joined file, where it came from.
    origins: list[str]
    folders: set[Path]


def join(sources: list[Path], file: Path) -> Unit:
    lines: list[str] = []
    origins: list[str] = []
    for source in sources:
        included = {line for line in lines if line.startswith("#include")}
        for number, line in enumerate(source.read_text(encoding="utf-8").splitlines(), 1):
            # Only a repeat within one source is a finding.
            lines.append("" if line in included else line)
            origins.append(f"{source}:{number}")
    file.write_text("\n".join([*lines, ""]), encoding="utf-8")
    return Unit(file, origins, {source.parent for source in sources})


def plan(build: Path, files: set[Path]) -> tuple[Path, list[Unit]]:
    """Returns the folder of a compilation database that has the joined files too."""
    folder = build / "tidy"
    folder.mkdir(exist_ok=True)
    commands = json.loads((build / "compile_commands.json").read_text(encoding="utf-8"))
    units, alone = [], set(files)
    for command in commands:
        unity = Path(command["file"])
        if unity.parent.name != "Unity":
            continue
        members = map(Path, re.findall(r'#include "(.*)"', unity.read_text(encoding="utf-8")))
        if sources := [source for source in members if source in alone]:
            alone -= set(sources)
            units.append(join(sources, folder / f"{unity.parents[1].stem}_{unity.stem}.cpp"))
            command.update(
                file=str(units[-1].file), command=command["command"].replace(str(unity), str(units[-1].file))
            )
    (folder / "compile_commands.json").write_text(json.dumps(commands), encoding="utf-8")
    units.sort(key=lambda unit: -len(unit.origins))
    return folder, units + [Unit(file, [], set()) for file in sorted(alone)]


def check(database: Path, unit: Unit) -> bool:
    flags = [f"--extra-arg=-iquote{folder}" for folder in unit.folders]
    command = ["clang-tidy-22", "--quiet", "--config-file=.clang-tidy", "-p", str(database), *flags, str(unit.file)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        place = rf"{re.escape(str(unit.file))}:(\d+)"
        print(
            re.sub(place, lambda found: unit.origins[int(found[1]) - 1], done.stdout) if unit.origins else done.stdout
        )
    return done.returncode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=Path("build/dev"))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("files", type=Path, nargs="+")
    arguments = parser.parse_args()
    database, units = plan(arguments.build.resolve(), {file.resolve() for file in arguments.files})
    with ThreadPoolExecutor(arguments.jobs) as pool:
        passed = list(pool.map(lambda unit: check(database, unit), units))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
