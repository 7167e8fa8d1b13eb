"""Whether a run's checkpoints fit in a free Hugging Face account. The Hub would say so only hours into the run."""

import math
import os
from collections.abc import Callable
from typing import Any

from noria import _core
from noria._core import BadInput
from noria.config.settings import Config

_LIMIT_VARIABLE = "NORIA_HF_STORAGE_GB"
_FREE_GB = 100
_CHECKPOINT_BYTES_A_WEIGHT = 12
_MODEL_BYTES_A_WEIGHT = 2
_TIMEOUT_S = 30


def check_room(config: Config, count_weights: Callable[[], int]) -> None:
    """Raises BadInput only if the run cannot fit even in an empty account."""
    if config.use_peft or not config.bucket_url.startswith("hf://"):
        return
    checkpoints = _checkpoints_at_once(config)
    least_gb = count_weights() * (checkpoints * _CHECKPOINT_BYTES_A_WEIGHT + _MODEL_BYTES_A_WEIGHT) / 1e9
    given = os.environ.get(_LIMIT_VARIABLE, "").strip()
    if given and not given.isdecimal():
        raise BadInput(f"{_LIMIT_VARIABLE} must be a whole number, not {given!r}")
    limit_gb = int(given or _FREE_GB)
    if least_gb > limit_gb and (given or _is_private_and_free(_core.BucketUrl.parse(config.bucket_url))):
        raise BadInput(
            f"{config.bucket_url} may hold {limit_gb} GB, and this run needs at least {least_gb:.0f} GB there, with "
            f"{checkpoints} checkpoints at once: lower save_total_limit, train an adapter or choose another bucket; "
            f"if the account has more room, give that in {_LIMIT_VARIABLE}"
        )


def _checkpoints_at_once(config: Config) -> int:
    """An older one goes only when the next is complete."""
    steps = config.max_steps if config.max_steps > 0 else math.inf
    written = steps / config.save_steps if config.save_steps else 1
    kept = config.save_total_limit + 1 if config.save_total_limit else math.inf
    least = min(written, kept)
    return math.ceil(least) if math.isfinite(least) else 1


def _is_private_and_free(place: _core.BucketUrl) -> bool:
    """False unless the Hub says so."""
    user = _ask("whoami-v2")
    owner = next((each for each in [user, *user.get("orgs", [])] if each.get("name") == place.owner), {})
    is_free = owner.get("isPro", owner.get("isEnterprise")) is False and not owner.get("plan")
    return is_free and bool(_ask(f"buckets/{place.owner}/{place.bucket}").get("private"))


def _ask(route: str) -> dict[str, Any]:
    from huggingface_hub import HfApi, get_session, get_token
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    url, headers = f"{HfApi().endpoint}/api/{route}", build_hf_headers(token=get_token() or False)
    try:
        return dict(get_session().get(url, headers=headers, timeout=_TIMEOUT_S).json())
    except Exception:
        # Each release of the client has its own HTTP library. A Hub that is down shows when the bucket is used.
        return {}
