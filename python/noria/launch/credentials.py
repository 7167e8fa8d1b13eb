"""The environment variables that a launch passes as secrets."""

import os
from dataclasses import dataclass, field

from noria._core import BadInput
from noria.config.launch import SECRET_NAME
from noria.config.settings import Config
from noria.store.buckets import bucket_environment


@dataclass
class Credentials:
    shared: dict[str, str] = field(default_factory=dict, repr=False)
    for_trainer: dict[str, str] = field(default_factory=dict, repr=False)
    # What a launch lacks, in sentences. A dry run only mentions these.
    missing: list[str] = field(default_factory=list)

    def secret_values(self) -> dict[str, str]:
        """Leaves out such things as a bucket's region and endpoint."""
        return {name: value for name, value in self.shared.items() if SECRET_NAME.search(name)} | self.for_trainer


def find_credentials(config: Config, remote: bool) -> Credentials:
    """Jobs that are not `remote` have the user's environment and home folder anyway."""
    from huggingface_hub import get_token

    found = Credentials()
    if token := get_token():
        found.shared["HF_TOKEN"] = token
    elif remote:
        found.missing.append("there is no Hugging Face token: set HF_TOKEN, or run `hf auth login`")
    try:
        found.shared |= bucket_environment(config.bucket_url)
    except BadInput as error:
        found.missing.append(str(error))
    implied = ["WANDB_API_KEY"] if "wandb" in config.report_to else []
    implied += ["NORIA_UPSTREAM_TOKEN"] if isinstance(config.replicas, list) else []
    for name in [*config.launch.secrets, *implied]:
        if os.environ.get(name):
            found.for_trainer[name] = os.environ[name]
        elif name in config.launch.secrets and name not in found.shared:
            found.missing.append(f"launch.secrets names {name}, which is not set here")
        elif name == "WANDB_API_KEY" and remote and "WANDB_MODE" not in config.launch.env:
            found.missing.append("report_to has wandb, but WANDB_API_KEY is not set here")
    return found
