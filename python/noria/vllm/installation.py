"""Finding vLLM. It pins its own torch, so it is usually in another environment than this command."""

import json
import logging
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

_logger = logging.getLogger("noria")

_PATIENCE_S = 60
# It loads neither vLLM nor torch, which would take many seconds.
_PROBE = """
import importlib.metadata, json, noria.vllm
print(json.dumps([importlib.metadata.version(name) for name in ("vllm", "noria")]))
"""


def find_vllm() -> str | None:
    """The command beside this Python, or else the one on PATH."""
    return shutil.which("vllm", path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))


def suits_vllm(device: str, bf16: bool | None) -> bool:
    """Whether these settings leave `auto` the choice. Only Noria's own engines heed a wish for fp32."""
    return (device == "auto" or device.startswith("cuda")) and bf16 is not False


def has_vllm_for_a_gpu() -> bool:
    """Logs why one that is installed cannot be used."""
    program = find_vllm()
    if program and (obstacle := _obstacle(Path(program))):
        _logger.warning("using another engine than %s: %s", program, obstacle)
        return False
    return bool(program)


def _obstacle(program: Path) -> str | None:
    python = _python_of(program)
    try:
        probe = subprocess.run(
            [python, "-P", "-c", _PROBE], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=_PATIENCE_S
        )
    except (OSError, subprocess.TimeoutExpired):
        return f"cannot run {python}, to see whether Noria is installed with it"
    if probe.returncode:
        cause = "".join(probe.stderr.splitlines()[-1:])
        return f"its environment needs vLLM and the half of Noria that needs no torch ({cause}); see docs/vllm.md"
    vllm, noria = json.loads(probe.stdout.splitlines()[-1])
    # A wheel's version ends with the torch of its engine, which vLLM does not use.
    if noria.partition("+")[0] != version("noria").partition("+")[0]:
        return f"its environment has Noria {noria}, and this is {version('noria')}"
    return f"vLLM {vllm} is built for the CPU" if "+cpu" in vllm else None


def _python_of(program: Path) -> Path:
    """The one that its first line names. Where that is a shell, as for a long path, it is the one beside it."""
    with program.open("rb") as script:
        line = os.fsdecode(script.readline(4096))
    named = Path(line[2:].strip().partition(" ")[0])
    is_python = line.startswith("#!") and named.name.startswith("python")
    return named if is_python else program.resolve().with_name("python")
