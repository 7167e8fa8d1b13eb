"""When a run evaluates, and how far it may train meanwhile."""

from noria.config.settings import Config
from noria.run.folder import RunFolder
from noria.task.inputs import Inputs


def stops(config: Config) -> list[int]:
    """The steps after which the held-out rows are evaluated."""
    return [*range(0, config.max_steps, config.eval_steps or config.max_steps), config.max_steps]


def evaluation_is_due(inputs: Inputs, folder: RunFolder, step: int) -> bool:
    return bool(inputs.held_out_rows) and step in stops(inputs.config) and folder.last_evaluated_step() != step


def last_step_beside(config: Config, step: int) -> int:
    """How far the trainer may go while that step's weights are evaluated."""
    # A replica holds several adapters, but only one set of full weights.
    versions = config.max_staleness if config.use_peft else 0
    if config.keep_versions:
        # The bucket must still have them once a resumed trainer has published its own.
        versions = min(versions, max(0, config.keep_versions - 2))
    limits = [step + versions * config.weight_sync_steps, step + config.eval_steps, config.max_steps]
    if config.save_steps:
        # So that each of these checkpoints has every earlier evaluation.
        limits.append((step // config.save_steps + 1) * config.save_steps - 1)
    return min(limits)


def interrupted_evaluation(config: Config, folder: RunFolder, step: int) -> int | None:
    """The earlier step that was still being evaluated when a trainer ended at this one."""
    earlier = max((stop for stop in stops(config) if stop < step), default=0)
    evaluated = folder.last_evaluated_step()
    is_missing = evaluated is not None and evaluated < earlier and step <= last_step_beside(config, earlier)
    return earlier if is_missing else None
