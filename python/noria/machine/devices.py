"""What the setting `device` means on this machine."""

import functools
import logging
import re
from pathlib import Path

from noria._core import BadInput

_logger = logging.getLogger("noria")


def choose_device(device: str) -> str:
    """Replaces `auto`, for which it loads torch."""
    return _best_device() if device == "auto" else device


def card_index(device: str) -> int | None:
    """The N of `cuda:N`, and None for any other device."""
    if not device.startswith("cuda:"):
        return None
    if not re.fullmatch(r"cuda:[0-9]{1,4}", device):
        raise BadInput(f"there is no device {device}")
    return int(device.removeprefix("cuda:"))


@functools.cache
def _best_device() -> str:
    from noria import engine  # noqa: F401 (the engine sets what torch reads as it loads)
    from noria.machine import torchrun

    # isort: split
    import torch

    if not torch.cuda.is_available():
        if not torch.backends.cuda.is_built() and Path("/dev/nvidiactl").exists():
            _logger.warning("using the CPU, because torch %s was built without CUDA", torch.__version__)
        return "cpu"
    own = torchrun.local_rank() % torch.cuda.device_count() if torchrun.has_ranks() else 0
    try:
        torch.ones(1, device=f"cuda:{own}").item()
    except RuntimeError as error:
        # A card that is full or busy is for the user to hear about. One that is too old is as good as none.
        if "no kernel image" not in str(error):
            cause = str(error).partition("\n")[0]
            raise BadInput(f'cuda:{own} is not usable: {cause}; choose another device, such as "cpu"') from None
        _logger.warning("using the CPU, because torch %s does not support this GPU", torch.__version__)
        return "cpu"
    return "cuda"
