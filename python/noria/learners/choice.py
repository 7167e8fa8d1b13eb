"""Which learner trains a run, and starting it."""

from pathlib import Path
from typing import Any, Protocol

from noria import _core, engine
from noria.config.options import trainer_options
from noria.config.settings import Config
from noria.models.native import why_not_native, why_slow_on
from noria.store.hub import ModelFiles

# What the weights, gradients and moments may take of a device. Activations need the rest.
_MOST_MEMORY = 0.9


class Rank(Protocol):
    """What a learner has for several ranks, beside the methods that the run loop calls."""

    def assist(self) -> None: ...
    def dismiss(self) -> None: ...


def choose_learner(config: Config, files: ModelFiles, ranks: int) -> tuple[str, str | None]:
    """A value of `trainer` other than `auto`, and why that is not the native one if the choice was left open."""
    if config.trainer == "transformers":
        return config.trainer, None
    targets = config.lora_target_modules if config.use_peft and not files.adapter else []
    obstacle = why_not_native(files, config.load_in_4bit, targets if isinstance(targets, list) else [])
    if config.trainer == "native":
        if obstacle:
            raise _core.BadInput(f'the native learner cannot train {config.model}: {obstacle}; leave trainer at "auto"')
        return config.trainer, None
    obstacle = obstacle or _missing_kernels(config) or why_slow_on(config.device, files)
    obstacle = obstacle or _misfit(config, files.folder, ranks)
    return "transformers" if obstacle else "native", obstacle


def start_learner(config: Config, files: ModelFiles, device: str, group: Any = None) -> _core.Learner:
    """The config's `trainer` has been chosen. `group` is the ranks' process group."""
    if config.trainer == "transformers":
        from noria.learners.transformers.learner import TransformersLearner

        return TransformersLearner(files, config, device, group)
    options = trainer_options(config)
    options.model.device, options.model_name = device, files.name
    return engine.NativeLearner(files.folder, options, files.adapter, files.adapter, group.group_name if group else "")


def _missing_kernels(config: Config) -> str | None:
    if config.device == "cpu":
        return None
    if not config.device.startswith("cuda") or not engine.has_cuda_kernels():
        return f"this build has no kernels for {config.device}"
    import torch

    if config.bf16 is False or (torch.cuda.is_available() and torch.cuda.get_device_capability(config.device) < (8, 0)):
        return "its CUDA kernels need bf16, on an Ampere GPU or later"
    return None


def _misfit(config: Config, folder: Path, ranks: int) -> str | None:
    """Every native rank holds the whole model and its gradient. Only the masters and moments are spread."""
    weights, stored_bytes = _core.weights_size(folder)
    on_cpu = config.device == "cpu"
    model_bytes = stored_bytes if on_cpu else 2 * weights
    needed = model_bytes if config.use_peft else model_bytes * (2 if config.beta else 1) + weights * (4 + 12 / ranks)
    room = _MOST_MEMORY * engine.memory_of(config.device).total
    return f"it needs {needed / 2**30:.1f} GiB on each rank, of {room / 2**30:.1f}" if needed > room else None
