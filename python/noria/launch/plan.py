"""What the launcher tells the jobs, and a later `--attach`: the file launch.json."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from noria._core import BadInput
from noria.config.file import load_config
from noria.config.settings import Config
from noria.fleet.local import engine_wanted, serve_arguments
from noria.machine.devices import card_index

# The scheduler whose jobs cannot see the launcher's files.
HF_JOBS = "hf-jobs"
TRAINER = "trainer"
PLAN_FILE = "launch.json"
ARCHIVE_FILE = "launch.zip"
# In the archive: files that the bucket needs, each with the name of the variable that must point to it.
ACCESS_FOLDER = "access"
# The trainer stops this long before the jobs' credentials expire, so that it can still write a checkpoint.
EXPIRY_MARGIN_S = 600
# The trainer's job ends its log with this and a number, since not every scheduler keeps an exit status.
STATUS_LINE = "noria launch: the trainer's exit status is "
_PARALLEL_FLAG = r"--\w+[-_]parallel[-_]size|-[tpd]p\b"


class Plan(BaseModel):
    """It holds no secret. boot.py reads it too, as plain JSON."""

    model_config = ConfigDict(frozen=True)

    format_version: Literal[1] = 1
    id: str
    on: str
    namespace: str | None = None
    # Whose bucket holds the archive, where that is not the namespace.
    archive_owner: str | None = None
    bucket: str
    replicas: list[str]
    # The config's place in the archive, and the values of `--set`, with paths relative to that place.
    run_file: str
    overrides: list[str]
    # What a job needs before it can read the config.
    fingerprint: str
    replica_engine: str
    packages: list[str]
    replica_packages: list[str] = []
    env: dict[str, str]
    # When the first of the credentials that the jobs cannot renew expires, in seconds since 1970.
    expires_at: float | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate_json((folder / PLAN_FILE).read_bytes())
        except ValidationError as error:
            problem = error.errors()[0]
            cause = ": ".join([*map(str, problem["loc"]), problem["msg"]])
            raise BadInput(f"{folder / PLAN_FILE} is not a launch that this Noria can read ({cause})") from None

    def config(self) -> Config:
        """The settings as a job sees them. The working directory must be that of the unpacked config."""
        return load_config(Path(Path(self.run_file).name), self.overrides)

    def train_command(self, replica_urls: list[str]) -> list[str]:
        """Always with --resume, which starts the run in an empty bucket and continues it after any restart."""
        changes = [*self.overrides, *([override("replicas", replica_urls)] if replica_urls else [])]
        return ["train", f"./{Path(self.run_file).name}", "--resume", *(f"--set={change}" for change in changes)]


def serve_command(config: Config, host: str, port: int | str, gpus: int = 1) -> list[str]:
    """vLLM is spread over the job's `gpus`, unless the user's flags say how."""
    arguments = serve_arguments(config, config.model, engine_wanted(config), config.device)
    own, is_vllm = list(config.launch.replica_args), config.replica_engine == "vllm"
    if config.bucket_mount:
        arguments = [word for word in arguments if not word.startswith("--bucket=")] + ["--stock"] * is_vllm
    is_open = card_index(config.device) is None and not any(re.match(_PARALLEL_FLAG, word) for word in own)
    if is_vllm and gpus > 1 and is_open:
        own += [*([] if "--" in own else ["--"]), f"--tensor-parallel-size={gpus}"]
    return [*arguments, f"--host={host}", f"--port={port}", *own]


def override(key: str, value: str | list[str] | dict[str, str]) -> str:
    """For `--set`, which takes a path or a URL as it is. JSON of strings is TOML too, once `=` stands for `:`."""
    return (
        f"{key}={value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(', ', ' = '))}"
    )


def shown(command: Sequence[str]) -> str:
    return shlex.join(["noria", *command])
