"""The `[launch]` table of a run's config."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

_UNIT_S = {"s": 1, "m": 60, "h": 3600, "d": 86400}
SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD)(_|$)", re.IGNORECASE)


def _seconds(value: object) -> object:
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([smhd])\s*", value):
        return float(match[1]) * _UNIT_S[match[2]]
    raise ValueError("give seconds, or a number and one of the units s, m, h and d, such as '90m'")


def _option(text: str) -> str:
    if not text.startswith("-"):
        raise ValueError("give an option and its value as one string, such as '--gpus=1'")
    return text


Duration = Annotated[float, BeforeValidator(_seconds), Field(gt=0, le=365 * 86400)]
Text = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Option = Annotated[Text, AfterValidator(_option)]


class LaunchSettings(BaseModel):
    """docs/launch.md describes each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    timeout: Duration | None = None
    start_timeout: Duration = 3600.0
    poll_interval: Duration = 15.0
    max_restarts: Annotated[int, Field(ge=0, le=1000)] = 0
    ranks_per_node: Annotated[int, Field(ge=1, le=64)] | None = None

    include: list[Text] = []
    packages: list[Text] = []
    env: dict[str, str] = {}
    secrets: list[str] = []
    replica_args: list[Text] = []

    namespace: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$")] | None = None
    trainer_flavor: Text | None = None
    replica_flavor: Text | None = None
    trainer_image: Text | None = None
    replica_image: Text | None = None

    trainer_sbatch: list[Option] = []
    replica_sbatch: list[Option] = []
    replica_python: Text | None = None

    @model_validator(mode="after")
    def _check_variables(self) -> Self:
        # No message here quotes a value, which may be a secret in the wrong place.
        for key, names in (("env", self.env), ("secrets", self.secrets)):
            if not all(re.fullmatch(r"[A-Z_][A-Z0-9_]*" if key == "secrets" else r"\w+", name) for name in names):
                raise ValueError(f"launch.{key} takes the names of environment variables, such as JUDGE_URL")
        for name in filter(SECRET_NAME.search, self.env):
            raise ValueError(f"launch.env would store {name} with the run; export it, and name it in launch.secrets")
        return self
