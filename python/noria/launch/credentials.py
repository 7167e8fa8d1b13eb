"""The environment variables that a launch passes as secrets."""

import configparser
import contextlib
import os
import re
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from noria._core import BadInput
from noria.config.launch import SECRET_NAME
from noria.config.settings import Config
from noria.launch.plan import EXPIRY_MARGIN_S
from noria.store.buckets import Access, bucket_access

_LOOKS_SECRET = re.compile(
    r"(?i)TOKEN(?!IZER|S)|KEY|SECRET|PASSW|PASSPH|CREDENTIAL|_(PASS|PWD|PAT|AUTH|DSN|COOKIE)(_|$)"
)
_HOLDS_SECRET = re.compile(r"://[^/@\s]*:[^/@\s]+@|PRIVATE KEY|^(hf_|sk-|gh[pousr]_|github_pat_|xox[a-z]-)[\w-]{16}")
# The names of files, and what a job needs to reach Slurm, the network and its packages.
_ALWAYS_PASSED = re.compile(r"(?i)^(SLURM|SBATCH|PIP|UV)_|_(FILE|PATH|DIR|PROXY)$")


@dataclass
class Credentials:
    shared: dict[str, str] = field(default_factory=dict, repr=False)
    for_trainer: dict[str, str] = field(default_factory=dict, repr=False)
    # See Access.
    files: dict[str, bytes] = field(default_factory=dict)
    # See Plan.
    expires_at: float | None = None
    notes: list[str] = field(default_factory=list)
    # What a launch lacks, in sentences. A dry run only mentions these.
    missing: list[str] = field(default_factory=list)

    def secret_values(self) -> dict[str, str]:
        """Leaves out such things as a bucket's region and endpoint."""
        return {name: value for name, value in self.shared.items() if SECRET_NAME.search(name)} | self.for_trainer

    def note_expiry(self, expires_at: float | None, what: str, remedy: str) -> None:
        if expires_at is None:
            return
        self.expires_at = min(expires_at, self.expires_at or expires_at)
        if (left_s := expires_at - EXPIRY_MARGIN_S - time.time()) <= 0:
            self.missing.append(f"{what} will have expired within {EXPIRY_MARGIN_S // 60} minutes: {remedy}")
        else:
            self.notes.append(
                f"jobs cannot renew {what}, so a run that is still going in {left_s / 3600:.1f} h stops with a "
                f"checkpoint; to avoid that, {remedy}"
            )


def find_credentials(config: Config, remote: bool) -> Credentials:
    """Jobs that are not `remote` have the user's environment and home folder, and so renew what expires."""
    from huggingface_hub import get_token

    found = Credentials()
    if token := get_token():
        found.shared["HF_TOKEN"] = token
    elif remote:
        found.missing.append("there is no Hugging Face token: set HF_TOKEN, or run `hf auth login`")
    try:
        access = bucket_access(config.bucket_url)
    except BadInput as error:
        access = Access()
        found.missing.append(str(error))
    found.shared |= access.variables
    if remote:
        found.files = access.files
        found.notes += [f"the jobs get a copy of the bucket's {variable}" for variable in access.files]
        found.note_expiry(_login_expiry(token), "the token of `hf auth login`", "set HF_TOKEN to an access token")
        found.note_expiry(access.expires_at, "the bucket's temporary credentials", "give it keys that last")
    implied = ["WANDB_API_KEY"] if "wandb" in config.report_to else []
    implied += ["NORIA_UPSTREAM_TOKEN", "NORIA_UPSTREAM_KEY"] if isinstance(config.replicas, list) else []
    # On a cluster the user can reach the run's router.
    implied += [] if remote else ["NORIA_API_KEY"]
    implied += ["NORIA_TEACHER_TOKEN"] if "://" in (config.teacher_model or "") else []
    for name in [*config.launch.secrets, *implied]:
        if os.environ.get(name):
            found.for_trainer[name] = os.environ[name]
        elif name in config.launch.secrets and name not in found.shared:
            found.missing.append(f"launch.secrets names {name}, which is not set here")
        elif name == "WANDB_API_KEY" and remote and "WANDB_MODE" not in config.launch.env:
            found.missing.append("report_to has wandb, but WANDB_API_KEY is not set here")
    if not remote and (withheld := withheld_variables([*found.shared, *found.for_trainer])):
        found.notes.append(f"the jobs do not get {', '.join(withheld)}; launch.secrets passes one to the trainer")
    return found


def withheld_variables(needed: Collection[str]) -> list[str]:
    """Those of this process that look like secrets, and that a job with the `needed` ones has no use for."""
    # The job signs in by itself, perhaps with other variables than those that it ends up with.
    families = ["HUGGING_FACE_HUB_TOKEN", "HF_HUB_DISABLE_", *(["AWS_"] if "AWS_ACCESS_KEY_ID" in needed else [])]
    return sorted(
        name
        for name, value in os.environ.items()
        if value and (_LOOKS_SECRET.search(name) or _HOLDS_SECRET.search(value))
        if name not in needed and not name.startswith(tuple(families)) and not _ALWAYS_PASSED.search(name)
    )


def _login_expiry(token: str | None) -> float | None:
    """huggingface_hub keeps it beside the token, and has no public call for it."""
    from huggingface_hub import constants

    stored = configparser.ConfigParser(interpolation=None)
    with contextlib.suppress(configparser.Error, ValueError):
        stored.read(constants.HF_STORED_TOKENS_PATH, encoding="utf-8")
        for login in stored.values():
            if token and login.get("hf_token") == token:
                return login.getfloat("expires_at")
    return None
